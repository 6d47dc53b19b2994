"""pause, resume, hold, release and cancel."""

import click

from anchorbeat.cli.changing import outlook
from anchorbeat.cli.command import answer, command
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import counted

_note = click.option("-m", "--note", default="", help="Why, for whoever finds it so.")
_until = click.option("--until", metavar="TIME", help="When it ends by itself.")
_prefix = click.option("--prefix", default="", help="Only entries whose names start so.")


@command("pause")
@click.argument("name")
@_note
@_until
def pause(schedule: Schedule, name: str, note: str, until: str | None) -> None:
    """Skip an entry's runs until it is resumed."""
    changed = schedule.pause(name, note, until=until)
    text = f"Paused {name!r}. Its runs are skipped until {until or 'it is resumed'}."
    if not changed:
        entry = schedule.get(name)
        first = entry.pause.note if entry and entry.pause else ""
        text = f"{name!r} is already paused{f': {first}' if first else '.'}"
    answer(text, {"name": name, "changed": changed})


@command("resume")
@click.argument("name")
def resume(schedule: Schedule, name: str) -> None:
    """Let a paused entry go on, from its next planned run."""
    changed = schedule.resume(name)
    done = f"Resumed {name!r}." if changed else f"{name!r} was not paused."
    answer(f"{done} {outlook(schedule, name)}".rstrip(), {"name": name, "changed": changed})


@command("hold")
@_prefix
@_note
@_until
def hold(schedule: Schedule, prefix: str, note: str, until: str | None) -> None:
    """Send nothing for now. Runs stay owed."""
    changed = schedule.hold(prefix, until, note)
    end = until or "the release"
    done = f"Holding {_those(prefix)}. Runs stay owed until {end}."
    text = done if changed else f"There is already a hold on {_those(prefix)}."
    answer(text, {"prefix": prefix, "changed": changed})


@command("release")
@_prefix
def release(schedule: Schedule, prefix: str) -> None:
    """End a hold. Owed runs follow their catch_up."""
    changed = schedule.release(prefix)
    text = f"Released {_those(prefix)}."
    if not changed:
        text = f"There is no hold on {_those(prefix)}. Give --prefix just as `hold` had it."
    answer(text, {"prefix": prefix, "changed": changed})


@command("cancel")
@click.argument("name")
def cancel(schedule: Schedule, name: str) -> None:
    """Cancel an entry's unfinished and owed runs. It goes on from now."""
    cancelled = schedule.cancel(name)
    text = f"Cancelled {counted(cancelled, 'unfinished run')} of {name!r}, and any that it owed."
    # A one-off that is still to come is neither owed nor unfinished.
    answer(f"{text} {outlook(schedule, name)}".rstrip(), {"name": name, "cancelled": cancelled})


def _those(prefix: str) -> str:
    return f"the entries that start with {prefix!r}" if prefix else "all entries"
