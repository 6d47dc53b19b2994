"""What every `celery` command imports, through an entry point. It must stay light."""

from typing import Any

import click
from celery.signals import worker_init


@worker_init.connect
def guard_worker(sender: Any, **_: Any) -> None:
    from anchorbeat.worker.guard import install

    install(sender.app)


class _LoadedOnUse(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from anchorbeat.cli import COMMANDS

        for command in COMMANDS:
            self.add_command(command)
        return super().parse_args(ctx, args)


@click.group(cls=_LoadedOnUse)
def schedule(**_preload_options: Any) -> None:
    """Inspect and operate the schedule."""
