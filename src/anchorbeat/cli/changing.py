"""add, update and remove."""

import json
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import click

from anchorbeat.app.stores import open_repository
from anchorbeat.cli.command import (
    answer,
    command,
    current_app,
    everything_option,
    fail,
    showing_progress,
    wants_json,
)
from anchorbeat.cli.terminal import warn
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import counted, dated
from anchorbeat.control.read.checks import no_such_task
from anchorbeat.control.transfer.importing import EXPIRED
from anchorbeat.control.views import Effect
from anchorbeat.declare import Recurrence, at, cron, every
from anchorbeat.declare.keywords import TIME
from anchorbeat.declare.schedulers import HOW_TO_CHOOSE
from anchorbeat.errors import NoStore
from anchorbeat.store.tables import LEASES

_MAKERS: dict[str, Callable[..., Recurrence]] = {"every": every, "cron": cron, "at": at}
_OPTIONAL = [*TIME, "jitter", "deadline", "pause-after", "renamed-from"]


def _json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None


_ENTRY_OPTIONS = [
    click.option("--every", metavar="INTERVAL", help="Such as '10 minutes' or 'weekday'."),
    click.option("--cron", metavar="EXPRESSION", help="Such as '0 9 * * 1-5'."),
    click.option("--at", metavar="TIME", help="Once, such as '2030-01-31 09:00'."),
    click.option("--tz", metavar="ZONE", help="The trigger's zone, if not the app's."),
    click.option("--start", metavar="TIME", help="No run before this."),
    click.option("--until", metavar="TIME", help="No run after this."),
    click.option(
        "--exclude", metavar="DATE", multiple=True, help="No run on this day. Repeatable."
    ),
    click.option("--args", metavar="JSON", callback=_json, help="Such as '[42]'."),
    click.option("--kwargs", metavar="JSON", callback=_json, help="""Such as '{"full": true}'."""),
    click.option(
        "--options", metavar="JSON", callback=_json, help="""Such as '{"queue": "mail"}'."""
    ),
    click.option("--jitter", metavar="DURATION", help="The longest delay added to a run."),
    click.option("--catch-up", metavar="all|latest|none", help="Which missed runs are sent."),
    click.option("--catch-up-limit", metavar="N", type=int, help="The most missed runs sent."),
    click.option("--grace", metavar="DURATION", help="A run at most this late is on time."),
    click.option(
        "--overlap", metavar="allow|skip|wait|replace", help="If the run before has not finished."
    ),
    click.option("--schedule", metavar="NAME", help="The named schedule."),
    click.option("--deadline", metavar="DURATION", help="A run that takes longer is overdue."),
    click.option("--pause-after", metavar="N", type=int, help="Pause after N failures in a row."),
    click.option("--renamed-from", metavar="NAME", help="The entry's earlier name."),
    click.option("--remote", is_flag=True, help="Accept a task that only another app has."),
]


def _entry_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_ENTRY_OPTIONS):
        function = option(function)
    return function


@command("add")
@click.argument("name")
@click.argument("task")
@_entry_options
@click.option("--immediately", is_flag=True, help="One extra run now, if the entry is new.")
@click.option("--paused", is_flag=True, help="Pause it in the same step.")
def add(schedule: Schedule, /, name: str, task: str, paused: bool, **options: Any) -> None:
    """Store an entry, or replace the one of that name."""
    is_remote, keywords = options.pop("remote"), _given(options)
    trigger = _trigger(keywords)
    _check_task(name, task, is_remote)
    _report(schedule, name, schedule.add(name, task, trigger, paused=paused or None))
    if not wants_json():
        warn_if_never_led()


@command("update")
@click.argument("name")
@click.option("--task", metavar="NAME", help="Another task.")
@_entry_options
@click.option("--unset", type=click.Choice(_OPTIONAL), multiple=True, help="Drop a keyword.")
def update(schedule: Schedule, /, name: str, unset: tuple[str, ...], **options: Any) -> None:
    """Change parts of a stored entry, and keep the rest."""
    is_remote, changes = options.pop("remote"), _given(options)
    for word in unset:
        if changes.setdefault(word.replace("-", "_"), None) is not None:
            raise click.UsageError(f"Give either --{word} or --unset {word}.")
    if not changes:
        raise click.UsageError("Say what to change, as in --cron '0 9 * * *'.")
    if changes.keys() & _MAKERS:
        words = [word for word in (*_MAKERS, *TIME) if changes.get(word) is not None]
        changes["trigger"] = _trigger({word: changes.pop(word) for word in words})
    _check_task(name, changes.get("task"), is_remote)
    _report(schedule, name, schedule.update(name, **changes))


@command("remove")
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
        with showing_progress("Entries") as progress:
            removed = schedule.remove_many(
                prefix or "", everything=everything, dry_run=dry_run, progress=progress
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
    text = f"{effect.capitalize()}: {name!r}. {outlook(schedule, name)}"
    answer(text.rstrip(), {"name": name, "effect": effect})


def warn_if_never_led() -> None:
    """Celery's own beat starts without a word, and never sees a stored entry."""
    with suppress(NoStore), closing(open_repository(current_app())) as repository:
        if not any(repository.scan(LEASES, page=1)):
            warn(
                f"Warning: anchorbeat has not run on {repository.location} yet, and no other "
                f"scheduler sends stored entries. {HOW_TO_CHOOSE}"
            )


def outlook(schedule: Schedule, name: str) -> str:
    entry = schedule.get(name)
    if entry is None or (entry.state == "active" and not entry.next_run):
        return ""
    if entry.next_run:
        return f"Next run: {dated(entry.next_run, schedule.now())}."
    return f"It is {entry.state}."
