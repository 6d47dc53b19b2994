"""The public name of the signals."""

from anchorbeat.integration.signals import *  # noqa: F403
