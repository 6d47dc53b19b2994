"""When runs are due, as pure functions of time. Start reading at `base`.

- `rules` reads what a user wrote. It uses the parsers in `cron_syntax`, `rrule_syntax`,
  `phrases` (plain words), `datetimes` and `zones`.
- `intervals`, `cron`, `rrule`, `solar` and `custom` work out the runs of each kind of pattern.
- `kinds` adds the zone, bounds and `exclusions`, and `describe` helps to put it all in words.
"""

from anchorbeat.triggers.intervals import duration
from anchorbeat.triggers.rules import (
    at_rule,
    cron_rule,
    crontab_rule,
    every_rule,
    rule_from_json,
    rule_from_text,
    rule_to_text,
)
from anchorbeat.triggers.zones import zone_of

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
