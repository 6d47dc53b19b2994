"""The publisher that the engine uses with a real broker."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from celery import Celery
from celery.exceptions import QueueNotFound
from celery.result import denied_join_result
from kombu.exceptions import EncodeError, SerializerNotInstalled

from anchorbeat.core.entry import Entry
from anchorbeat.core.send import Send, Setback, describe_error
from anchorbeat.errors import BrokerUnavailable, StoreUnavailable
from anchorbeat.publishing.batch import Batch, Envelopes
from anchorbeat.publishing.connect import open_wire
from anchorbeat.publishing.overrides import Overrides
from anchorbeat.publishing.plans import Plans
from anchorbeat.publishing.wire import UNSENDABLE, Refused, Wire, WireDown, refuse
from anchorbeat.task_locks import is_lock_refusal

_INVALID = (EncodeError, SerializerNotInstalled, QueueNotFound, *UNSENDABLE)
# Setbacks after which a run is not tried again.
_FINAL = ("invalid", "declined")
# Load balancers and firewalls drop a connection that has been silent for a minute or so.
_IDLE_SECONDS = 10


class CeleryPublisher:
    def __init__(self, app: Celery, namespace: str, *, shares_process: bool = False) -> None:
        """In a process shared with other work, take the plain path and set nothing global."""
        self._app, self._namespace = app, namespace
        self._plans = None if shares_process else Plans(app)
        self._envelopes: Envelopes = {}
        self._overrides = Overrides(app, namespace)
        self._wire: Wire | None = None
        self._used_at = 0.0

    def connect(self) -> None:
        if self._wire is not None:
            if time.monotonic() - self._used_at < _IDLE_SECONDS:
                return
            if not self._wire.answers():
                self.close()
        self._wire = self._wire or open_wire(self._app)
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

    def publish(self, sends: Sequence[Send]) -> None:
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

    def _publish(self, wire: Wire, sends: Sequence[Send]) -> None:
        batch = Batch(
            self._app, self._namespace, wire, self._plans, self._envelopes, self._overrides
        )
        # Once a run is held back, the entry's later runs must not overtake it.
        held: dict[Entry, Setback] = {}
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
        except (WireDown, Refused) as error:
            wire.down = WireDown(str(error))
            in_doubt = [send for send in wire.in_doubt() if send is not None]
            _hold_back([*in_doubt, *sends[done:]], f"{wire.connection.as_uri()}: {error}")
            self.close()
        finally:
            batch.finish()


def _attempt(batch: Batch, send: Send) -> None:
    try:
        batch.send(send)
    except WireDown:
        raise
    except (Refused, StoreUnavailable) as refusal:
        refuse(send, str(refusal))
    except Exception as error:
        if is_lock_refusal(error):
            send.setback = Setback("declined", "the task is already queued or running")
        elif isinstance(error, _INVALID):
            send.setback = Setback("invalid", describe_error(error))
        else:
            send.setback = Setback("failed", describe_error(error))


def _hold_back(sends: Sequence[Send], detail: str) -> None:
    outage = Setback("outage", detail)
    for send in sends:
        send.setback = outage
