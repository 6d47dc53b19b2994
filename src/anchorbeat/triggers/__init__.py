"""When runs are due, as pure functions of time."""

from anchorbeat.triggers.clocks.zones import zone_of
from anchorbeat.triggers.intervals.durations import duration
from anchorbeat.triggers.rules import at_rule, cron_rule, crontab_rule, every_rule, rule_from_json

__all__ = [
    "at_rule",
    "cron_rule",
    "crontab_rule",
    "duration",
    "every_rule",
    "rule_from_json",
    "zone_of",
]
