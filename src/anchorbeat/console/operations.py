"""Every change that the console can make. `OPERATIONS`, at the end, is the one list of them.

The pages draw their buttons from that list, and the hosts their routes and permissions. Each
operation has a page that says what will happen, and only that page's button changes anything.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

from anchorbeat.console import display
from anchorbeat.console.forms import EntryForm, Field
from anchorbeat.console.request import EXPECTED, Receipt, Request
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.formatting import clock_time, counted, some_of
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.send import by_hand
from anchorbeat.control.views import EntryView
from anchorbeat.errors import InvalidSchedule, UnknownEntry
from anchorbeat.model.entry import Entry
from anchorbeat.model.outcome import Outcome
from anchorbeat.model.stdlib import batches
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import to_datetime

# What an operation did, in words, and whether that changed anything.
Result = tuple[str, bool]
# For each entry that an operation was given, by name: its result, or the error that prevented it.
Results = Mapping[str, Result | Exception]

_MOST_NAMED = 5
_AT_ONCE = 250
# Web servers commonly end a request after 30 seconds. A bulk operation or a repair therefore stops
# after this many seconds, while the page can still say how far it got.
_LONGEST_REQUEST = 15


class Operation(NamedTuple):
    # On its button and its page.
    label: str
    # Django's admin has each as `anchorbeat.<permission>_entry`. Flower grants all or none.
    permission: str
    # Makes the change to the entries with these names. If it raises, it has changed none of them.
    act: Callable[[Request, Sequence[str]], Results]
    # What it does to any entry. Its page says this first.
    meaning: str = ""
    # Yields what else its page should say, given the entry's present state.
    outlook: Callable[[Request, str], Iterable[str]] = lambda request, name: ()
    # Whether the top of an entry's page offers it. None if its buttons stand elsewhere.
    suits: Callable[[EntryView], object] | None = None
    # What its page asks for.
    fields: Mapping[str, Field] = {}
    # If it can be applied to a selection from the list: the result, with {} for "3 entries".
    bulk_result: str = ""


def chosen_filters(request: Request) -> dict[str, Any]:
    """Return what the list is filtered by, as keywords for `Schedule.page` and `Schedule.scan`."""
    typed = {key: request.text(key).strip() for key in ("search", "task", "health", "state")}
    return {key: text for key, text in typed.items() if text}


def outlook(request: Request, operation: Operation) -> list[str]:
    """Say what an operation will do."""
    if not _is_for_selection(request, operation):
        return [operation.meaning, *operation.outlook(request, request.text("name"))]
    if after := request.text("after"):
        return [f"This goes on with the matches that come after {after!r}.", operation.meaning]
    if request.text("all"):
        page = request.schedule.page(**chosen_filters(request), limit=_MOST_NAMED)
        names, total, is_exact = [e.name for e in page.entries], page.total, page.is_total_exact
    else:
        names = [*_selection(request)]
        total, is_exact = len(names), True
    number = ("" if is_exact else "at least ") + counted(total, "entry", "entries")
    subject = f"{number}: {some_of(names[:_MOST_NAMED], total)}" if total else number
    return [f"This applies to {subject}.", operation.meaning]


def perform(request: Request, key: str) -> Receipt:
    """Apply an operation to the entry that the request names, or else to the list's selection."""
    operation = OPERATIONS[key]
    if _is_for_selection(request, operation):
        return _perform_on_selection(request, key)
    name = request.text("name").strip() if key == "add" else request.text("name")
    if isinstance(result := operation.act(request, [name])[name], Exception):
        raise result
    words, has_changed = result
    request.log(key, _changes({name or f"{request.text('prefix')}*": result}))
    return Receipt(words, "good" if has_changed else "warn", "" if key == "remove" else name)


