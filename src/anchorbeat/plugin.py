"""What every `celery` command imports, through an entry point. It must stay light."""

from typing import Any

import click
from celery.signals import worker_init


@worker_init.connect
def guard_worker(sender: Any, **_: Any) -> None:
    from anchorbeat.worker.guard import install

    install(sender.app)


@click.group()
def schedule() -> None:
    """Inspect and operate the schedule."""
