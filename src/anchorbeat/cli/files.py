"""export and import."""

from typing import BinaryIO, TextIO

import click

from anchorbeat.cli.command import command, json_option
from anchorbeat.cli.terminal import print_json, say, warn, write_lines
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import counted
from anchorbeat.control.importers import SCHEDULERS
from anchorbeat.control.transfer import Document


@command("export")
@click.argument("file", type=click.File("w", lazy=True), default="-")
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def export(schedule: Schedule, file: TextIO) -> None:
    """Write the stored entries and all pauses as JSON."""
    document = schedule.export()
    write_lines(document.dumps().splitlines(), file)
    for problem in document.left_out:
        warn(f"Warning: {problem}")


@command("import")
@click.argument("file", type=click.File("rb"), required=False)
@click.option("--from", "scheduler", type=click.Choice(SCHEDULERS), help="Read this scheduler.")
@click.option("--url", help="RedBeat's Redis, if not the one in the app's settings.")
@click.option("--dry-run", is_flag=True, help="Check and count, but change nothing.")
@json_option
def import_(
    schedule: Schedule,
    file: BinaryIO | None,
    scheduler: str | None,
    url: str | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Add the entries and pauses of an export, or of another scheduler.

    FILE may be - for standard input, and is taken whole or not at all. With --from, whatever
    cannot be carried over is named and left out, and the other scheduler's data is only read.
    """
    source: Document | bytes
    if scheduler and not file:
        source = schedule.export_from(scheduler, url=url)
    elif file and not scheduler and url is None:
        source = file.read()
    else:
        raise click.UsageError("Give either a FILE or --from. --url goes with --from redbeat.")
    result = schedule.import_(source, dry_run=dry_run)
    if as_json:
        return print_json(result)
    for warning in result.warnings:
        warn(f"Warning: {warning}")
    return say(
        f"{'Dry run: ' if dry_run else ''}{counted(result.added, 'entry', 'entries')} added, "
        f"{result.updated:,} updated, {result.unchanged:,} unchanged; {result.paused:,} paused."
    )
