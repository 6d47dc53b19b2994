"""add, remove, pause and resume."""

import json
from typing import Any

import click

from anchorbeat.cli.command import command, current_app, fail
from anchorbeat.cli.terminal import say
from anchorbeat.control import Schedule
from anchorbeat.control.checks import no_such_task
from anchorbeat.control.formatting import dated
from anchorbeat.integration.declare import Recurrence, at, cron, every


def _json(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None


@command("add")
@click.argument("name")
@click.argument("task")
@click.option("--every", metavar="INTERVAL", help="Such as '10 minutes' or 'weekday'.")
@click.option("--cron", metavar="EXPRESSION", help="Such as '0 9 * * 1-5'.")
@click.option("--at", metavar="TIME", help="Once, such as '2030-01-31 09:00'.")
@click.option("--tz", metavar="ZONE", help="The trigger's zone, if not the app's.")
@click.option("--start", metavar="TIME", help="No run before this.")
@click.option("--until", metavar="TIME", help="No run after this.")
@click.option("--exclude", metavar="DATE", multiple=True, help="No run on this day. Repeatable.")
@click.option("--args", metavar="JSON", callback=_json, help="Such as '[42]'.")
@click.option("--kwargs", metavar="JSON", callback=_json, help="""Such as '{"full": true}'.""")
@click.option("--options", metavar="JSON", callback=_json, help="""Such as '{"queue": "mail"}'.""")
@click.option("--jitter", metavar="DURATION", help="The longest delay added to a run.")
@click.option("--catch-up", metavar="all|latest|none", help="Which missed runs are sent.")
@click.option("--catch-up-limit", metavar="N", type=int, help="The most missed runs sent.")
@click.option("--grace", metavar="DURATION", help="A run at most this late is on time.")
@click.option("--overlap", metavar="allow|skip|wait", help="If the run before has not finished.")
@click.option("--schedule", metavar="NAME", help="The named schedule.")
@click.option("--remote", is_flag=True, help="Accept a task that only another app has.")
def add(schedule: Schedule, /, name: str, task: str, remote: bool, **keywords: Any) -> None:
    """Store an entry, or replace the one of that name."""
    trigger = _trigger({key: value for key, value in keywords.items() if value not in (None, ())})
    app = current_app()
    app.loader.import_default_modules()
    if not remote and task not in app.tasks:
        fail(f"Entry {name!r}: {no_such_task(app, task)}")
    effect = schedule.add(name, task, trigger)
    say(f"{effect.capitalize()}: {name!r}. {_outlook(schedule, name)}")


@command("remove")
@click.argument("name")
def remove(schedule: Schedule, name: str) -> None:
    """Delete a stored entry."""
    if not schedule.remove(name):
        raise schedule.unknown(name)
    say(f"Removed {name!r}.")


@command("pause")
@click.argument("name")
@click.option("-m", "--note", default="", help="Why, for whoever finds it paused.")
def pause(schedule: Schedule, name: str, note: str) -> None:
    """Skip an entry's runs until it is resumed."""
    if schedule.pause(name, note):
        say(f"Paused {name!r}. Its runs are skipped until it is resumed.")
    else:
        say(f"{name!r} was paused already.")


@command("resume")
@click.argument("name")
def resume(schedule: Schedule, name: str) -> None:
    """Let a paused entry go on, from its next planned run."""
    was_paused = schedule.resume(name)
    done = f"Resumed {name!r}." if was_paused else f"{name!r} was not paused."
    say(f"{done} {_outlook(schedule, name)}".rstrip())


def _trigger(keywords: dict[str, Any]) -> Recurrence:
    makers: dict[str, Any] = {"every": every, "cron": cron, "at": at}
    chosen = [kind for kind in makers if kind in keywords]
    if len(chosen) != 1:
        raise click.UsageError("Give exactly one of --every, --cron and --at.")
    when = keywords.pop(chosen[0])
    trigger: Recurrence = makers[chosen[0]](when, **keywords)
    return trigger


def _outlook(schedule: Schedule, name: str) -> str:
    entry = schedule.get(name)
    if entry is None or (entry.state == "active" and not entry.next_run):
        return ""
    if entry.next_run:
        return f"Next run: {dated(entry.next_run, schedule.now())}."
    return f"It is {entry.state}."