def _perform_on_selection(request: Request, key: str) -> Receipt:
    operation, results, stop = OPERATIONS[key], dict[str, Result | Exception](), ""
    deadline = time.monotonic() + _LONGEST_REQUEST
    try:
        for batch in batches(_selection(request), _AT_ONCE):
            if results and request.text("all") and time.monotonic() > deadline:
                stop = "A page cannot wait for more."
                break
            for some in _in_parts(request, operation, batch):
                request.log(key, _changes(some))
                results |= some
    except EXPECTED as error:
        if not results:
            raise
        # An outage would stop the rest too, and the user must still learn what was done.
        stop = str(error)
    changed, last = len(_changes(results)), max(results, default="")
    errors = [each for each in results.values() if isinstance(each, Exception)]
    words = operation.bulk_result.format(counted(changed, "entry", "entries"))
    if unchanged := len(results) - changed - len(errors):
        words += f" For {unchanged:,} there was nothing to do."
    if errors:
        words += f" It failed for {len(errors):,}. {' '.join(map(str, errors[:_MOST_NAMED]))}"
    if stop:
        words += f" It is not finished: it stopped after {last!r}. {stop}"
    tone = "bad" if errors or stop else "good" if changed else "warn"
    return Receipt(words, tone, stopped_after=last if stop and request.text("all") else "")


