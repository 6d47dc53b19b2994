"""Time zones, from whatever people write for them."""

import re
from datetime import UTC, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, available_timezones

from anchorbeat.errors import InvalidSchedule, shown

_OFFSET = re.compile(r"([+-])([01]\d|2[0-3]):([0-5]\d)")


def zone_of(value: object) -> tzinfo:
    """Return a ZoneInfo or a fixed offset, so that equal zones are equal and can be stored."""
    if isinstance(value, str):
        return _named(value.strip()[:100])
    if isinstance(value, tzinfo):
        # Where zoneinfo, pytz and dateutil keep the name.
        for attribute in ("key", "zone", "_filename"):
            if name := getattr(value, attribute, None):
                return _named(name.rpartition("zoneinfo/")[2])
        if (offset := value.utcoffset(None)) is not None:
            return _named(zone_name(timezone(offset)))
    raise InvalidSchedule(
        f"{shown(value)} is not a zone with a name: use an IANA name such as 'Europe/Paris'"
    )


def looks_like_zone(word: str) -> bool:
    """Say whether a word is a zone's name, or starts as one does, as "Europe/Pariss"."""
    area, slash, _ = word.lower().partition("/")
    return area in _areas() if slash else area in _by_spelling()


def zone_name(zone: tzinfo) -> str:
    return str(zone).removeprefix("UTC") or "UTC"


@lru_cache(maxsize=2048)
def _named(name: str) -> tzinfo:
    if name.upper() in ("UTC", "ETC/UTC", "Z"):
        return UTC
    if match := _OFFSET.fullmatch(name):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        spelling = name.lower().replace(" ", "_")
    names = _by_spelling()
    if spelling in names:
        return ZoneInfo(names[spelling])
    cities = [known for known in names if known.endswith(f"/{spelling}")]
    # "UTC+2" is close to "Etc/GMT+2", which is two hours behind.
    close = sorted(cities) or get_close_matches(spelling, names, n=1, cutoff=0.8)
    remedy = (
        f"did you mean {names[close[0]]!r}?"
        if close and "gmt" not in close[0]
        else "use an IANA name such as 'Europe/Paris', or an offset such as '+02:00'"
    )
    raise InvalidSchedule(f"{shown(name)} is not a time zone: {remedy}")


@cache
def _areas() -> set[str]:
    return {name.partition("/")[0] for name in _by_spelling() if "/" in name}


@cache
def _by_spelling() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones()}
