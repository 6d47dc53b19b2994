"""The publisher for a real broker. Start reading at `CeleryPublisher.publish`."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from celery import Celery
from celery.result import denied_join_result

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError
from anchorbeat.publish.batch import Batch
from anchorbeat.publish.connect import open_connection
from anchorbeat.publish.connection import BrokerConnection
from anchorbeat.publish.overrides import Overrides
from anchorbeat.publish.prepared import PreparedCalls
from anchorbeat.publish.redis_connection import RedisConnection
from anchorbeat.store import Repository

# Load balancers and firewalls drop a connection that has been silent for a minute or so. It is
# therefore pinged before use, unless that was done within this many seconds.
_IDLE_SECONDS = 10


class CeleryPublisher:
    def __init__(
        self, app: Celery, namespace: str, repository: Repository, *, shares_process: bool = False
    ) -> None:
        """In a process shared with other work, take the plain path and set nothing global."""
        self._app, self._namespace = app, namespace
        self._calls = None if shares_process else PreparedCalls(app)
        self._overrides = Overrides(app, namespace, repository)
        self._broker: BrokerConnection | None = None
        self._checked_at = 0.0

    def connect(self) -> BrokerConnection:
        if self._broker and time.monotonic() - self._checked_at < _IDLE_SECONDS:
            return self._broker
        if self._broker and not self._broker.answers():
            self.close()
        self._broker = self._broker or open_connection(self._app)
        self._checked_at = time.monotonic()
        return self._broker

    def close(self) -> None:
        broker, self._broker = self._broker, None
        if broker is not None:
            broker.close()

    def prepare(self, entry: Entry) -> None:
        if self._calls and not (entry.lazy_arguments or entry.policy.for_each):
            # Whatever is wrong with the entry is met again, and reported, when it is sent.
            with suppress(Exception), denied_join_result():
                for call in self._calls.get(entry, None):
                    route = call.template.fixed_route
                    if route and not call.encoded and isinstance(self._broker, RedisConnection):
                        call.encode(route)

    def publish(
        self, messages: Sequence[OutgoingMessage], store: str, now: int
    ) -> list[str | SendError]:
        try:
            broker = self.connect()
        except BrokerUnavailable as error:
            return [SendError("outage", str(error))] * len(messages)
        batch = Batch(self._app, self._namespace, broker, self._calls, self._overrides, store, now)
        # Without this, Redis's result backend would subscribe to every result.
        with denied_join_result() if self._calls else nullcontext():
            results = batch.send_all(messages)
        if broker.down:
            self.close()
        return results
