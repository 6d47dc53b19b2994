"""Text, times and amounts for people: on the command line, in the web pages and in the log."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, pairwise

from anchorbeat.model.alerts import logger
from anchorbeat.model.masking import printable, without_passwords
from anchorbeat.triggers.describe import WEEKDAYS

_UNITS = (("y", 365.25 * 86400, 2), ("d", 86400, 2), ("h", 3600, 2), ("min", 60, 1.5))


def clean(text: str) -> str:
    """Mask passwords, and spell out whatever a screen would act on or not show."""
    return printable(without_passwords(text))


def clock_time(moment: datetime) -> str:
    """Write "Thu 2030-01-31 09:00 CET". `strftime` would take a tenth of a long listing's time."""
    time = moment.time().isoformat("seconds" if moment.second or moment.microsecond else "minutes")
    return f"{WEEKDAYS[moment.isoweekday()][:3]} {moment.date()} {time} {moment.tzname()}"


def span(seconds: float) -> str:
    for unit, length, least in _UNITS:
        if seconds >= least * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def distance(moment: datetime, now: datetime) -> str:
    # Subtracting two datetimes of one zone would ignore a clock change between them.
    seconds = moment.timestamp() - now.timestamp()
    if abs(seconds) < 1:
        return "now"
    return f"in {span(seconds)}" if seconds > 0 else f"{span(-seconds)} ago"


def dated(moment: datetime, now: datetime) -> str:
    return f"{clock_time(moment)} ({distance(moment, now)})"


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def some_of(names: Sequence[str], total: int) -> str:
    """List names, and say how many of the total are left out."""
    more = total - len(names)
    return ", ".join(map(repr, names)) + (f" and {more:,} more" if more > 0 else "")


def with_commas(rows: Iterable[str]) -> Iterator[str]:
    """Yield the items of a JSON list as they come, each but the last with its comma."""
    return (f"{row}," if following else row for row, following in pairwise(chain(rows, [""])))


def log_change(by: str, through: str, action: str, subject: str) -> None:
    """Log who has changed the schedule, as in "maria: remove 'digest:42', through Flower"."""
    line = clean(f"{by or 'Someone who is not signed in'}: {action} {subject!r}, through {through}")
    logger.info("%s", line, extra={"event": "changed", "actor": by, "action": action})
