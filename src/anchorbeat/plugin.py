"""What every `celery` command imports, through an entry point. It must stay light.

This is how a worker gets its guard without any setting.
"""

import os
from typing import Any

import click
from celery.signals import beat_embedded_init, beat_init, worker_init

# The worker's main process, as the beat that it forks remembers it.
_worker_pid: int | None = None


@worker_init.connect
def guard_worker(sender: Any, **_: Any) -> None:
    from anchorbeat.service.spawning import prepare_for_spawning
    from anchorbeat.service.start_up import CheckWorker
    from anchorbeat.worker.guard import Guard

    global _worker_pid
    _worker_pid = os.getpid()
    prepare_for_spawning(sender.app)
    sender.app.steps["consumer"].add(Guard)
    sender.app.steps["worker"].add(CheckWorker)


@beat_init.connect
def check_beat(sender: Any, **_: Any) -> None:
    from anchorbeat.service.start_up import check_scheduler

    if _worker_pid is None:  # Otherwise the worker has done it.
        check_scheduler(sender.app, sender.scheduler_cls)


@beat_embedded_init.connect
def tie_beat_to_worker(sender: Any, **_: Any) -> None:
    from anchorbeat.service.scheduler import Scheduler

    if isinstance(sender.scheduler, Scheduler):
        sender.scheduler.worker_pid = _worker_pid or os.getppid()


class _LoadedOnUse(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from anchorbeat.cli import GROUP

        self.commands = GROUP.commands
        return super().parse_args(ctx, args)


@click.group(cls=_LoadedOnUse)
def schedule(**_preload_options: Any) -> None:
    """Inspect and operate the schedule."""
