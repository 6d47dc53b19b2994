"""A share of the seeded histories, and the broken products that they must expose."""

import subprocess
import sys
from dataclasses import replace

from anchorbeat.beat.dispatcher import Dispatcher
from anchorbeat.control import Schedule
from anchorbeat.model import health
from anchorbeat.model.ledger import Gap, Ledger
from anchorbeat.model.progress import Progress
from anchorbeat.model.record import RunRecord
from anchorbeat.runs import rules
from anchorbeat.runs.gate import Gate
from anchorbeat.store.drivers.memory import MemoryStore
from anchorbeat.store.tables import CHECKPOINTS, HANDOVERS, LEASES
from tests.simulation import apps, by_hand, worker, world
from tests.simulation.beat import Beat
from tests.simulation.history import simulate
from tests.simulation.model import Broken

TROUBLES = {
    *("crash", "stall", "unanswered write", "late write", "rollback"),
    *("unconfirmed message", "refusal", "lost message", "stranded message", "late copy"),
    *("dead worker", "frozen worker", "cut off worker", "unreported execution", "retry"),
    *("stopped worker", "message given back", "restored message"),
    *("deploy", "rename", "edit", "one-off", "removal", "pause", "hold", "cancel", "resend"),
    *("failed run", "interrupted run", "lost run", "revoked run", "untracked run"),
    *("backfill message", "repair message"),
}


def is_caught(problem):
    """Whether the model names the problem in some history. A fault may show in other ways too."""
    for seed in range(500):
        try:
            simulate(seed)
        except Broken as broken:
            if problem in str(broken):
                return True
    return False


def upset_workers_often(monkeypatch, how):
    """A fault that needs a certain mishap then shows within a few histories."""
    monkeypatch.setattr(world, "UPSETS", [how])
    monkeypatch.setattr(world, "FAVOURED", ["upset_worker", "start_worker"])
    monkeypatch.setattr(world, "DANGERS", [0.002])
    monkeypatch.setattr(apps, "OVERLAPS", ["allow"])


def test_the_promises_hold_in_a_few_histories():
    assert sum(simulate(seed)["execution"] for seed in range(8)) > 50


