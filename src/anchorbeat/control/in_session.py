"""The context behind `Schedule.using`: the same app, with the state as a session sees it."""

from collections.abc import Callable, Container, Mapping
from typing import Any

from anchorbeat.app.stores import open_in_session
from anchorbeat.control.context import ControlContext
from anchorbeat.errors import InvalidSetting
from anchorbeat.model.entry import Entry
from anchorbeat.store import Repository, upgrade
from anchorbeat.store.tables import META, Meta


class SessionContext(ControlContext):
    """One is made for each request, so whatever is costly stays with the context it came from."""

    def __init__(self, own: ControlContext, session: Any) -> None:
        self._own: ControlContext = own._own if isinstance(own, SessionContext) else own
        self._session, self._apart = session, self._own._repository.apart()
        store = open_in_session(self._apart, session)
        super().__init__(own.app, store, own.clock, None, None)

    def for_another_thread(self) -> "SessionContext":
        """A `scoped_session` would give that thread another session, which nobody commits."""
        is_scoped = any(kind.__name__ == "scoped_session" for kind in type(self._session).__mro__)
        return SessionContext(self._own, self._session() if is_scoped else self._session)

    def checked_format(self, *, may_upgrade: bool = False) -> Meta:
        if self._apart.has_one_writer:  # Our own connection would wait for the session's.
            return super().checked_format(may_upgrade=may_upgrade)
        # Setting the store up in the session's transaction would hold beat up until that ends.
        meta = upgrade.ensure_current(self._apart, may_upgrade=may_upgrade)
        seen = self._repository.get(META, "store")
        if seen is None or seen.identity != meta.identity:
            raise InvalidSetting(
                f"The schedule is kept in {self._apart.location}, which is not the session's "
                "database. Set anchorbeat_store_url to the database that the session uses."
                + ("" if seen else " If the store is newer than the transaction, begin another.")
            )
        self.clock.sync()
        return meta

    @property
    def writable(self) -> Repository:
        """Checked each time: a session may outlive a rollback, or be bound to another database."""
        self.checked_format(may_upgrade=True)
        return self._repository

    def after_commit(self, action: Callable[[], object]) -> None:
        """A session may commit at any time, or never. The leader does what is left undone here."""

    @property
    def declared(self) -> Mapping[str, Entry]:
        return self._own.declared

    def names_imported(self) -> Container[str]:
        return self._own.names_imported()
