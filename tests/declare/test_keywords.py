"""The table of keywords, and `description`, which has no effect but to be kept and shown."""

from dataclasses import fields, replace

import pytest

from anchorbeat import InvalidSchedule, every
from anchorbeat.declare.keywords import KEYWORDS, Keywords
from anchorbeat.model.entry import Policy

TEXTS = {"count": "3", "duration": "90", "flag": "yes", "text": "42"}


def test_the_table_the_policy_and_the_types_agree():
    internal = {"starting_deadline", "periodic_task_id", "problem"}
    assert {field.name for field in fields(Policy)} - internal == KEYWORDS.keys()
    assert Keywords.__annotations__.keys() - {"name", "args", "kwargs", "options"} == set(KEYWORDS)


@pytest.mark.parametrize("name", [name for name, row in KEYWORDS.items() if row.kind != "function"])
def test_a_field_reads_back_what_it_shows(name):
    row = KEYWORDS[name]
    value = row.from_text(row.choices[-1] if row.choices else TEXTS[row.kind])
    assert value != row.default == row.from_text(" ")
    assert row.from_text(row.to_text(replace(Policy(), **{name: value}))) == value


@pytest.mark.parametrize("value", [7, " ", "caf\udce9"])
def test_a_bad_earlier_name_is_refused_with_its_keyword(value):
    with pytest.raises(InvalidSchedule, match=r"^renamed_from=.* cannot be a name"):
        every(60, renamed_from=value)


def test_a_list_in_a_text_is_told_to_lose_its_quotes():
    with pytest.raises(InvalidSchedule, match=r"args='\[42\]' .* no quotes around a list"):
        every(60, args="[42]")


def test_a_description_is_plain_text():
    class Safe(str):
        pass

    assert type(every(60, description=Safe("<b>")).policy.description) is str
    with pytest.raises(InvalidSchedule, match="description=42 is not valid: use a text"):
        every(60, description=42)
