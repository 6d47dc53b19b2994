"""Every change that the console can make. `OPERATIONS`, at the end, is the one list of them.

The pages draw their buttons from that list, and the hosts their routes and permissions. Each
operation has a page that says what will happen, and only that page's button changes anything.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

from anchorbeat.console import display
from anchorbeat.console.forms import EntryForm, Field
from anchorbeat.console.request import EXPECTED, Failure, Receipt, Request
from anchorbeat.control.context import checked_text
from anchorbeat.control.edit import edits, pausing
from anchorbeat.control.formatting import clock_time, counted, log_change, some_of
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.read.listing import Filter, matching_names, page_of
from anchorbeat.control.send import by_hand
from anchorbeat.control.views import EntryView
from anchorbeat.errors import InvalidSchedule, UnknownEntry
from anchorbeat.model.entry import Entry
from anchorbeat.model.stdlib import batches
from anchorbeat.triggers import zone_of
from anchorbeat.triggers.datetimes import read_instant
from anchorbeat.triggers.instants import to_datetime

# What an operation did, in words, and whether that changed anything.
Result = tuple[str, bool]
# What it did to a batch of entries: the names of those that it changed, and the errors of others.
BatchResult = tuple[list[str], list[Exception]]

_MOST_NAMED = 5
_AT_ONCE = 250
# In seconds. Web servers commonly end a request after 30.
_LONGEST_REQUEST = 15


class Operation(NamedTuple):
    # On its button and its page.
    label: str
    # Django's admin has each as `anchorbeat.<permission>_entry`. Flower grants all or none.
    permission: str
    # Makes the change to the entry of that name.
    act: Callable[[Request, str], Result]
    # What it does to any entry. Its page says this first.
    meaning: str = ""
    # Yields what else its page should say, given the entry's present state.
    outlook: Callable[[Request, str], Iterator[str]] = lambda request, name: iter(())
    # Whether the top of an entry's page offers it. None if its buttons stand elsewhere.
    suits: Callable[[EntryView], object] | None = None
    # What its page asks for.
    fields: Mapping[str, Field] = {}
    # If it can be applied to a selection from the list: the result, with {} for "3 entries".
    bulk_result: str = ""
    # Makes the change to a batch of a selection. If it refuses the batch, it has changed nothing.
    act_on_batch: Callable[[Request, Sequence[str]], BatchResult] | None = None


def chosen_filter(request: Request) -> Filter:
    health, state = (cast(Any, request.text(word) or None) for word in ("health", "state"))
    search, task = request.text("search").strip(), request.text("task").strip()
    return Filter("", search, health, state, task=task)


def outlook(request: Request, operation: Operation) -> list[str]:
    """Say what an operation will do."""
    if not _is_for_selection(request, operation):
        return [operation.meaning, *operation.outlook(request, request.text("name"))]
    if after := request.text("after"):
        return [f"This goes on with the matches that come after {after!r}.", operation.meaning]
    if request.text("all"):
        context, chosen = request.schedule._context, chosen_filter(request)
        page = page_of(context, chosen, None, _MOST_NAMED, reverse=False)
        names, total, is_exact = [e.name for e in page.entries], page.total, page.is_total_exact
    else:
        names = [*_selection(request)]
        total, is_exact = len(names), True
    number = ("" if is_exact else "at least ") + counted(total, "entry", "entries")
    subject = f"{number}: {some_of(names[:_MOST_NAMED], total)}" if total else number
    return [f"This applies to {subject}.", operation.meaning]


def perform(request: Request, key: str, name: str) -> Receipt:
    """Apply an operation to the entry of that name, or else to the list's selection."""
    operation = OPERATIONS[key]
    if not _is_for_selection(request, operation):
        words, has_changed = operation.act(request, name)
        if has_changed:
            _log(request, key, [name or f"{request.text('prefix')}*"], words)
        return Receipt(words, "good" if has_changed else "warn", "" if key == "remove" else name)
    reached, changed, errors, stop, last = 0, 0, list[Exception](), "", ""
    deadline = time.monotonic() + _LONGEST_REQUEST
    try:
        for batch in batches(_selection(request), _AT_ONCE):
            if last and request.text("all") and time.monotonic() > deadline:
                stop = "A page cannot wait for more."
                break
            for names, (done, failed) in _in_parts(request, operation, batch):
                _log(request, key, done, operation.bulk_result.format("this entry"))
                reached, changed, last = reached + len(names), changed + len(done), names[-1]
                errors += failed
    except EXPECTED as error:
        if not last:
            raise
        # An outage would stop the rest too, and the user must still learn what was done.
        stop = str(error)
    words = operation.bulk_result.format(counted(changed, "entry", "entries"))
    if unchanged := reached - changed - len(errors):
        words += f" For {unchanged:,} there was nothing to do."
    if errors:
        words += f" It failed for {len(errors):,}. {' '.join(map(str, errors[:_MOST_NAMED]))}"
    if stop:
        words += f" It is not finished: it stopped after {last!r}. {stop}"
    tone = "bad" if errors or stop else "good" if changed else "warn"
    return Receipt(words, tone, stopped_after=last if stop and request.text("all") else "")


