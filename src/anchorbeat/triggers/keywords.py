"""A zone, bounds and exclusions that are written in a rule's text, in place of keywords."""

import re
from typing import Any

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers.phrase_tokens import DAY_NAME, MONTH_NAME
from anchorbeat.triggers.zones import looks_like_zone, zone_of

_DAY = r"\d\d?(?:st|nd|rd|th)?"
# The start of a date that has a year.
DATE = (
    rf"(?:{DAY_NAME},? )?(?:\d{{4}}[-/.][\dW]|\d{{8}}|\d\d?[-/.]\d\d?[-/.]\d{{4}}"
    rf"|(?:{_DAY}[- ](?:of )?{MONTH_NAME}|{MONTH_NAME}\.? {_DAY})[-.,]? ?\d{{4}})"
)

_ASSIGNED_ZONE = re.compile(r"(?:^|,? )(?:CRON_)?TZ ?= ?[\"']?([^\s\"']+)[\"']?", re.IGNORECASE)
_WORD = re.compile(
    r"(?: ?, ?| )(?:in )?\(?([^\s,()]+?)(?: time)?\)?(?:\.?$|(?=[ ,]))", re.IGNORECASE
)
_OFFSET = re.compile(r"(?:\+|(?:UTC|GMT)[+-])[\d:]+", re.IGNORECASE)
# Each is only half of a zone's year, or belongs to several zones.
_VAGUE_ZONE = re.compile(
    r"[ECMP][SD]?T|A[ECW][SD]T|[BIJ]ST|[CEW]EST|Eastern|Central|Mountain|Pacific", re.IGNORECASE
)
_LONGEST_SEARCHED = 300
_BOUND = re.compile(
    rf"(?: ?, ?| )(?:(from|starting|until|ending|except)(?: on| at| from| the end of)? (?={DATE})"
    r"|(counted) from )",
    re.IGNORECASE,
)
_KEYWORDS = {"until": "until", "ending": "until", "except": "exclude"}


def split_zone(text: str) -> tuple[str, dict[str, Any]]:
    """Return the text without its zone, and the zone as a keyword."""
    text = " ".join(text.split())
    if match := _ASSIGNED_ZONE.search(text):
        return (text[: match.start()] + text[match.end() :]).strip(), {"tz": match[1]}
    for match in reversed([*_WORD.finditer(text, max(len(text) - _LONGEST_SEARCHED, 0))]):
        if _VAGUE_ZONE.fullmatch(name := match[1]):
            raise InvalidSchedule(
                f"{shown(name)} could be several zones, or keep one offset all year: "
                "write a name such as 'America/New_York', or an offset such as 'UTC-05:00'"
            )
        # After "=" it is the zone of one date in an RFC 5545 rule.
        if (looks_like_zone(name) or _OFFSET.fullmatch(name)) and text[match.start() - 1] != "=":
            zone = re.sub(r"(?i)^(?:UTC|GMT)?([+-]\d\d):?(\d\d)$", r"\1:\2", name)
            return text[: match.start()] + text[match.end() :], {"tz": zone}
    return text, {}


def split_keywords(text: str) -> tuple[str, dict[str, Any]]:
    """Also take off such as ", from 2030-01-01, until 2030-06-30, except 2030-05-01"."""
    text, keywords = split_zone(text)
    body, *pieces = _BOUND.split(text)
    for word, value in zip(pieces[::3], pieces[2::3], strict=True):
        keyword = _KEYWORDS.get((word or "").lower(), "start")
        found: dict[str, Any] = dict(zip((keyword, "until"), _span(value), strict=False))
        if keyword == "exclude":
            spans = map(_span, re.split(rf"(?i)(?:,? and |, ?)(?={DATE})", value))
            found = {keyword: [(span[0], span[-1]) for span in spans]}
        keywords = merged(text, keywords, found)
    return body, keywords


def merged(text: str, written: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords from two places, which must not disagree."""
    given = {key: value for key, value in given.items() if value is not None}
    for key in sorted(written.keys() & given.keys()):
        if key != "tz" or zone_of(written[key]) != zone_of(given[key]):
            raise InvalidSchedule(
                f"{shown(text)} has its own {key}, and {key}={shown(given[key])} too: keep one"
            )
    return written | given


def _span(text: str) -> list[str]:
    return re.split(r"(?i) (?:to|through) ", text.strip(" ,."), maxsplit=1)
