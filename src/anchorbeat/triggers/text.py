"""Any rule as one line of text, and back: for forms, pages and the command line."""

import re
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.base import Rule
from anchorbeat.triggers.clocks.datetimes import DEFAULT_ANCHOR
from anchorbeat.triggers.cron.dialects import from_systemd
from anchorbeat.triggers.cron.expression import looks_like_cron
from anchorbeat.triggers.keywords import DATE, merged, split_keywords
from anchorbeat.triggers.rules import rule_from_json

# Errors advise such as cron('0 9 * * *'), and people paste that.
_CALL = re.compile(r"(?i)(every|at|crontab|cron) ?\( ?(['\"]?)([^'\"]*)\2(?:, ?(second=.*))? ?\)")
_SECOND = re.compile(r"(?i),? second ?= ?['\"]?([^\s'\"]+)['\"]?$")
_ONE_OFF = re.compile(rf"(?i)(?:once,? )?(?:at |on )?({DATE}.*)")
_FROM_TODAY = re.compile(r"(?i)(?:now|today|tonight|tomorrow|next|this|in \d+|in an?)\b")
_NEEDS_NO_EVERY = re.compile(r"(?:at|on|the|once|twice|runs?|\w+ly)\b|.*(?:every|each|FREQ=)")


def rule_from_text(text: str, **keywords: Any) -> Rule:
    """Read cron, words, an interval, an RFC 5545 rule, or one date and time.

    The keywords are `tz`, `start`, `until` and `exclude`, which the text may also hold.
    """
    if not isinstance(text, str) or not text.strip():
        raise InvalidSchedule(
            f"{shown(text)} is not a schedule: write one such as '10 minutes', "
            "'weekday at 9am', '0 9 * * *' or '2030-01-31 09:00'"
        )
    body, written = split_keywords(text)
    return rule_from_json(_kind(body) | merged(text, written, keywords))


def rule_to_text(rule: Rule) -> str:
    """Return a text that `rule_from_text` reads as an equal rule. Raise for a rule in code."""
    data = rule.to_json()
    if "every" in data:
        parts = ["every " * (not _NEEDS_NO_EVERY.match(data["every"])) + data["every"]]
    elif "crontab" in data:
        parts = [f"crontab({data['crontab']})"]
    else:
        parts = [data.get("cron") or _moment(data["at"])]
    if "second" in data:
        parts.append(f"second={data['second']}")
    if "start" in data:
        day, _, time = (start := _moment(data["start"])).partition(" ")
        is_time_alone = "every" in data and day == str(DEFAULT_ANCHOR.date())
        parts.append(f"counted from {time}" if is_time_alone else f"from {start}")
    if "until" in data:
        parts.append(f"until {_moment(data['until'])}")
    if "exclude" in data:
        spans = ([each] if isinstance(each, str) else each for each in data["exclude"])
        parts.append(f"except {describe.listed([' to '.join(map(_moment, s)) for s in spans])}")
    if zone := data.get("tz"):
        parts.append(zone if "/" in zone or zone == "UTC" else f"TZ={zone}")
    return ", ".join(parts)


def _kind(text: str) -> dict[str, str]:
    if (call := _CALL.fullmatch(text)) and call[1].lower() != "cron":
        return {call[1].lower(): call[3]}
    if call and call[2]:
        text = f"{call[3]} {call[4] or ''}".strip()
    text = text.strip("'\"`") if text[:1] == text[-1:] else text
    if systemd := from_systemd(text):
        return {"cron": systemd.expression, "second": systemd.second}
    text = re.sub("(?i)^OnCalendar ?= ?", "", text)
    if re.fullmatch(r"(?:19|20)\d\d[01]\d[0-3]\d", text):
        raise InvalidSchedule(
            f"{shown(text)} could be a date or a length: "
            f"write '{text[:4]}-{text[4:6]}-{text[6:]}' or '{text} seconds'"
        )
    if (once := _ONE_OFF.fullmatch(text)) and not re.fullmatch(r"[\d.]+ ?[a-z]*", text):
        return {"at": once[1]}
    if _FROM_TODAY.match(text):
        raise InvalidSchedule(
            f"{shown(text)} depends on when it is read: write a date such as '2030-01-31 09:00', "
            "or start with 'every' if it repeats"
        )
    if looks_like_cron(text):
        second = _SECOND.search(text)
        return {"cron": text[: second.start()], "second": second[1]} if second else {"cron": text}
    return {"every": text}


def _moment(iso: str) -> str:
    return re.sub(r"(T\d\d:\d\d):00(?!\.)", r"\1", iso).replace("T", " ")
