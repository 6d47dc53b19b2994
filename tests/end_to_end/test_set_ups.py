"""Real processes, started in ways that would run nothing, or the wrong thing."""

import psutil
import pytest

from tests.project import wait_for
from tests.worker.rig import runs

DECORATED = """
@every(0.25, name="tick")
@app.task
def tick():
    note("tick")
"""
PLAIN = "app.conf.beat_schedule = {'plain': {'task': 't', 'schedule': 0.25}}"
WORKER = ["worker", "-B", "-Psolo"]


@pytest.mark.parametrize(
    ("source", "command", "expected"),
    [
        (DECORATED, ["beat"], "'tick'. Set beat_scheduler = \"anchorbeat.Scheduler\""),
        (DECORATED, WORKER, "'tick'. Set beat_scheduler"),
        (PLAIN, [*WORKER, "-S", "anchorbeat.Scheduler"], "write --scheduler anchorbeat.Scheduler"),
    ],
    ids=["beat", "worker", "statedb"],
)
def test_a_forgotten_scheduler_stops_start_up(project, source, command, expected):
    process = project.write(source).start(*command)
    assert process.wait(60) == 1
    assert expected in process.log
    assert "Traceback" not in process.log


def test_another_scheduler_chosen_by_name_runs_with_an_error_in_its_log(project):
    project.write(DECORATED + PLAIN)
    beat = project.start("beat", "-lINFO", "-S", "celery.beat:PersistentScheduler")
    beat.wait_for_log("Sending due task plain")
    [error] = (line for line in beat.log.splitlines() if "ERROR" in line)
    assert "'tick'" in error


def test_stock_beat_is_left_alone_without_entries_of_ours(project):
    beat = project.write(PLAIN).start("beat", "-lINFO").wait_for_log("Sending due task plain")
    assert "anchorbeat" not in beat.log.split("beat: Starting")[1]


def test_an_embedded_beat_ends_with_its_worker(project):
    project.write(DECORATED)
    worker = project.worker("-B", "--scheduler", "anchorbeat", pool="solo").wait_for_log("Leading")
    main = psutil.Process(worker.pid)
    children = main.children()  # Under spawn, billiard has a helper process beside beat.
    main.kill()
    for child in children:
        wait_for(lambda c=child: not c.is_running() or c.status() == psutil.STATUS_ZOMBIE)
    assert "Gave up the lease" in worker.log


def test_an_async_task_that_nothing_awaits_fails(project):
    source = """
    import asyncio, functools
    from celery.signals import task_success

    def awaiting(function):
        return functools.wraps(function)(lambda: asyncio.run(function()))

    @every(0.25, name="bare")
    @app.task(ignore_result=True)
    async def bare():
        return "ran"

    @every(0.25, name="with a result")
    @app.task
    async def with_a_result():
        return "ran"

    @every(0.25, name="awaited")
    @app.task
    @awaiting
    async def awaited():
        return await bare()

    task_success.connect(lambda result, **_: note("success", result=result), weak=False)
    """
    project.write(source).worker(pool="prefork", concurrency=1)
    project.beat().wait_for_log("proj.bare is an async def")
    for name in ("bare", "with a result"):
        run = wait_for(lambda name=name: [r for r in runs(project, name) if r.is_finished])[0]
        assert run.state == "failed" and "async def" in run.error
    project.wait_for_notes("success", entry="awaited", result="ran")
