"""flower."""

from importlib import import_module

import click

from anchorbeat.cli.command import fail


@click.command("flower", context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def flower(context: click.Context, options: tuple[str, ...]) -> None:
    """Start Flower, with a page for the schedule.

    OPTIONS are Flower's own, such as --port=5555 or --basic-auth=USER:PASSWORD.
    """
    try:
        import_module("anchorbeat.flower")
    except ImportError as error:
        fail(f"{error}. Install anchorbeat with its `flower` extra.")
    original = import_module("flower.command").flower
    with original.make_context("flower", list(options), parent=context.find_root()) as own:
        original.invoke(own)
