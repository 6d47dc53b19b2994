"""The commands that change the schedule: entries, pauses and holds, and whole files of them."""

import json
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, BinaryIO, TextIO

import click

from anchorbeat.app.schedulers import HOW_TO_CHOOSE
from anchorbeat.app.stores import open_repository
from anchorbeat.cli.command import (
    answer,
    command,
    current_app,
    everything_option,
    fail,
    prefix_option,
    progress_bar,
    system_user,
    wants_json,
    warn,
    write_lines,
)
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import counted, dated
from anchorbeat.control.read.checks import no_such_task
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.transfer.document import Document
from anchorbeat.control.transfer.importing import EXPIRED
from anchorbeat.control.transfer.other_schedulers import SCHEDULERS
from anchorbeat.control.views import Effect
from anchorbeat.declare import Recurrence, at, cron, every
from anchorbeat.declare.keywords import KEYWORDS, TIME, Keyword
from anchorbeat.errors import NoStore
from anchorbeat.store.tables import LEASES

_MAKERS: dict[str, Callable[..., Recurrence]] = {"every": every, "cron": cron, "at": at}
_STORABLE = [keyword for keyword in KEYWORDS.values() if keyword.kind != "function"]
_OPTIONAL = [*TIME, *(each.name.replace("_", "-") for each in _STORABLE if each.is_optional)]


def _json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None


def _option(keyword: Keyword) -> click.Option:
    word = keyword.name.replace("_", "-")
    if keyword.kind == "flag":
        return click.Option([f"--{word}/--no-{word}"], default=None, help=keyword.help)
    return click.Option(
        [f"--{word}"],
        metavar="|".join(keyword.choices) or keyword.kind.upper(),
        type=int if keyword.kind == "count" else str,
        help=keyword.help,
    )


_ENTRY_OPTIONS = [
    click.Option(["--every"], metavar="INTERVAL", help="Such as '10 minutes' or 'weekday'."),
    click.Option(["--cron"], metavar="EXPRESSION", help="Such as '0 9 * * 1-5'."),
    click.Option(["--at"], metavar="TIME", help="Once, such as '2030-01-31 09:00'."),
    click.Option(["--tz"], metavar="ZONE", help="The trigger's zone, if not the app's."),
    click.Option(["--start"], metavar="TIME", help="No run before this."),
    click.Option(["--until"], metavar="TIME", help="No run after this."),
    click.Option(
        ["--exclude"], metavar="DATE", multiple=True, help="No run on this day. Repeatable."
    ),
    click.Option(["--args"], metavar="JSON", callback=_json, help="Such as '[42]'."),
    click.Option(
        ["--kwargs"], metavar="JSON", callback=_json, help="""Such as '{"full": true}'."""
    ),
    click.Option(
        ["--options"], metavar="JSON", callback=_json, help="""Such as '{"queue": "mail"}'."""
    ),
    *map(_option, _STORABLE),
    click.Option(["--remote"], is_flag=True, help="Accept a task that only another app has."),
]


@command("add", is_change=True, shared=_ENTRY_OPTIONS)
@click.argument("name")
@click.argument("task")
@click.option("--paused", is_flag=True, help="Pause it in the same step.")
def add(
    schedule: Schedule, /, name: str, task: str, paused: bool, remote: bool, **options: Any
) -> None:
    """Store an entry, or replace the one of that name."""
    trigger = _trigger(_given(options))
    _check_task(name, task, remote)
    _report(schedule, name, schedule.add(name, task, trigger, paused=paused or None))
    _warn_if_never_led()


@command("update", is_change=True, shared=_ENTRY_OPTIONS)
@click.argument("name")
@click.option("--task", metavar="NAME", help="Another task.")
@click.option("--unset", type=click.Choice(_OPTIONAL), multiple=True, help="Drop a keyword.")
def update(
    schedule: Schedule, /, name: str, unset: tuple[str, ...], remote: bool, **options: Any
) -> None:
    """Change parts of a stored entry, and keep the rest."""
    changes = _given(options)
    for word in unset:
        if changes.setdefault(word.replace("-", "_"), None) is not None:
            raise click.UsageError(f"Give either --{word} or --unset {word}.")
    if not changes:
        raise click.UsageError("Say what to change, as in --cron '0 9 * * *'.")
    if changes.keys() & _MAKERS:
        words = [word for word in (*_MAKERS, *TIME) if changes.get(word) is not None]
        changes["trigger"] = _trigger({word: changes.pop(word) for word in words})
    _check_task(name, changes.get("task"), remote)
    _report(schedule, name, schedule.update(name, **changes))