def _in_parts(
    request: Request, operation: Operation, names: Sequence[str]
) -> Iterator[tuple[Sequence[str], BatchResult]]:
    """Act on a batch. One entry can get it refused, so it is then halved until that is found."""
    assert operation.act_on_batch
    try:
        yield names, operation.act_on_batch(request, names)
    except (InvalidSchedule, UnknownEntry) as error:
        if len(names) == 1:
            yield names, ([], [error])
        else:
            yield from _in_parts(request, operation, names[: len(names) // 2])
            yield from _in_parts(request, operation, names[len(names) // 2 :])


def _is_for_selection(request: Request, operation: Operation) -> bool:
    return bool(operation.bulk_result) and not request.text("name")


def _selection(request: Request) -> Iterable[str]:
    """Return the names that were ticked in the list, or its matches as they are needed."""
    if request.text("all"):
        after = checked_text(request.text("after")) or None
        return matching_names(request.schedule._context, chosen_filter(request), after)
    if not request.form.get("selected"):
        raise InvalidSchedule("No entry is selected. Tick some in the list, or “Select all”.")
    # The names are percent-encoded, since a browser would alter the line breaks in a form's value.
    return dict.fromkeys(map(unquote, request.form["selected"]))


def _log(request: Request, key: str, subjects: Sequence[str], words: str) -> None:
    for subject in subjects:
        log_change(request.user, request.host, key, subject)
    request.log(key, subjects, words)


def _entry(request: Request, name: str) -> EntryView:
    if entry := request.schedule.get(name):
        return entry
    raise request.schedule.unknown(name)


def _note_and_end(request: Request) -> dict[str, Any]:
    until = request.text("until").strip() or None
    return {"note": request.text("note").strip(), "until": until, "by": request.user}


def _pause(request: Request, name: str) -> Result:
    has_changed = request.schedule.pause(name, **_note_and_end(request))
    pause = _entry(request, name).pause
    state = f"It has been paused {since_and_why(pause)}" if pause else "The pause has ended."
    return state if has_changed else f"Nothing was changed. {state}", has_changed


def _pause_batch(request: Request, names: Sequence[str]) -> BatchResult:
    return pausing.pause(request.schedule._context, names, **_note_and_end(request)), []


def _pause_outlook(request: Request, name: str) -> Iterator[str]:
    if pause := _entry(request, name).pause:
        yield f"It has been paused {since_and_why(pause)}"


def _resume(request: Request, name: str) -> Result:
    has_changed = request.schedule.resume(name)
    return "Resumed." if has_changed else "Nothing was changed: it was not paused.", has_changed


def _resume_batch(request: Request, names: Sequence[str]) -> BatchResult:
    return pausing.resume(request.schedule._context, names), []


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


def _run(request: Request, name: str) -> Result:
    outcome = request.schedule.run_now(name)
    return f"One run has been sent, for {clock_time(outcome.last)}. {outcome.detail}".strip(), True


def _run_batch(request: Request, names: Sequence[str]) -> BatchResult:
    context = request.schedule._context
    found = {each.name: each for each, _ in context.definitions(names) if isinstance(each, Entry)}
    # `require` raises, with the reason why an entry cannot be sent.
    results = by_hand.run_now(context, [found.get(n) or context.require(n) for n in names])
    errors = {name: each for name, each in results.items() if isinstance(each, Exception)}
    return [name for name in names if name not in errors], [*errors.values()]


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


def _cancel(request: Request, name: str, *, dry_run: bool = False) -> Result:
    cancelled = request.schedule.cancel(name, dry_run=dry_run)
    return cancelled.summary, bool(cancelled)


def _cancel_batch(request: Request, names: Sequence[str]) -> BatchResult:
    results = pausing.cancel(request.schedule._context, names, dry_run=False)
    return [cancelled.name for cancelled in results if cancelled], []


def _remove(request: Request, name: str) -> Result:
    has_changed = request.schedule.remove(name, version=request.text("version") or None)
    return f"{name!r} has been removed." if has_changed else f"{name!r} was gone.", has_changed


def _remove_batch(request: Request, names: Sequence[str]) -> BatchResult:
    return edits.remove(request.schedule._context, names, None), []


def entry_form(request: Request) -> EntryForm:
    """`entry` in the address is the one to edit. Without it, the form adds one."""
    name = request.text("entry") or None
    if request.is_post:
        return EntryForm.open(request.schedule, name, _typed(request.form))
    # A link may fill in the form for a new entry, as with any model in Django's admin.
    form = EntryForm.open(request.schedule, name)
    return form if name else form.fill(_typed(request.query))


def entry_form_as_sent(request: Request) -> EntryForm:
    """Return a form that only shows what was typed, for when the store cannot be asked."""
    form = EntryForm(request.schedule, request.text("entry") or None).fill(_typed(request.form))
    form.tasks = sorted({*form.tasks, request.text("task")} - {""})
    return form


def _typed(arguments: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {key: values[-1] for key, values in arguments.items() if values}


def _save(request: Request, name: str) -> Result:
    form = entry_form(request)
    if form.errors:
        raise Failure(
            400, "Nothing was saved", form.errors.get("", "Correct what is marked below.")
        )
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
        act_on_batch=_run_batch,
    ),
    "rerun": Operation(
        "Rerun",
        "run",
        _rerun,
        "The run is executed again, for the same period and with the present arguments. "
        "Of a fan-out, only the keys that failed are.",
        _rerun_outlook,
    ),
    "repair": Operation(
        "Repair",
        "run",
        _repair,
        "Each run in the gaps is sent once, oldest first. Runs that someone chose to skip, such "
        "as by a pause, are left out.",
        lambda request, name: iter([_repair(request, name, dry_run=True)[0]]),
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
        act_on_batch=_pause_batch,
    ),
    "resume": Operation(
        "Resume",
        "pause",
        _resume,
        "Sending goes on with the next planned run. The runs that the pause skipped stay skipped.",
        _pause_outlook,
        suits=lambda entry: entry.pause,
        bulk_result="Resumed {}.",
        act_on_batch=_resume_batch,
    ),
    "hold": Operation(
        "Hold",
        "pause",
        _hold,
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
        _release,
        "The hold ends, and the runs that it kept back are sent as missed runs.",
        _held,
        suits=lambda entry: entry.hold and entry.hold.name,
    ),
    "cancel": Operation(
        "Cancel runs",
        "pause",
        _cancel,
        "Runs that are owed, queued or running are cancelled. Later runs go on as planned.",
        lambda request, name: iter([_cancel(request, name, dry_run=True)[0]]),
        suits=lambda entry: True,
        bulk_result="Cancelled the runs of {}.",
        act_on_batch=_cancel_batch,
    ),
    "add": Operation("Add entry", "add", _save),
    "edit": Operation("Edit", "change", _save, suits=lambda entry: entry.source == "stored"),
    "remove": Operation(
        "Remove",
        "delete",
        _remove,
        "An entry is deleted with its history, and its runs that have not started are cancelled. "
        "This cannot be undone.",
        suits=lambda entry: entry.source == "stored",
        bulk_result="Removed {}.",
        act_on_batch=_remove_batch,
    ),
}
