"""The subcommands of `celery schedule`: thin views over `Schedule`."""

from anchorbeat.cli import changing, reading, sending  # noqa: F401
from anchorbeat.cli.command import GROUP

__all__ = ["GROUP"]