def _in_parts(request: Request, operation: Operation, names: Sequence[str]) -> Iterator[Results]:
    """Act on a batch. One entry can get it refused, so it is then halved until that is found."""
    try:
        yield operation.act(request, names)
    except (InvalidSchedule, UnknownEntry) as error:
        if len(names) == 1:
            yield {names[0]: error}
        else:
            yield from _in_parts(request, operation, names[: len(names) // 2])
            yield from _in_parts(request, operation, names[len(names) // 2 :])


def _is_for_selection(request: Request, operation: Operation) -> bool:
    return bool(operation.bulk_result) and not request.text("name")


def _selection(request: Request) -> Iterable[str]:
    """Return the names that were ticked in the list, or its matches as they are needed."""
    if request.text("all"):
        after = request.text("after") or None
        return (
            entry.name for entry in request.schedule.scan(**chosen_filters(request), after=after)
        )
    if not request.form.get("selected"):
        raise InvalidSchedule("No entry is selected. Tick some in the list, or “Select all”.")
    # The names are percent-encoded, since a browser would alter the line breaks in a form's value.
    return dict.fromkeys(map(unquote, request.form["selected"]))


def _changes(results: Results) -> dict[str, str]:
    """Return what was done, in words, to each entry that has changed."""
    return {name: each[0] for name, each in results.items() if isinstance(each, tuple) and each[1]}


def _singly(act: Callable[[Request, str], Result]) -> Callable[[Request, Sequence[str]], Results]:
    """Adapt an operation that the list does not offer, and so is only ever given one name."""
    return lambda request, names: {name: act(request, name) for name in names}


def _results(names: Sequence[str], changed: Sequence[str], done: str, not_done: str) -> Results:
    """The words may have {!r} for the entry's name."""
    return {
        name: (done.format(name), True) if name in changed else (not_done.format(name), False)
        for name in names
    }


def _entry(request: Request, name: str) -> EntryView:
    if entry := request.schedule.get(name):
        return entry
    raise request.schedule.unknown(name)


def _note_and_end(request: Request) -> dict[str, Any]:
    until = request.text("until").strip() or None
    return {"note": request.text("note").strip(), "until": until, "by": request.user}


def _pause(request: Request, names: Sequence[str]) -> Results:
    changed = pausing.pause(request.schedule._context, names, **_note_and_end(request))
    return _results(names, changed, "Paused.", "Nothing was changed: it was paused for that long.")


def _pause_outlook(request: Request, name: str) -> Iterator[str]:
    if pause := _entry(request, name).pause:
        yield f"It has been paused {since_and_why(pause)}"


def _resume(request: Request, names: Sequence[str]) -> Results:
    changed = pausing.resume(request.schedule._context, names)
    return _results(names, changed, "Resumed.", "Nothing was changed: it was not paused.")


def _hold(request: Request, name: str) -> Result:
    prefix = request.text("prefix")
    has_changed = request.schedule.hold(prefix, name=name or None, **_note_and_end(request))
    return "Nothing was changed. " * (not has_changed) + " ".join(_held(request, name)), has_changed


def _held(request: Request, name: str) -> Iterator[str]:
    """Say how many entries a prefix matches, and what hold it or the name is under."""
    prefix = request.text("prefix")
    if not name:
        matches = counted(request.schedule.count(prefix=prefix), "entry", "entries")
        yield f"{prefix!r} matches {matches}." if prefix else f"That is every entry: {matches}."
    for hold in request.schedule.holds():
        if (hold.prefix, hold.name) == (name or prefix, name or None):
            yield hold_in_words(hold)


def _release(request: Request, name: str) -> Result:
    has_changed = request.schedule.release(request.text("prefix"), name=name or None)
    return "Released." if has_changed else "Nothing was changed: it was not held.", has_changed


def _run(request: Request, names: Sequence[str]) -> Results:
    context = request.schedule._context
    found = {each.name: each for each, _ in context.definitions(names) if isinstance(each, Entry)}
    # `require` raises, with the reason why an entry cannot be sent.
    entries = {name: found.get(name) or context.require(name) for name in names}
    return {
        name: each if isinstance(each, Exception) else _sent(each, entries[name])
        for name, each in by_hand.run_now(context, [*entries.values()]).items()
    }


def _sent(outcome: Outcome, entry: Entry) -> Result:
    planned = clock_time(to_datetime(outcome.last, entry.trigger.zone))
    return f"One run has been sent, for {planned}. {outcome.detail}".strip(), True


def _run_outlook(request: Request, name: str) -> Iterator[str]:
    entry = _entry(request, name)
    for label, text in display.definition(entry):
        if label.lower().endswith("arguments"):
            yield f"{label}, as saved: {text}"
    if entry.pause or entry.hold:
        yield f"It is {'paused' if entry.pause else 'held'}, but this run is sent all the same."
    if entry.failure:
        yield "It does not stand in for the run that failed. For that, use Rerun or Repair."


def _rerun(request: Request, name: str) -> Result:
    outcome = request.schedule.rerun(name, request.text("planned"))
    return f"The run for {clock_time(outcome.last)} has been sent again.", True


def _rerun_outlook(request: Request, name: str) -> Iterator[str]:
    zone = zone_of(_entry(request, name).zone or "UTC")
    planned = to_datetime(read_instant(request.text("planned"), zone), zone)
    yield f"It is the run planned for {clock_time(planned)}."


def _repair(request: Request, name: str, *, dry_run: bool = False) -> Result:
    first, last = request.text("first") or None, request.text("last") or None
    deadline, sent = time.monotonic() + _LONGEST_REQUEST, list[int]()

    def go_on(runs: int = 0, seconds: float = 0) -> None:
        """Under overlap="skip" a repair waits for each run to end, and a browser would give up."""
        sent.append(runs)
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(seconds)

    try:
        pacing: dict[str, Any] = {"progress": go_on, "sleep": partial(go_on, 0)}
        done = request.schedule.repair(name, first, last, dry_run=dry_run, **pacing)
    except TimeoutError:
        return (
            f"So far {counted(sum(sent), 'run has', 'runs have')} been sent, and a page cannot "
            "wait for more. Press Repair again, or use the command celery schedule repair."
        ), any(sent)
    if not (done.sent and done.first and done.last):
        return "There is no run to repair.", False
    times = " to ".join(dict.fromkeys(map(clock_time, (done.first, done.last))))
    fate = "will be" if dry_run else "has been" if done.sent == 1 else "have been"
    return f"{counted(done.sent, 'run')} {fate} sent, planned for {times}.", True


def _cancel(request: Request, names: Sequence[str]) -> Results:
    results = pausing.cancel(request.schedule._context, names, dry_run=False)
    return {cancelled.name: (cancelled.summary, bool(cancelled)) for cancelled in results}


def _remove(request: Request, names: Sequence[str]) -> Results:
    gone = edits.remove(request.schedule._context, names, request.text("version") or None)
    return _results(names, gone, "{!r} has been removed.", "{!r} was gone.")


def entry_form(request: Request, name: str | None) -> EntryForm:
    """Return the form that edits the entry of that name or, without a name, that adds one."""
    if request.is_post:
        return EntryForm.open(request.schedule, name, field_texts(request.form))
    # A link may fill in the form for a new entry, as with any model in Django's admin.
    if name is None:
        return EntryForm(request.schedule, None, field_texts(request.query))
    return EntryForm.open(request.schedule, name)


def field_texts(arguments: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Return the text of each field."""
    return {key: values[-1] for key, values in arguments.items() if values}


def _save(request: Request, name: str | None) -> Result:
    form = entry_form(request, name)
    effect, changed = form.save(), (form.fields[key].label for key in form.changed)
    words = {"added": "Added.", "updated": f"Changed {', '.join(changed)}."}
    return words.get(effect, "Nothing was changed: it was so already."), effect in words


_UNTIL_AND_NOTE = {
    "until": Field("Until", "Such as 2030-01-31 09:00, in {zone}. Empty for no end."),
    "note": Field("Why", "Optional. Others see it, with your name."),
}
# In the order of their buttons.
OPERATIONS = {
    "run": Operation(
        "Run now",
        "run",
        _run,
        "One extra run is sent, for the present time. The planned runs stay as they are.",
        _run_outlook,
        suits=lambda entry: not entry.problem,
        bulk_result="Sent a run of {}.",
    ),
    "rerun": Operation(
        "Rerun",
        "run",
        _singly(_rerun),
        "The run is executed again, for the same period and with the present arguments. "
        "Of a fan-out, only the keys that failed are.",
        _rerun_outlook,
    ),
    "repair": Operation(
        "Repair",
        "run",
        _singly(_repair),
        "Each run in the gaps is sent once, oldest first. Runs that someone chose to skip, such "
        "as by a pause, are left out.",
        lambda request, name: [_repair(request, name, dry_run=True)[0]],
    ),
    "pause": Operation(
        "Pause",
        "pause",
        _pause,
        "Runs are skipped until the pause ends, and are not made up afterwards. "
        "To have them sent later, use Hold instead.",
        _pause_outlook,
        suits=lambda entry: not entry.pause,
        fields=_UNTIL_AND_NOTE,
        bulk_result="Paused {}.",
    ),
    "resume": Operation(
        "Resume",
        "pause",
        _resume,
        "Sending goes on with the next planned run. The runs that the pause skipped stay skipped.",
        _pause_outlook,
        suits=lambda entry: entry.pause,
        bulk_result="Resumed {}.",
    ),
    "hold": Operation(
        "Hold",
        "pause",
        _singly(_hold),
        "Nothing is sent until the hold ends. The runs stay owed, and are then sent as missed "
        "runs. A hold that is given again with a later end is extended.",
        _held,
        suits=lambda entry: True,
        fields={
            "prefix": Field("Names that start with", "Such as tenant:42:. Empty for every entry."),
            **_UNTIL_AND_NOTE,
        },
    ),
    "release": Operation(
        "Release",
        "pause",
        _singly(_release),
        "The hold ends, and the runs that it kept back are sent as missed runs.",
        _held,
        suits=lambda entry: entry.hold and entry.hold.name,
    ),
    "cancel": Operation(
        "Cancel runs",
        "pause",
        _cancel,
        "Runs that are owed, queued or running are cancelled. Later runs go on as planned.",
        lambda request, name: [request.schedule.cancel(name, dry_run=True).summary],
        suits=lambda entry: True,
        bulk_result="Cancelled the runs of {}.",
    ),
    "add": Operation("Add entry", "add", _singly(lambda request, _: _save(request, None))),
    "edit": Operation(
        "Edit", "change", _singly(_save), suits=lambda entry: entry.source == "stored"
    ),
    "remove": Operation(
        "Remove",
        "delete",
        _remove,
        "An entry is deleted with its history, and its runs that have not started are cancelled. "
        "This cannot be undone.",
        suits=lambda entry: entry.source == "stored",
        bulk_result="Removed {}.",
    ),
}
