"""The vocabulary of phrases, and a cursor over a phrase in which each word has one spelling."""

import re
import unicodedata
from difflib import get_close_matches

from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.triggers import describe
from anchorbeat.triggers.intervals import SPELLINGS

# Days count from Monday as 0, as in calendar rules.
DAYS = {
    spelling: number
    for number, name in enumerate(map(str.lower, describe.WEEKDAYS[1:]))
    for spelling in (name, f"{name}s", name[:3])
} | {"tues": 1, "weds": 2, "thur": 3, "thurs": 3}
DAYS |= {"tu": 1, "we": 2, "th": 3, "fr": 4, "sa": 5, "su": 6}
MONTHS = {
    spelling: number
    for number, name in enumerate(map(str.lower, describe.MONTHS[1:]), 1)
    for spelling in (name, name[:3])
} | {"sept": 9}

_CARDINALS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = (
    {word: str(n) for n, word in enumerate(_CARDINALS.split(), 1)}
    | {word: describe.ordinal(n) for n, word in enumerate(_ORDINALS.split(), 1)}
    | {word: str(10 * n) for n, word in enumerate(_TENS.split(), 2)}
    | {"thirtieth": "30th"}
)

DAY_NAME, MONTH_NAME, UNIT = (f"(?:{'|'.join(names)})" for names in (DAYS, MONTHS, SPELLINGS))
ORDINAL = r"\d+(?:st|nd|rd|th)"
AND = "(?:, and|,|and|/)"
TO = "(?:to|-|until)"

_TOKEN = re.compile(rf"\d*(?::\d+)+|{ORDINAL}\b|\d*\.\d+|\d+|[^\W\d]+|\.\.|\S")
# "Twenty second" is left alone, since it could be a length.
_COMPOUND = re.compile(
    rf"\b({_TENS.replace(' ', '|')}) (?:- )?"
    rf"({'|'.join(_CARDINALS.split()[:9] + _ORDINALS.split()[:9])})\b(?<!y second)"
)
# "Second" is a place where it comes before what it counts, and otherwise a unit.
_SECOND_AS_UNIT = re.compile(
    rf"(?<=\d )second\b|\bsecond\b(?! (?:{DAY_NAME}|{UNIT}|(?:week|work)\w*|business|last|of"
    rf"|(?:{AND}|{TO}) (?:the )?(?:last|{_ORDINALS.replace(' ', '|')}))\b)"
)
_OF_MONTHS = rf"of (?:the |every )?(?:month|quarter|year|{MONTH_NAME})\b"
_SYNONYMS = [
    (re.compile(rf"(?<!\S)(?:{spellings})(?!\S)"), word)
    for spellings, word in {
        r"[.()'’]": "",  # noqa: RUF001
        "[&+]": "and",
        ";": ",",
        "@": "at",
        "each|per": "every",
        r"through|thru|till|til|\.\.": "to",
        "excluding|except for|but not|not": "except",
        "([ap]) m": r"\1m",
        r"(\d\d?)(\d\d) ([ap]m)": r"\1:\2 \3",
        "o clock|oclock": "",
        "(?:12 )?(?:noon|midday)": "12:00 pm",
        "(?:12 )?midnight": "12:00 am",
        "m - f": "weekday",
        "mo(?= [-,] (?:tu|we|th|fr|sa|su))": "mon",
        "(?:business|working|work) days?|workdays?|weekdays": "weekday",
        "weekends": "weekend",
        "day - of - week": "",
        "day - of - month": "day",
        "everyday": "day",
        "weeknights?": "weekday night",
        "nightly": "night",
        "half (?:an |- )?hour(?:ly)?": "30 minutes",
        "quarter (?:of an |- )?hour(?:ly)?": "15 minutes",
        "(?:semi|half) (?:- )?(?:annually|yearly|year)|semiannually": "6 months",
        "(?:an?|1) hour and a half": "90 minutes",
        "other|alternate": "2",
        "penultimate|next to last": "2nd last",
        "final": "last",
        "(month|quarter|year) (?:- )?end": r"last day of \1",
        f"end(?= {_OF_MONTHS})": "last day",
        f"(?:start|beginning)(?= {_OF_MONTHS})": "1st day",
        "(?:(?:top|start|beginning) of|on) the hour|(?:top|start|beginning) of every hour": ":00",
        f"between ({DAY_NAME}|{MONTH_NAME}) and": r"\1 to",
    }.items()
]
_SUGGESTED = [word for word in (*DAYS, *MONTHS, *SPELLINGS, "weekday", "weekend") if len(word) > 3]


class NotUnderstood(InvalidSchedule):
    """A text is no phrase at all, as opposed to one that cannot be used."""


class Tokens:
    def __init__(self, text: str) -> None:
        self.text = text
        plain = re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text).lower())
        plain = re.sub("[\u200b\ufeff]", "", plain)  # Pasted along, unseen.
        plain = _COMPOUND.sub(_compound, " ".join(_TOKEN.findall(plain)))
        words = _SECOND_AS_UNIT.sub("seconds", plain).split()
        plain = " ".join(_NUMBERS.get(word, word) for word in words)
        for spellings, word in _SYNONYMS:
            plain = " ".join(spellings.sub(word, plain).split())
        # What is still to be read, with a space after each token. Put it back to go back.
        self.rest = f"{plain} ".lstrip()

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.match(f"(?:{pattern}) ", self.rest)

    def take(self, pattern: str) -> re.Match[str] | None:
        """Move past whole tokens, if they match."""
        if match := self.peek(pattern):
            self.rest = self.rest[match.end() :]
        return match

    def take_list(self, item: str, separator: str) -> list[re.Match[str]]:
        """Move past a list. The separator includes its closing space, and has no groups."""
        found: list[re.Match[str]] = []
        while match := self.take(f"{separator if found else ''}(?:{item})"):
            found.append(match)
        return found

    def not_understood(self) -> NotUnderstood:
        if not self.rest:
            return NotUnderstood("it says no time")
        close = get_close_matches(word := self.rest.split()[0], _SUGGESTED, n=1, cutoff=0.8)
        hint = f" (did you mean {close[0]!r}?)" if close and close != [word] else ""
        return NotUnderstood(f"{shown(self.rest[:40].strip())} is not understood{hint}")


def _compound(match: re.Match[str]) -> str:
    return _NUMBERS[match[1]][0] + _NUMBERS[match[2]]
