import json

import pytest
from celery import chain

from anchorbeat import InvalidSchedule, every
from tests.control.world import World, moment

HOURLY = {"name": "a", "task": "shop.report", "trigger": {"cron": "0 * * * *"}}


def document(*rows):
    return json.dumps({"anchorbeat": 1, "entries": rows})


def test_a_mistyped_task_is_reported_with_the_closest_name(world):
    rows = [HOURLY | {"name": name, "task": "shop.reprot"} for name in "ab"]
    [warning] = world.schedule.import_(document(*rows), dry_run=True).warnings
    assert warning == (
        "Entry 'a' and 1 more: no task is named 'shop.reprot'. Did you mean 'shop.report'?"
    )


def test_so_is_one_inside_a_canvas(world):
    world.schedule.add("a", chain(world.report.si(), world.app.signature("shop.pnig")), every(60))
    [warning] = World().schedule.import_(world.schedule.export()).warnings
    assert warning.endswith("'shop.pnig'. Did you mean 'shop.ping'?")


@pytest.mark.parametrize(("key", "text"), [("args", "[42]"), ("kwargs", '{"full": true}')])
def test_arguments_in_a_text_are_refused(world, key, text):
    with pytest.raises(InvalidSchedule, match=f"Row 1 .* {key}=.* is not"):
        world.schedule.import_(document(HOURLY | {key: text}))


@pytest.mark.parametrize("is_running", [False, True])
def test_an_overdue_run_is_sent_once_however_often_it_is_imported(world, is_running):
    if is_running:
        world.start()
    text = document(HOURLY | {"owed_after": moment("09:00").isoformat()})
    world.schedule.import_(text)
    if not is_running:
        world.start()
    world.until("10:05")
    assert world.schedule.import_(text).unchanged == 1
    world.until("11:05")
    assert world.sent("a") == ["10:00", "11:00"]


def test_a_later_import_drops_what_the_old_scheduler_has_sent_meanwhile(world):
    for last_run in ("09:00", "10:00"):
        world.schedule.import_(document(HOURLY | {"owed_after": moment(last_run).isoformat()}))
    world.start()
    world.until("11:05")
    assert world.sent("a") == ["11:00"]


def test_a_second_import_resends_no_one_off_unless_it_has_another_time(world):
    def one_off(time):
        return document(HOURLY | {"trigger": {"at": moment(time).isoformat()}})

    world.start()
    world.schedule.import_(one_off("09:00"), dry_run=True)
    assert world.schedule.import_(one_off("09:00")).added == 1
    assert world.schedule.import_(one_off("09:00")).unchanged == 1
    world.until("10:05")
    world.worker.work()
    world.until("10:10")
    assert world.schedule.import_(one_off("09:00")).unchanged == 1
    world.until("2026-03-11 00:00", step=43200)
    [warning] = world.schedule.import_(one_off("09:00")).warnings
    assert "may have run already" in warning
    world.schedule.import_(one_off("2026-03-10 09:30"))
    world.until("2026-03-11 00:05")
    assert world.sent("a") == ["09:00", "09:30"]