@command("remove", is_change=True)
@click.argument("name", required=False)
@click.option("--prefix", metavar="TEXT", help="Remove every stored entry whose name starts so.")
@everything_option
@click.option("--dry-run", is_flag=True, help="With --prefix, only count.")
def remove(
    schedule: Schedule, name: str | None, prefix: str | None, everything: bool, dry_run: bool
) -> None:
    """Delete a stored entry, or all that have a prefix."""
    is_many = prefix is not None or everything
    if (name is None) != is_many or (dry_run and not is_many):
        raise click.UsageError("Give either a NAME or --prefix. --dry-run goes with --prefix.")
    if name is not None:
        if not schedule.remove(name):
            raise schedule.unknown(name)
        removed, what = 1, repr(name)
    else:
        with progress_bar("Entries") as bar:
            removed = schedule.remove_many(
                prefix or "", everything=everything, dry_run=dry_run, progress=bar.update
            )
        what = counted(removed, "entry", "entries")
    answer(f"{'Would remove' if dry_run else 'Removed'} {what}.", {"removed": removed})


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value not in (None, ())}


def _trigger(keywords: dict[str, Any]) -> Recurrence:
    chosen = [kind for kind in _MAKERS if kind in keywords]
    if len(chosen) != 1:
        raise click.UsageError("Give exactly one of --every, --cron and --at.")
    when = keywords.pop(chosen[0])
    return _MAKERS[chosen[0]](when, **keywords)


def _check_task(name: str, task: str | None, is_remote: bool) -> None:
    app = current_app()
    app.loader.import_default_modules()
    if task is not None and not is_remote and task not in app.tasks:
        fail(f"Entry {name!r}: {no_such_task(app, task)}")


def _report(schedule: Schedule, name: str, effect: Effect) -> None:
    if effect == "expired" and not wants_json():
        fail(f"Entry {name!r} is not stored: {EXPIRED}.")
    text = f"{effect.capitalize()}: {name!r}. {_outlook(schedule, name)}"
    answer(text, {"name": name, "effect": effect})


def _warn_if_never_led() -> None:
    """Celery's own beat starts without a word, and never sees a stored entry."""
    with suppress(NoStore), closing(open_repository(current_app())) as repository:
        if not (wants_json() or any(repository.scan(LEASES, page=1))):
            _warning(
                f"anchorbeat has not run on {repository.store.location} yet, and no other "
                f"scheduler sends stored entries. {HOW_TO_CHOOSE}"
            )


def _outlook(schedule: Schedule, name: str) -> str:
    """Say what an entry will do next, if it exists."""
    if (entry := schedule.get(name)) is None:
        return ""
    state = "" if entry.state == "active" else f"It is {entry.state}. "
    coming = f"Next run: {dated(entry.next_run, schedule.now())}." if entry.next_run else ""
    return state + coming


_note = click.option("-m", "--note", default="", help="Why, for whoever finds it so.")
_until = click.option("--until", metavar="TIME", help="When it ends. A date is its whole day.")
_by = click.option("--by", default=system_user, help="Who does it. The default is your user name.")
_name = click.option("--name", help="Only the entry with exactly this name.")


@command("pause", is_change=True)
@click.argument("name")
@_note
@_until
@_by
def pause(schedule: Schedule, name: str, note: str, until: str | None, by: str) -> None:
    """Skip an entry's runs until it is resumed. Of two pauses, the later end wins."""
    changed = schedule.pause(name, note, until=until, by=by)
    text = f"Paused {name!r}. Its runs are skipped until {until or 'it is resumed'}."
    if not changed:
        entry = schedule.get(name)
        since = f", {since_and_why(entry.pause)}" if entry and entry.pause else "."
        text = f"{name!r} is already paused{since}"
    answer(text, {"name": name, "changed": changed})


@command("resume", is_change=True)
@click.argument("name")
def resume(schedule: Schedule, name: str) -> None:
    """Let a paused entry go on, from its next planned run."""
    changed = schedule.resume(name)
    done = f"Resumed {name!r}." if changed else f"{name!r} was not paused."
    answer(f"{done} {_outlook(schedule, name)}", {"name": name, "changed": changed})


