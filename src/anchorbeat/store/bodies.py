"""The JSON of the rows that are many or large. The usual ones are kept as short as can be."""

from dataclasses import fields
from typing import Any

from msgspec.json import Decoder

from anchorbeat.model.entry import DEFAULT_SCHEDULE
from anchorbeat.model.history import History
from anchorbeat.model.outcome import Outcome, Part
from anchorbeat.model.pause import Pause, Pauses
from anchorbeat.model.progress import Edit, Progress
from anchorbeat.model.record import Instant, RunKey, RunRecord
from anchorbeat.store.codec import dumps, instant, loads, optional_instant, unusual

# A worker reads these rows for each task, so they use msgspec's decoders, which are fast and check
# types. Those refuse NaN and lone surrogates, so rows with users' arguments or notes use `loads`.
_decode_record = Decoder(Instant | RunRecord).decode
# The fields that are stored. A row of format 2 has others too, which only the upgrade reads.
_HISTORY_FIELDS = {each.name for each in fields(History) if each.compare}


def dump_progress(progress: Progress) -> str:
    position, last = progress.position, progress.last
    is_usual = not (progress.edit or progress.begun or progress.renamed_to)
    if is_usual and progress.schedule == DEFAULT_SCHEDULE and not progress.is_being_renamed:
        if last == position and not progress.call:
            return str(position)
        call = f',{{"call":{dumps(progress.call)}}}' if progress.call else ""
        return f"[{position},{'null' if last is None else last}{call}]"
    more = unusual(progress)
    names = sorted(more.keys() - {"last", "phase", "due"})
    return dumps([position, last, {name: more[name] for name in names}])


def load_progress(_: str, body: str) -> Progress:
    data = loads(body)
    if isinstance(data, int):
        data = [data, data]
    more = data[2] if len(data) > 2 else {}
    edit = more.get("edit")
    return Progress(
        instant(data[0]),
        optional_instant(data[1]),
        str(more.get("schedule", DEFAULT_SCHEDULE)),
        Edit(instant(edit[0]), tuple(map(instant, edit[1]))) if edit else None,
        optional_instant(more.get("begun")),
        str(more.get("call", "")),
        str(more.get("renamed_to", "")),
        bool(more.get("is_being_renamed")),
    )


def load_record(_: RunKey, body: str) -> RunRecord:
    """In format 2, the row of a run that has only been sent is just the time of its sending."""
    record: int | RunRecord = _decode_record(body)
    return RunRecord(record) if isinstance(record, int) else record


def load_pauses(_: str, body: str) -> Pauses:
    pauses = (Pause(*pause) for pause in loads(body))
    return tuple(
        Pause(instant(p.at), str(p.note), optional_instant(p.until), bool(p.cancels), str(p.by))
        for p in pauses
    )


def dump_outcome(outcome: Outcome) -> list[Any]:
    """Write the other times as offsets from the planned time, which halves the row's length."""
    name, kind, _, last, _, at, _, _, state, began, ended, worker = outcome[:12]
    usual = _usual_outcome(name, kind, last, at, state, began, ended, worker)
    compared = zip(Outcome._fields, outcome, usual, strict=True)
    more = {field: value for field, value, expected in compared if value != expected}
    return [
        kind,
        last,
        at - last,
        state,
        began and began - last,
        ended and ended - last,
        worker,
        more,
    ]


def load_outcome(name: str, data: list[Any]) -> Outcome:
    kind, last, at, state, began, ended, worker, more = data
    if not isinstance(kind, str):
        raise TypeError(kind)
    began, ended = None if began is None else began + last, None if ended is None else ended + last
    outcome = _usual_outcome(name, kind, instant(last), at + last, state, began, ended, worker)
    if "parts" in more:
        more["parts"] = tuple(Part(*part) for part in more["parts"])
    return outcome._replace(**more) if more else outcome


def _usual_outcome(
    name: str, kind: Any, last: int, at: int, state: Any, began: Any, ended: Any, worker: str
) -> Outcome:
    """Return the outcome of one plain run. A row names only the fields that differ from it."""
    return Outcome(
        name, kind, last, last, 1, at, "", None, state, began, ended, worker, position=last
    )


def dump_history(history: History) -> str:
    data = {name: value for name, value in unusual(history).items() if name in _HISTORY_FIELDS}
    for name in ("sent", "others"):
        data[name] = list(map(dump_outcome, getattr(history, name)))
    return dumps(data)


def load_history(name: str, body: str) -> History:
    data = {field: value for field, value in loads(body).items() if field in _HISTORY_FIELDS}
    for part in ("sent", "others"):
        data[part] = [load_outcome(name, outcome) for outcome in data[part]]
    return History(name, **data)
