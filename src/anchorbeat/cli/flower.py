"""flower."""

from importlib import import_module
from importlib.util import find_spec

import click

from anchorbeat.cli.command import fail


@click.command("flower", context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def flower(context: click.Context, options: tuple[str, ...]) -> None:
    """Start Flower, with a page for the schedule.

    OPTIONS are Flower's own, such as --port=5555 or --basic-auth=USER:PASSWORD.
    """
    if find_spec("flower") is None:
        fail("Flower is not installed. Install anchorbeat with its `flower` extra.")
    import_module("anchorbeat.flower")
    original = import_module("flower.command").flower
    with original.make_context("flower", list(options), parent=context.find_root()) as own:
        original.invoke(own)
