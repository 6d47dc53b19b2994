"""Telling SQLAlchemy's kinds of session apart, without importing it."""

from typing import Any


def check_session(session: Any) -> None:
    if _is_any_of(session, "AsyncSession", "AsyncConnection", "async_scoped_session"):
        raise TypeError(
            f"using() cannot take an {type(session).__name__}. Give it a Session or a Connection, "
            "or commit first and then await the call without using(), as in schedule.aadd(...)."
        )


def of_this_thread(session: Any) -> Any:
    return session() if _is_any_of(session, "scoped_session") else session


def _is_any_of(session: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(session).__mro__)
