"""`schedule gaps` and `schedule repair`."""

import json

from anchorbeat import every


def test_gaps_are_listed_and_repaired(world, cli):
    world.declare("job", every("1 hour"))
    world.start()
    assert cli("gaps", "job").splitlines() == ["'job' has no gaps.", "No run has ended yet."]
    world.worker.error = lambda message: "ValueError: \x1b[31mno"
    world.until("12:00")
    world.worker.work()
    world.schedule.pause("job", "the audit", by="ann")
    world.until("14:30")

    text = cli("gaps", "job")
    assert "failed" in text and "\x1b[31m" not in text and "by ann: the audit" in text
    assert "4 runs without success. repair would send 2." in text
    answer = json.loads(cli("gaps", "job", "--from", "2026-03-02 12:30", "--json"))
    assert answer["complete_since"] == "2026-03-02T11:00:00+00:00"
    [paused] = answer["stretches"]
    assert (paused["runs"], paused["by"], paused["repairable"]) == (2, "ann", False)

    assert "Would send 2 runs." in cli("repair", "job", "--dry-run")
    assert "Sent 1 run." in cli("repair", "job", "--until", "2026-03-02 11:00")
    assert "Sent 1 run. Left out 1 that are under way" in cli("repair", "job")
    world.worker.error = lambda message: None
    world.worker.work()
    assert "has no gap to repair" in cli("repair", "job")
    assert "Did you mean 'job'" in cli("gaps", "jobs", code=1)


def test_a_dry_run_of_a_backfill_counts_what_would_be_sent(world, cli):
    world.declare("job", every("1 minute"))
    world.start()
    world.until("12:00")
    assert "Would send 3 runs. Left out 120" in cli(
        "backfill", "job", "--from", "2026-03-02 09:58", "--dry-run"
    )
    assert "Sent 3 runs." in cli("backfill", "job", "--from", "2026-03-02 09:58")


def test_show_names_the_gaps_of_an_entry_that_is_ok_again(world, cli):
    world.declare("the job", every("1 hour"))
    world.start()
    for time, error in (("12:00", "ValueError"), ("13:00", None)):
        world.worker.error = lambda message, error=error: error
        world.until(time)
        world.worker.work()
    assert world.schedule.get("the job").health == "ok"
    text = cli("show", "the job")
    assert "2 earlier runs have not succeeded" in text
    assert "celery schedule repair 'the job'" in text

    cli("repair", "the job")
    world.worker.work()
    text = cli("show", "the job")
    assert "gaps" not in text and "sent by a backfill or a repair: succeeded" in text