@command("hold", is_change=True)
@prefix_option
@_name
@_note
@_until
@_by
def hold(
    schedule: Schedule, prefix: str, name: str | None, note: str, until: str | None, by: str
) -> None:
    """Send nothing for now. Runs stay owed. Of two holds, the later end wins."""
    changed, those = schedule.hold(prefix, until, note, name=name, by=by), _those(prefix, name)
    entries = schedule.count(prefix=prefix) if name is None else 1
    text = f"Holding {those}. Runs stay owed until {until or 'the release'}."
    if not changed:
        text = f"There is already a hold on {those}, for at least that long."
    if name is None:
        text += f" {counted(entries, 'entry matches', 'entries match')} at present."
    answer(text, {"prefix": prefix, "name": name, "changed": changed, "entries": entries})


@command("release", is_change=True)
@prefix_option
@_name
def release(schedule: Schedule, prefix: str, name: str | None) -> None:
    """End a hold. Owed runs follow their catch_up."""
    changed, those = schedule.release(prefix, name=name), _those(prefix, name)
    text = f"Released {those}." if changed else f"There is no hold on {those}."
    if others := " ".join(map(hold_in_words, schedule.holds())):
        text += f" Other holds stay, each until it is released as it was given. {others}"
    answer(text, {"prefix": prefix, "name": name, "changed": changed})


@command("cancel", is_change=True)
@click.argument("name")
@click.option("--dry-run", is_flag=True, help="Only say what would be cancelled.")
def cancel(schedule: Schedule, name: str, dry_run: bool) -> None:
    """Cancel an entry's unfinished and owed runs. It goes on from now."""
    result = schedule.cancel(name, dry_run=dry_run)
    # A one-off that is still to come is neither owed nor unfinished, so the outlook names it.
    text = f"{result.summary} {_outlook(schedule, name)}"
    answer(text, {**result.to_json(), "cancelled": result.sent})


def _those(prefix: str, name: str | None) -> str:
    if name is not None:
        return repr(name)
    return f"the entries that start with {prefix!r}" if prefix else "all entries"


@command("export", json_help="It is JSON in any case.")
@click.argument("file", type=click.File("w", lazy=True), default="-")
def export(schedule: Schedule, file: TextIO) -> None:
    """Write the stored entries and all pauses as JSON."""
    # A progress bar would run into rows that go to the same terminal.
    is_mixed = file.name in ("-", "<stdout>") and sys.stdout.isatty()
    with progress_bar("Entries", is_shown=not is_mixed) as bar:
        write_lines(schedule.export_lines(warn=_warning, progress=bar.update), file)


@command("import", is_change=True)
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--from", "scheduler", type=click.Choice(SCHEDULERS), help="Read this scheduler.")
@click.option("--url", help="RedBeat's Redis, if not the one in the app's settings.")
@click.option("--dry-run", is_flag=True, help="Check and count, but change nothing.")
def import_(
    schedule: Schedule, file: BinaryIO | None, scheduler: str | None, url: str | None, dry_run: bool
) -> None:
    """Add the entries and pauses of an export, or of another scheduler.

    FILE may be - for standard input, and is taken whole or not at all. With --from, whatever
    cannot be carried over is named and left out, and the other scheduler's data is only read.
    """
    if bool(file) == bool(scheduler) or (file and url is not None):
        raise click.UsageError("Give either a FILE or --from. --url goes with --from redbeat.")
    _import(schedule, file or schedule.export_from(scheduler or "", url=url), dry_run)


@command("sync", is_change=True)
@click.argument("file", type=click.File("rb"))
@click.option("--prefix", default="", help="What the names of all these entries start with.")
@everything_option
@click.option("--dry-run", is_flag=True, help="Check and count, but change nothing.")
def sync(schedule: Schedule, file: BinaryIO, prefix: str, everything: bool, dry_run: bool) -> None:
    """Make the stored entries under a prefix equal to those of an export."""
    _import(schedule, file, dry_run, sync=prefix, everything=everything)


def _import(schedule: Schedule, source: Document | BinaryIO, dry_run: bool, **more: Any) -> None:
    with progress_bar("Rows checked, then written") as bar:
        result = schedule.import_(source, dry_run=dry_run, progress=bar.update, **more)
    if not dry_run:
        _warn_if_never_led()
    for warning in () if wants_json() else result.warnings:
        _warning(warning)
    removed = f", {result.removed:,} removed" if result.removed else ""
    answer(
        f"{'Dry run: ' if dry_run else ''}{counted(result.added, 'entry', 'entries')} added, "
        f"{result.updated:,} updated, {result.unchanged:,} unchanged{removed}; "
        f"{result.paused:,} paused.",
        result,
    )


def _warning(text: str) -> None:
    warn(f"Warning: {text}")
