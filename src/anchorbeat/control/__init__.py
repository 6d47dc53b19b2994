"""Operating a schedule from any process. The command line and Flower are views over this."""

from anchorbeat.control.schedule import Schedule

__all__ = ["Schedule"]
