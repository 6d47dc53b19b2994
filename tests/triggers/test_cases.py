import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

from anchorbeat import InvalidSchedule, cron, every
from anchorbeat.triggers import rule_from_json

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


def declare(row):
    make, value = (every, row["every"]) if "every" in row else (cron, row["cron"])
    return make(value, **row.get("options", {}))


@pytest.mark.parametrize("row", CASES["runs"], ids=lambda row: row["why"])
def test_runs(row):
    recurrence, moment = declare(row), datetime.fromisoformat(row["after"])
    for expected in row["runs"]:
        zone, moment = moment.tzinfo, recurrence.next_after(moment)
        assert moment.astimezone(UTC) == datetime.fromisoformat(expected)
        assert moment.tzinfo == zone
    assert (recurrence.next_after(moment) is None) == row.get("then_ends", False)


@pytest.mark.parametrize("row", CASES["runs"], ids=lambda row: row["why"])
def test_rules_survive_json(row):
    rule = declare(row).rule
    assert rule_from_json(json.loads(json.dumps(rule.to_json()))) == rule


@pytest.mark.parametrize("row", CASES["refused"], ids=str)
def test_refused_with_the_value(row):
    with pytest.raises(InvalidSchedule) as refusal:
        declare(row)
    values = [*row.get("options", {}).values()] or [row.get("every", row.get("cron"))]
    assert all(str(value) in str(refusal.value) for value in values)
