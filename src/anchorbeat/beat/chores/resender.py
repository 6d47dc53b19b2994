"""Sending again the runs that `recovery` has marked. Their messages are built from the entry."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from anchorbeat.beat.context import Context
from anchorbeat.beat.threads import Call
from anchorbeat.errors import StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.entry import Entry
from anchorbeat.model.message import (
    OutgoingMessage,
    SendError,
    describe_error,
    expand,
    user_functions,
)
from anchorbeat.model.pause import hold_on, in_force
from anchorbeat.model.record import RunKey, RunRecord
from anchorbeat.store import Transaction, runs
from anchorbeat.store.tables import DECLARED, ENTRIES, HOLDS, PAUSES, PROGRESS, RUNS, index
from anchorbeat.triggers.instants import MINUTE, SECOND

PAGE = 2000
# How long a run is waited for when the workers cannot say what has become of it.
LONG_PATIENCE = 10 * MINUTE
# A run that has to wait goes to the back of the index, so that it keeps no other out of a page.
_REST = {"outage": SECOND, "refused": SECOND, "busy": 20 * SECOND}
_NOT_NOW = SendError("busy")
_UNTRACKED = SendError("declined", "A worker that does not report may have had it")

# One run's records: there are several if it is a fan-out.
Records = dict[RunKey, RunRecord]
Results = dict[RunKey, str | SendError]


class Resender:
    def __init__(self, context: Context) -> None:
        self._context, self._repository = context, context.repository
        # The runs whose messages user code is building, in threads of their own since it may hang.
        self._calls: dict[RunKey, tuple[Records, Call[list[OutgoingMessage]]]] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether user code has yet to answer."""
        return bool(self._calls)

    def resend(
        self,
        schedules: Sequence[str],
        store_identity: str,
        untracked_queues: Callable[[], set[str] | None],
    ) -> None:
        """Send the marked runs again, except to a queue that has a worker that does not report.

        The broker may have given that worker the dead one's message, and it would drop no copy.
        `untracked_queues` gives those queues, or None if the broker is away.
        """
        repository, now = self._repository, self._context.clock.now()
        wanted = self._wanted(schedules, now)
        if not wanted or (unsafe := untracked_queues()) is None:
            self._calls.clear()
            return
        holds = [hold for _, hold in repository.scan(HOLDS)]
        for run, records in wanted.items():
            name = runs.present_name(repository, run.name, repository.get(PROGRESS, run.name))
            stored, pauses, declared = repository.get_from([ENTRIES, PAUSES, DECLARED], [name])
            entry = self._context.entry(name, stored.get(name))
            results: Results | None = {}
            if any(record.queue in unsafe for record in records.values()):
                # A worker that seems not to report may only have lost the store for a while.
                is_old = all(now - each.sent_at > LONG_PATIENCE for each in records.values())
                results = dict.fromkeys(records, _UNTRACKED if is_old else _NOT_NOW)
            elif entry and (in_force(pauses.get(name), now) or hold_on(name, holds, now)):
                results = dict.fromkeys(records, _NOT_NOW)
            elif entry:
                results = self._send(run, entry, records, store_identity)
            elif (row := declared.get(name)) and row.left_at is None and row.schedule in schedules:
                results = None  # A replica whose code has the entry has just taken over.
            if results is not None:
                self._calls.pop(run, None)
                repository.transact_all([partial(_note, k, results.get(k), now) for k in records])

    def _wanted(self, schedules: Sequence[str], now: int) -> dict[RunKey, Records]:
        wanted: dict[RunKey, Records] = defaultdict(dict)
        for schedule in schedules:
            page = self._repository.due(RUNS, index("resend", schedule), until=now, limit=PAGE)
            for _, key, record in page:
                if record:  # The runs of a backfill differ only in their planned times.
                    wanted[key._replace(part=str(record.planned))][key] = record
        self._calls = {run: call for run, call in self._calls.items() if run in wanted}
        # A helper thread may still be building a run's messages, for the records that it was given.
        # Such a run keeps that set of records, since a record that was marked later would get no
        # message and seem unsendable. The later records are sent in a later round.
        return wanted | {run: records for run, (records, _) in self._calls.items()}

    def _send(
        self, run: RunKey, entry: Entry, records: Records, store_identity: str
    ) -> Results | None:
        """Return None while user code is at work. A record that has no result cannot be sent."""
        context = self._context
        try:
            messages = self._messages(run, entry, records)
        except StoreUnavailable:
            raise
        except Exception as error:  # From its `for_each`, lazy argument or trigger.
            logger.error("Cannot send a run of %r again: %s", entry.name, describe_error(error))
            return {}
        if messages is None:
            return None
        ids = {message.task_id(context.namespace): message for message in messages}
        # A run that starts again under `acks_late` has begun, so the backend may well know of it.
        unstarted = [i for i, message in ids.items() if not records[message.key].awaits_restart]
        try:
            known = context.inspector.with_results(unstarted)
        except Exception:  # In doubt, leave them for later.
            return dict.fromkeys(records, _NOT_NOW)
        results: Results = {ids.pop(task_id).key: _UNTRACKED for task_id in known}
        messages = list(ids.values())
        # Without threads, as in the test kit, there is no need for a second publisher.
        publisher = context.spare_publisher or context.publisher
        sent = publisher.publish(messages, store_identity, context.clock.now())
        if count := sum(isinstance(result, str) for result in sent):
            text = "Sent %d message(s) of %r again, since no living worker had them"
            logger.warning(text, count, entry.name, extra={"event": "resent"})
        return results | {each.key: result for each, result in zip(messages, sent, strict=True)}

    def _messages(
        self, run: RunKey, entry: Entry, records: Records
    ) -> list[OutgoingMessage] | None:
        if not (entry.has_callbacks or entry.has_own_trigger):
            return next(self._rebuild(entry, records))
        if run not in self._calls:
            kind = "resend", user_functions(entry)
            self._calls[run] = records, Call(self._context, self._rebuild(entry, records), kind)
        _, call = self._calls[run]
        messages = call.next()
        if messages is None and call.has_just_gone_silent():
            raise TimeoutError("its code has not answered for a minute")
        return messages

    def _rebuild(self, entry: Entry, records: Records) -> Iterator[list[OutgoingMessage]]:
        """Yield one list, which has a message for each record that the entry still accounts for."""
        key, record = next(iter(records.items()))
        planned = record.planned or key.position
        is_moved = (
            entry.trigger.once and not key.request and entry.position_of(planned) > key.position
        )
        if is_moved or key.position < entry.born:
            yield []  # Another entry has taken its name.
            return
        # Its `when` has said yes already.
        entry = replace(entry, name=key.name, policy=replace(entry.policy, when=None))
        run = OutgoingMessage(
            entry, planned, key.position, record.previous, request=key.request, kind=record.kind
        )
        found = {each.key: each for each in expand(run) if each.key in records}
        yield [replace(each, fixed_id=records[key].task_id) for key, each in found.items()]


def _note(key: RunKey, result: str | SendError | None, now: int, tx: Transaction) -> None:
    record = tx.get(RUNS, key)
    if record is None or not record.needs_resend or record.is_finished:
        return
    if isinstance(result, str):
        record.needs_resend, record.resends = False, record.resends + 1
        record.queue, record.expected_at = result, now
    elif result == _UNTRACKED:
        record.give_up("untracked", now)
    elif result and result.kind in _REST:
        record.expected_at = now + _REST[result.kind]
    else:
        record.give_up("lost", now, "No worker started it, and it could not be sent again")
    tx.put(RUNS, key, record)
