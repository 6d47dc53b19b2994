"""export, import and sync."""

import sys
from typing import BinaryIO, TextIO

import click

from anchorbeat.cli.changing import warn_if_never_led
from anchorbeat.cli.command import command, everything_option, showing_progress, wants_json
from anchorbeat.cli.terminal import print_json, say, warn, write_lines
from anchorbeat.control import Schedule
from anchorbeat.control.edit.edits import unwatched
from anchorbeat.control.formatting import counted
from anchorbeat.control.transfer.document import Document
from anchorbeat.control.transfer.other_schedulers import SCHEDULERS
from anchorbeat.control.views import Imported

_PROGRESS = "Rows checked, then written"


@command("export", json_help="It is JSON in any case.")
@click.argument("file", type=click.File("w", lazy=True), default="-")
def export(schedule: Schedule, file: TextIO) -> None:
    """Write the stored entries and all pauses as JSON."""
    left_out: list[str] = []
    with showing_progress("Entries") as progress:
        # A count would run into rows that go to the same terminal.
        is_mixed = file.name in ("-", "<stdout>") and sys.stdout.isatty()
        watcher = unwatched if is_mixed else progress
        write_lines(schedule.export_lines(warn=left_out.append, progress=watcher), file)
    for problem in left_out:
        warn(f"Warning: {problem}")


@command("import")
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
    source: Document | BinaryIO
    if scheduler and not file:
        source = schedule.export_from(scheduler, url=url)
    elif file and not scheduler and url is None:
        source = file
    else:
        raise click.UsageError("Give either a FILE or --from. --url goes with --from redbeat.")
    with showing_progress(_PROGRESS) as progress:
        result = schedule.import_(source, dry_run=dry_run, progress=progress)
    _report(result, dry_run)


@command("sync")
@click.argument("file", type=click.File("rb"))
@click.option("--prefix", default="", help="What the names of all these entries start with.")
@everything_option
@click.option("--dry-run", is_flag=True, help="Check and count, but change nothing.")
def sync(schedule: Schedule, file: BinaryIO, prefix: str, everything: bool, dry_run: bool) -> None:
    """Make the stored entries under a prefix equal to those of an export."""
    with showing_progress(_PROGRESS) as progress:
        result = schedule.import_(
            file, dry_run=dry_run, sync=prefix, everything=everything, progress=progress
        )
    _report(result, dry_run)


def _report(result: Imported, dry_run: bool) -> None:
    if wants_json():
        return print_json(result)
    if not dry_run:
        warn_if_never_led()
    for warning in result.warnings:
        warn(f"Warning: {warning}")
    removed = f", {result.removed:,} removed" if result.removed else ""
    return say(
        f"{'Dry run: ' if dry_run else ''}{counted(result.added, 'entry', 'entries')} added, "
        f"{result.updated:,} updated, {result.unchanged:,} unchanged{removed}; "
        f"{result.paused:,} paused."
    )