def test_the_promises_hold_in_a_hundred_histories_with_every_kind_of_trouble(pytestconfig):
    command = [sys.executable, "-m", "tests.simulation", "--histories=100", "--jobs=1"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    summary, *counts = done.stdout.splitlines()
    assert summary.startswith("100 of 100 histories")
    assert {line.split(maxsplit=1)[1] for line in counts} >= TROUBLES


def test_a_seed_always_gives_the_same_history():
    assert simulate(7) == simulate(7)


def test_checkpointing_before_publishing_is_caught(monkeypatch):
    publish = Dispatcher._publish

    def checkpoint_first(dispatcher, messages, now):
        dispatcher._save(now)
        return publish(dispatcher, messages, now)

    monkeypatch.setattr(Dispatcher, "_publish", checkpoint_first)
    monkeypatch.setattr(world, "DANGERS", [0.03])
    assert is_caught("vanished")


def test_removing_the_fence_is_caught(monkeypatch):
    commit = MemoryStore._commit

    def unfenced(store, change):
        is_checkpoint = HANDOVERS.table in change.expect
        fence = (LEASES.table, CHECKPOINTS.table) if is_checkpoint else ()
        expect = {table: rows for table, rows in change.expect.items() if table not in fence}
        return commit(store, replace(change, expect=expect))

    monkeypatch.setattr(MemoryStore, "_commit", unfenced)
    assert is_caught("recorded twice")


def test_giving_up_what_a_dead_worker_had_only_prefetched_is_caught(monkeypatch):
    take_back = RunRecord.take_back

    def give_up(record, worker, presence, missing, now):
        tags = take_back(record, worker, presence, missing, now)
        record.give_up("lost", now)
        return tags

    monkeypatch.setattr(RunRecord, "take_back", give_up)
    # Workers that prefetch much and run little show it within a few histories.
    monkeypatch.setattr(worker, "CONCURRENCIES", [1])
    monkeypatch.setattr(worker, "PREFETCHES", [30])
    upset_workers_often(monkeypatch, "dead")
    assert is_caught("left behind")


def test_sending_a_fan_out_that_an_edit_has_dropped_is_caught(monkeypatch):
    follow_edit = Progress.follow_edit

    def keep_one(progress, entry, earlier, *rest):
        old = earlier[0][0]
        owed = old and entry.policy.for_each and old.after(progress.position)
        outcomes = follow_edit(progress, entry, earlier, *rest)
        if owed and progress.position < owed < rest[1]:
            progress.begun = progress.begun or owed
        return outcomes

    monkeypatch.setattr(Progress, "follow_edit", keep_one)
    monkeypatch.setattr(apps, "FAN_OUT", 1)
    monkeypatch.setattr(world, "FAVOURED", ["deploy"])
    assert is_caught("stray run")


def test_a_rival_for_a_worker_that_has_only_lost_the_store_is_caught(monkeypatch):
    survey = Beat.survey

    def deaf(beat, queues):
        """It does not hear the workers that are cut off from the store."""
        cut_off = {w.label for w in beat.world.workers if w.reports and w.tracker.has_failed}
        found = survey(beat, queues)
        return found._replace(answers=[each for each in found.answers if each[0] not in cut_off])

    monkeypatch.setattr(Beat, "survey", deaf)
    monkeypatch.setattr(apps, "ACKS_LATE", 1)
    monkeypatch.setattr(worker, "TASK_SECONDS", [300])
    upset_workers_often(monkeypatch, "cut off")
    assert is_caught("started twice")


def test_leaving_an_acks_late_run_to_the_broker_is_caught(monkeypatch):
    monkeypatch.setattr(RunRecord, "restart", lambda *_: None)
    monkeypatch.setattr(apps, "ACKS_LATE", 1)
    monkeypatch.setattr(worker, "TASK_SECONDS", [300])
    upset_workers_often(monkeypatch, "dead")
    monkeypatch.setattr(world, "FAVOURED", ["start_worker"])
    assert is_caught("wrongly recorded (interrupted)")


def test_forgetting_a_run_after_a_week_is_caught(monkeypatch):
    take, week = rules.take, 7 * 86_400_000_000

    def forgetful(tx, delivery, worker, now, **how):
        is_forgotten = now - delivery.header.sent_at > week
        return "start" if is_forgotten else take(tx, delivery, worker, now, **how)

    monkeypatch.setattr(rules, "take", forgetful)
    assert is_caught("started twice")


def test_taking_the_period_from_the_new_trigger_after_an_edit_is_caught(monkeypatch):
    follow_edit = Progress.follow_edit

    def forgetful(progress, *edit):
        outcomes = follow_edit(progress, *edit)
        progress.last = None
        return outcomes

    monkeypatch.setattr(Progress, "follow_edit", forgetful)
    monkeypatch.setattr(world, "FAVOURED", ["edit", "deploy"])
    assert is_caught("periods do not tile")


def test_an_entry_that_stays_green_when_its_runs_cannot_be_sent_is_caught(monkeypatch):
    monkeypatch.setattr(health, "TROUBLES", health.TROUBLES - {"error", "delayed"})
    monkeypatch.setattr(apps, "POISONED", 1)
    assert is_caught("green although failing")


def test_a_success_that_closes_every_earlier_gap_is_caught(monkeypatch):
    succeed = Ledger.succeed
    monkeypatch.setattr(Ledger, "succeed", lambda ledger, planned, _: succeed(ledger, planned, 0))
    assert is_caught("gaps differ")


def test_a_window_that_starts_at_the_run_before_and_not_the_last_success_is_caught(monkeypatch):
    last_success = Gate.last_success

    def careless(gate, delivery):
        header = delivery.header
        return header.previous if header.incremental else last_success(gate, delivery)

    monkeypatch.setattr(Gate, "last_success", careless)
    assert is_caught("windows do not tile")


def test_a_backfill_that_repeats_what_has_succeeded_is_caught(monkeypatch):
    backfill = Schedule.backfill
    monkeypatch.setattr(Schedule, "backfill", lambda *a, **k: backfill(*a, again=True, **k))
    monkeypatch.setattr(by_hand, "SHARE", 1)
    assert is_caught("doubled a success")


def test_a_repair_that_sends_only_failed_runs_is_caught(monkeypatch):
    monkeypatch.setattr(Gap, "is_repairable", property(lambda gap: gap.reason == "failed"))
    monkeypatch.setattr(by_hand, "SHARE", 1)
    assert is_caught("gap left open")
