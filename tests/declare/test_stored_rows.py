"""A stored entry reads back as it was, whichever form its row has."""

import json
from dataclasses import astuple, replace
from datetime import date
from zoneinfo import ZoneInfo

import pytest

from anchorbeat import at, cron, every
from anchorbeat.declare import make_entry, stored
from anchorbeat.errors import CorruptRecord

ZONE = ZoneInfo("Asia/Tokyo")
VALUES = [
    7,
    2**70,
    -(2**64),
    1.5,
    0.1 + 0.2,
    "é",
    "\ud800",
    None,
    [1, {"a": [2]}],
    date(2030, 1, 1),
]
RECURRENCES = [
    cron("0 9 * * *"),
    cron("H H * * *", tz="Europe/Paris"),
    at("2030-01-31 09:00"),
    every("day", start="2030-01-01", exclude=["2030-01-05"]),
    every("hour", overlap="skip", jitter=5, options={"queue": "slow"}),
    *(every("hour", args=[value], kwargs={"k": value}) for value in VALUES),
]
BAD_POLICIES = [
    f'[5,"t",["every","hour"],[],{{}},{{"policy":{{{field}}}}}]'
    for field in ('"jitter":"5"', '"grace":true', '"when":"os.system"', '"unknown":1')
]


def parts(entry):
    plain = replace(entry, trigger=None, kwargs=dict(entry.kwargs), options=dict(entry.options))
    return repr(astuple(plain)), entry.trigger


@pytest.mark.parametrize("recurrence", RECURRENCES)
def test_a_row_gives_the_entry_that_was_stored(recurrence):
    for name in "one", "another":
        entry = replace(make_entry(name, "task", recurrence, ZONE, stored=True), since=5)
        text = stored.stamped(stored.dump_entry(entry, recurrence.rule), 5)
        in_format_1 = json.dumps(stored.read_row(text), cls=stored.JSONEncoder)
        for row in text, in_format_1:
            assert parts(stored.load_entry(name, row, ZONE)) == parts(entry)


@pytest.mark.parametrize(
    "text",
    [
        '[5,"t",7]',
        '[5,"t",[]]',
        '[5,"t",["every","hour"],[],{},{"policy":3}]',
        '[5,"t"',
        *BAD_POLICIES,
    ],
)
def test_a_garbled_row_is_refused(text):
    with pytest.raises(CorruptRecord):
        stored.load_entry("name", text, ZONE)
