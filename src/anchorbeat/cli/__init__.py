"""The subcommands of `celery schedule`: thin views over `Schedule`."""

from anchorbeat.cli import changing, files, flower, pausing, reading, sending, watching  # noqa: F401
from anchorbeat.cli.command import COMMANDS

__all__ = ["COMMANDS"]

COMMANDS.append(flower.flower)
