"""The publisher that the engine uses with a real broker."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from celery import Celery
from celery.exceptions import QueueNotFound
from celery.result import denied_join_result
from kombu.exceptions import EncodeError, SerializerNotInstalled

from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.integration.publish.batch import Batch, Envelopes
from anchorbeat.integration.publish.connect import open_connection
from anchorbeat.integration.publish.connection import (
    UNSENDABLE,
    BrokerConnection,
    ConnectionLost,
    Refused,
    refuse,
)
from anchorbeat.integration.publish.overrides import Overrides
from anchorbeat.integration.publish.prepared import PreparedCalls
from anchorbeat.integration.task_locks import is_lock_refusal
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import OutgoingMessage, SendError, describe_error

_INVALID = (EncodeError, SerializerNotInstalled, QueueNotFound, *UNSENDABLE)
# Setbacks after which a run is not tried again.
_FINAL = ("invalid", "declined")
# Load balancers and firewalls drop a connection that has been silent for a minute or so.
_IDLE_SECONDS = 10


class CeleryPublisher:
    def __init__(self, app: Celery, namespace: str, *, shares_process: bool = False) -> None:
        """In a process shared with other work, take the plain path and set nothing global."""
        self._app, self._namespace = app, namespace
        self._plans = None if shares_process else PreparedCalls(app)
        self._envelopes: Envelopes = {}
        self._overrides = Overrides(app, namespace)
        self._wire: BrokerConnection | None = None
        self._used_at = 0.0

    def connect(self) -> None:
        if self._wire is not None:
            if time.monotonic() - self._used_at < _IDLE_SECONDS:
                return
            if not self._wire.answers():
                self.close()
        self._wire = self._wire or open_connection(self._app)
        self._used_at = time.monotonic()

    def close(self) -> None:
        wire, self._wire = self._wire, None
        self._envelopes.clear()
        self._overrides.close()
        if wire is not None:
            wire.close()

    def prepare(self, entry: Entry) -> None:
        if self._plans is not None:
            # Whatever is wrong with the entry is met again, and reported, when it is sent.
            with suppress(Exception), denied_join_result():
                self._plans.prepare(entry, self._wire.envelope_kind if self._wire else None)

    def publish(self, sends: Sequence[OutgoingMessage]) -> None:
        try:
            self.connect()
        except BrokerUnavailable as error:
            _hold_back(sends, str(error))
            return
        assert self._wire is not None
        with ExitStack() as stack:
            if self._plans is not None:
                if self._plans.age():
                    self._envelopes.clear()
                # Without this, Redis's result backend would subscribe to every result.
                stack.enter_context(denied_join_result())
            self._publish(self._wire, sends)

    def _publish(self, wire: BrokerConnection, sends: Sequence[OutgoingMessage]) -> None:
        batch = Batch(
            self._app, self._namespace, wire, self._plans, self._envelopes, self._overrides
        )
        # Once a run is held back, the entry's later runs must not overtake it.
        held: dict[Entry, SendError] = {}
        done = 0
        try:
            for send in sends:
                if held and send.entry in held:
                    send.setback = held[send.entry]
                else:
                    wire.current = send
                    _attempt(batch, send)
                    if wire.down:  # Also when an `apply_async` override has swallowed it.
                        raise wire.down
                    if send.setback and send.setback.kind not in _FINAL and not send.item:
                        held[send.entry] = send.setback
                done += 1
            wire.end_batch()
            self._used_at = time.monotonic()
        except (ConnectionLost, Refused) as error:
            wire.down = ConnectionLost(str(error))
            in_doubt = [send for send in wire.in_doubt() if send is not None]
            _hold_back([*in_doubt, *sends[done:]], f"{wire.connection.as_uri()}: {error}")
            self.close()
        finally:
            batch.finish()


def _attempt(batch: Batch, send: OutgoingMessage) -> None:
    try:
        batch.send(send)
    except ConnectionLost:
        raise
    except (Refused, StoreUnavailable) as refusal:
        refuse(send, str(refusal))
    except Exception as error:
        if is_lock_refusal(error):
            send.setback = SendError("declined", "the task is already queued or running")
        elif isinstance(error, _INVALID):
            send.setback = SendError("invalid", describe_error(error))
        else:
            send.setback = SendError("failed", describe_error(error))


def _hold_back(sends: Sequence[OutgoingMessage], detail: str) -> None:
    outage = SendError("outage", detail)
    for send in sends:
        send.setback = outage
