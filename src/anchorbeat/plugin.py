"""What every `celery` command imports. It must stay light."""

import click


@click.group()
def schedule() -> None:
    """Inspect and operate the schedule."""
