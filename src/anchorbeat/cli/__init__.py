"""The subcommands of `celery schedule`: thin views over `Schedule`."""

from anchorbeat.cli import changing, reading, sending  # noqa: F401
from anchorbeat.cli.command import COMMANDS

__all__ = ["COMMANDS"]

COMMANDS.append(sending.flower)
