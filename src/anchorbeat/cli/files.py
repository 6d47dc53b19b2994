"""export and import."""

from typing import BinaryIO, TextIO

import click

from anchorbeat.cli.command import command, json_option
from anchorbeat.cli.terminal import print_json, say, warn
from anchorbeat.cli.wording import counted
from anchorbeat.control import Schedule


@command("export")
@click.argument("file", type=click.File("w", atomic=True), default="-")
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def export(schedule: Schedule, file: TextIO) -> None:
    """Write the stored entries and all pauses as JSON."""
    document = schedule.export()
    file.write(document.dumps())
    for problem in document.left_out:
        warn(f"Warning: {problem}")


@command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check the file and count, but change nothing.")
@json_option
def import_(schedule: Schedule, file: BinaryIO, dry_run: bool, as_json: bool) -> None:
    """Add the entries and pauses of an export: all, or none.

    FILE may be - for standard input.
    """
    result = schedule.import_(file.read(), dry_run=dry_run)
    if as_json:
        return print_json(result)
    for warning in result.warnings:
        warn(f"Warning: {warning}")
    return say(
        f"{'Dry run: ' if dry_run else ''}{counted(result.added, 'entry', 'entries')} added, "
        f"{result.updated:,} updated, {result.unchanged:,} unchanged; {result.paused:,} paused."
    )
