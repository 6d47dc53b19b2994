"""The words that the pages give to lengths of time."""

import pytest

from anchorbeat.console.display import duration


@pytest.mark.parametrize(
    ("seconds", "words"),
    [(0.012, "12 ms"), (1.26, "1.3 s"), (59.7, "1 min"), (100, "1 min 40 s"), (3725, "1 h 2 min")],
)
def test_a_duration_has_its_two_largest_units(seconds, words):
    assert duration(seconds) == words
