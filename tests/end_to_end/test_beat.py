"""Real beat processes: starting, stopping, failing over, and outliving outages."""

import signal
import time
from itertools import pairwise

import pytest

from tests.project import wait_for
from tests.servers import Proxy, Redis

TICKING = """
@every("250 milliseconds", name="tick")
@app.task
def tick():
    note("tick")
"""


def wait_for_ticks_after_now(project):
    now = time.time()
    wait_for(lambda: any(note["planned"] > now + 0.5 for note in project.notes("tick")))


def assert_each_run_executed_once(project):
    def steps():
        planned = sorted(note["planned"] for note in project.notes("tick"))
        return {later - earlier for earlier, later in pairwise(planned)}

    wait_for(lambda: max(steps()) == 0.25)  # Workers may finish neighbouring runs out of order.
    assert 0 not in steps()


def test_the_banner_says_where_the_state_is_without_its_password(project):
    with Redis(password="s3cret") as server:
        project.write(TICKING, broker=server.url, backend=server.url)
        beat = project.start("beat", "-S", "anchorbeat", "-lDEBUG").wait_for_log("Sent due task")
        assert f"{server.port}/0" in beat.log.split("state ->")[1].splitlines()[0]
        assert "s3cret" not in beat.log


SIGTERM_IN_A_FINALIZER = """
import signal
from anchorbeat.signals import leadership_gained

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

@leadership_gained.connect
def collect(**_):
    Garbage()
"""


def test_sigterm_stops_beat_also_if_it_arrives_in_a_finalizer(project, redis_url):
    project.write(SIGTERM_IN_A_FINALIZER, broker=redis_url, backend=redis_url)
    beat = project.beat().wait_for_log("Gave up the lease")
    assert beat.wait() == 0
    assert "Exception ignored" in beat.log


def test_beat_runs_inside_a_worker(project):
    project.write(TICKING)
    project.worker("-B", "--scheduler", "anchorbeat.Scheduler", pool="prefork", concurrency=1)
    project.wait_for_notes("tick", 4)
    assert_each_run_executed_once(project)


@pytest.mark.parametrize(
    ("source", "settings", "expected"),
    [
        (TICKING, {"backend": "rpc://"}, ["anchorbeat_store_url = "]),
        (TICKING, {"anchorbeat_namespce": "shop"}, ["anchorbeat_namespce", "anchorbeat_namespace"]),
        ("app.conf.beat_schedule = {'sync': {'task': 't', 'schedule': -5}}", {}, ["'sync'", "-5"]),
    ],
)
def test_a_mistake_stops_start_up_with_its_remedy(project, source, settings, expected):
    result = project.write(source, **settings).run("beat", "-S", "anchorbeat.Scheduler")
    assert result.returncode == 1
    assert all(text in result.stdout + result.stderr for text in expected)
    assert "Traceback" not in result.stdout + result.stderr


def test_standbys_take_over_from_a_leader_that_stops_dies_or_freezes(project, redis_url):
    project.write(TICKING, broker=redis_url, backend=redis_url)
    project.worker()
    leader = project.beat().wait_for_log("Leading")
    for how in (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP):
        standby = project.beat().wait_for_log("Standing by")
        leader.send_signal(how)
        standby.wait_for_log("Leading")
        wait_for_ticks_after_now(project)
        if how == signal.SIGTERM:
            assert leader.wait(30) == 0
            assert "Gave up the lease" in leader.log
        previous, leader = leader, standby

    previous.send_signal(signal.SIGCONT)
    previous.wait_for_log("Lost the lease")
    wait_for_ticks_after_now(project)
    assert previous.poll() is None
    assert_each_run_executed_once(project)


@pytest.mark.parametrize("fault", ["refuse", "black_hole"])
@pytest.mark.parametrize("victim", ["broker", "store"])
def test_beat_outlives_an_outage_at_start_up_and_later(
    project, redis_server, redis_url, victim, fault
):
    with Proxy(redis_server) as proxy:
        project.write(TICKING, broker=redis_url, backend=redis_url)
        project.worker()
        variable = "CELERY_BROKER_URL" if victim == "broker" else "CELERY_RESULT_BACKEND"
        getattr(proxy, fault)()
        beat = project.beat(**{variable: proxy.through(redis_url)})
        for outage in (1, 2):
            getattr(proxy, fault)()
            wait_for(lambda n=outage: beat.log.count(f"Cannot use the {victim}") == n)
            time.sleep(1)
            proxy.restore()
            wait_for_ticks_after_now(project)
            wait_for(lambda n=outage: beat.log.count("Back to normal") == n)
        assert beat.log.count("Cannot use") == 2
        assert "Traceback" not in beat.log
    assert_each_run_executed_once(project)


def test_named_schedules_are_led_by_different_beats(project, redis_url):
    source = """
    app.conf.anchorbeat_schedules = os.getenv("SERVES")

    @every(0.25, name="east", schedule="east")
    @every(0.25, name="west", schedule="west")
    @app.task
    def work():
        note("work")
    """
    project.write(source, broker=redis_url, backend=redis_url)
    project.worker()
    beats = {name: project.beat(SERVES=name) for name in ("east", "west")}
    for name, other in [("east", "west"), ("west", "east")]:
        project.wait_for_notes("work", 2, entry=name)
        assert f"Sent due task '{name}'" in beats[name].log
        assert f"'{other}'" not in beats[name].log


def test_a_send_that_takes_longer_than_the_lease_does_not_cost_it(project, redis_url):
    source = """
    from celery.signals import before_task_publish

    before_task_publish.connect(lambda **_: time.sleep(6), weak=False)

    @every(1, catch_up="latest", grace=0.5)
    @app.task
    def slow():
        pass
    """
    project.write(source, broker=redis_url, backend=redis_url)
    leader = project.beat().wait_for_log("Leading")
    standby = project.beat().wait_for_log("Standing by")
    leader.wait_for_log("Sent due task")
    assert "Leading" not in standby.log


def test_signals_tell_of_leadership_and_of_each_run(project):
    source = """
    from anchorbeat import signals
    from celery.signals import task_success

    @every(0.25, name="odd", when=lambda run: run.scheduled_at.microsecond)
    @every(0.25, name="poison", args=[object()])
    @app.task
    def work(*args):
        pass

    def listen(signal):
        def receiver(sender, reason=None, **_):
            note(signal.name, sender=str(sender), reason=reason)
        signal.connect(receiver, weak=False)

    ours = [each for each in vars(signals).values() if isinstance(each, signals.Signal)]
    for signal in [task_success, *ours]:
        listen(signal)
    """
    project.write(source).worker()
    beat = project.beat()
    project.wait_for_notes("run_sent", sender="odd")
    project.wait_for_notes("run_skipped", sender="odd", reason="veto")
    project.wait_for_notes("send_failed", 2, sender="poison")
    project.wait_for_notes("task_success", entry="odd")
    beat.terminate()
    project.wait_for_notes("leadership_lost", sender="default")
    assert len(project.notes("leadership_gained")) == 1
    assert beat.log.count("Skipped (error)") == 1
