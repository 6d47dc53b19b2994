"""When runs are due, as pure functions of time."""

from anchorbeat.triggers.clocks.zones import zone_of
from anchorbeat.triggers.intervals.durations import duration
from anchorbeat.triggers.rules import at_rule, cron_rule, crontab_rule, every_rule, rule_from_json
from anchorbeat.triggers.text import rule_from_text, rule_to_text

__all__ = [
    "at_rule",
    "cron_rule",
    "crontab_rule",
    "duration",
    "every_rule",
    "rule_from_json",
    "rule_from_text",
    "rule_to_text",
    "zone_of",
]
