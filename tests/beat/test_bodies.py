"""The rows that msgspec reads and writes. A fault there may crash the process."""

import subprocess
import sys
from pathlib import Path
from random import Random

import msgspec

from anchorbeat.model.progress import Edit, Progress
from anchorbeat.model.record import Latest, RunKey, RunRecord, Step
from anchorbeat.store.codec import UNREADABLE
from anchorbeat.store.tables import LATEST, PROGRESS, RUNS

KEY = RunKey("job", 1)
ROWS = [
    (RUNS, RunRecord(2**50)),
    (RUNS, RunRecord(5, "s", "manual", 1, 2, "t", "i", {0: Step("running", "w", error="é")}, 3, 4)),
    (LATEST, Latest([1, 2], KEY, KEY, 4)),
    (PROGRESS, Progress(2, 1)),
    (PROGRESS, Progress(2, 1, edit=Edit(1, (2,)))),
]
PIECES = [
    *'{}[],:"\\- \0\ufffd',
    *["", "null", "true", "NaN", "1.5", "1e999", "\\u", "\\ud800", '"sent_at"', '"steps"'],
    *map(str, [2**60 + 1, 2**63, 2**64, -(2**55), -(2**63) - 1]),
    *["9" * 5000, "[" * 100_000, '"a":{' * 100_000],
]


def read_garbled_rows():
    random, bodies = Random(0), [codec.dump(value)[0] for codec, value in ROWS]
    for _ in range(3000):
        body = random.choice(bodies)
        start = random.randrange(len(body) + 1)
        end = start + random.choice([0, 1, 5, len(body)])
        for codec in (RUNS, LATEST, PROGRESS):
            codec.read(KEY, body[:start] + random.choice(PIECES + bodies) + body[end:])


def test_no_garbled_row_raises_or_crashes():
    code = "from tests.beat.test_bodies import read_garbled_rows; read_garbled_rows()"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


def test_the_errors_of_msgspec_count_even_where_they_are_no_value_errors():
    assert msgspec.DecodeError in UNREADABLE  # As in msgspec 0.20.


def test_a_record_takes_a_subclass_of_str_as_its_text():
    text = type("SafeString", (str,), {"__str__": lambda self: self})("a")
    body, _, _ = RUNS.dump(RunRecord(1, schedule=text, item=text))
    assert RUNS.read(KEY, body) == RunRecord(1, schedule="a", item="a")
