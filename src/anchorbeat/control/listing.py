"""Entries from the code and from the store, as one list in the order of their names."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from heapq import merge
from itertools import islice, takewhile

from anchorbeat.control.context import ControlContext, Damaged, checked_text
from anchorbeat.control.outcomes import outcome_view
from anchorbeat.control.views import ComingRun, EntryView, PauseView, State
from anchorbeat.integration.declare.stored import unusual
from anchorbeat.model import canvas
from anchorbeat.model.batches import batches
from anchorbeat.model.entry import Entry, Policy, Polled
from anchorbeat.model.message import describe_error
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.records import ENTRIES, Pause
from anchorbeat.repository import journal
from anchorbeat.repository.catalog import Catalog, Reloaded
from anchorbeat.triggers.base import Trigger
from anchorbeat.triggers.instants import SECOND, to_datetime

DURATIONS = ("grace", "jitter", "deadline")

_LARGEST_PAGE = 2000


def entries(
    context: ControlContext,
    prefix: str = "",
    search: str = "",
    after: str | None = None,
    page: int = 0,
) -> Iterator[Entry | Damaged]:
    """Yield entries in name order. Only those whose names match are decoded."""
    context.repository.checked_format()
    for text in (prefix, after or ""):
        checked_text(text)
    names, wanted = context.declared_names, search.casefold()
    first = max(bisect_left(names, prefix), 0 if after is None else bisect_right(names, after))
    in_code = takewhile(lambda name: name.startswith(prefix), islice(names, first, None))
    first_page = page if page and not search else _LARGEST_PAGE
    rows = context.repository.rows(ENTRIES, prefix=prefix, after=after, page=first_page)
    stored = (row for row in rows if row[0] not in context.declared)
    for name, text in merge(((name, "") for name in in_code), stored):
        if wanted in name.casefold():
            yield context.declared.get(name) or context.load(name, text)


def views(
    context: ControlContext, found: Iterable[Entry | Damaged], now: int, page: int
) -> Iterator[EntryView]:
    for some in batches(found, min(page or _LARGEST_PAGE, _LARGEST_PAGE)):
        names = [entry.name for entry in some]
        pauses, last = context.pauses(names), journal.last_outcomes(context.repository, names)
        for entry in some:
            yield _view(context, entry, now, pauses.get(entry.name), last.get(entry.name))


def planned_runs(trigger: Trigger, after: int) -> Iterator[int]:
    planned = trigger.after(after)
    while planned is not None:
        yield planned
        planned = trigger.after(planned)


def coming_runs(catalog: Catalog, after: int, prefix: str) -> Iterator[ComingRun]:
    """Yield the runs of every entry that is not paused, in order of time and then of name."""
    with suppress(Reloaded):
        list(catalog.refresh())
    paused = {name for name, pause in catalog.pauses.items() if pause.until is None}
    sharing: dict[int, list[Entry]] = defaultdict(list)
    for schedule in catalog.schedules.values():
        for name, entry in schedule.items():
            if name.startswith(prefix) and name not in paused:
                sharing[id(entry.trigger)].append(entry)
    for planned, name, entry in merge(*(_runs_of(group, after) for group in sharing.values())):
        yield ComingRun(to_datetime(planned, entry.trigger.zone), name, entry.task)


def keywords(policy: Policy) -> dict[str, object]:
    """Return the keywords that would declare a policy."""
    return {
        word: value / SECOND if word in DURATIONS else getattr(value, "__qualname__", value)
        for word, value in unusual(policy).items()
    }


def _runs_of(group: Sequence[Entry], after: int) -> Iterator[tuple[int, str, Entry]]:
    in_order = sorted(group, key=lambda entry: entry.name)
    with suppress(Exception):  # A user's trigger. The list shows its entry as broken.
        for planned in planned_runs(group[0].trigger, after):
            for entry in in_order:
                yield planned, entry.name, entry


def _view(
    context: ControlContext,
    entry: Entry | Damaged,
    now: int,
    pause: Pause | None,
    last: Outcome | None,
) -> EntryView:
    zone = entry.trigger.zone if isinstance(entry, Entry) else context.zone
    paused = PauseView(to_datetime(pause.at, zone), pause.note) if pause else None
    outcome = outcome_view(context, last, zone) if last else None
    if isinstance(entry, Damaged):
        name, problem = entry
        return EntryView(name, "stored", "broken", pause=paused, last=outcome, problem=problem)
    trigger, planned, error = entry.trigger, None, None
    # A stored one-off is deleted with its run, so until then it is still to come.
    is_owed = entry.stored and trigger.once and now <= context.clock.now()
    try:
        planned = trigger.after(entry.since if is_owed else now)
    except Exception as raised:
        error = f"its trigger raised {describe_error(raised)}"
    has_ended = planned is None and not isinstance(trigger, Polled)
    state: State = (
        "broken" if error else "finished" if has_ended else "paused" if pause else "active"
    )
    return EntryView(
        name=entry.name,
        source="stored" if entry.stored else "code",
        state=state,
        task=entry.task,
        steps=tuple(step["task"] for step in canvas.tasks(entry.canvas)) if entry.canvas else (),
        trigger=trigger.describe(),
        zone=str(zone),
        schedule=entry.policy.schedule,
        args=entry.args,
        kwargs=dict(entry.kwargs),
        options=dict(entry.options),
        keywords=keywords(entry.policy),
        next_run=None if planned is None or pause else to_datetime(planned, zone),
        pause=paused,
        last=outcome,
        problem=error,
    )
