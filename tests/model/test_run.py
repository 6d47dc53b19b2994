import json
from datetime import UTC
from uuid import UUID, uuid5

from anchorbeat import cron
from anchorbeat.model import header
from anchorbeat.model.message import describe_error
from anchorbeat.model.run import Run, derived_id, run_id
from tests.beat.rig import instant

ID_SPACE = UUID("6f1d7c0e-3b52-4c8a-9a47-5e2b8d90c1f3")


def test_ids_are_uuid5_and_never_change():
    for text in map(str, range(100)):
        assert derived_id(text) == str(uuid5(ID_SPACE, text))
    assert run_id("shop", "job", 12, "é") == str(uuid5(ID_SPACE, "4:shop3:job12:é"))


def test_the_parts_of_an_id_cannot_run_into_each_other():
    runs = [("a", "b1", 2), ("a", "b", 12), ("ab", "1", 2), ("a", "b", 12, ""), ("a", "b", 1, "2")]
    assert len({run_id(*run) for run in runs}) == len(runs)


def test_a_run_survives_its_header_with_its_zone():
    trigger = cron("0 9 * * *", tz="Europe/Paris").rule.bind("job", UTC)
    run = Run.of("job", trigger, instant("2026-03-29 07:00"), "key")
    again = header.run_of(json.loads(json.dumps(header.for_run(run))))
    assert again == run
    assert again.scheduled_at.tzinfo.key == "Europe/Paris"
    assert again.previous_at.isoformat() == "2026-03-28T09:00:00+01:00"


def test_an_error_is_described_without_passwords_or_escapes():
    error = OSError("redis://me:s3cret@host\n\x1b[31m")
    assert describe_error(error) == "OSError: redis://me:***@host ?[31m"
