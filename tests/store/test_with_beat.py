"""Real beat and worker processes, on stores that change under them."""

import time
from itertools import pairwise

from tests.project import wait_for
from tests.servers import Redis, SentinelSet
from tests.store.places import PASSWORD, django_database, migrate, point_django_at
from tests.worker.rig import runs

TICKING = """
@every("250 milliseconds", name="tick", when=when)
@app.task(ignore_result=True)
def tick():
    note("tick")
"""
ASKING_DJANGO = """
def when(run):
    from django_celery_results.models import TaskResult

    return TaskResult.objects.count() >= 0
"""


def steps_until_now(project):
    """Wait until no run is missing up to the present, and return the steps between them."""
    now = time.time()

    def steps():
        planned = sorted(note["planned"] for note in project.notes("tick"))
        found = {later - earlier for earlier, later in pairwise(planned)}
        return found and planned[-1] > now and max(found) == 0.25 and found

    return wait_for(steps)


def test_no_run_is_lost_in_a_sentinel_failover(project, redis_url):
    with SentinelSet(password=PASSWORD) as servers:
        options = {"result_backend_transport_options": servers.transport_options}
        project.write("when = None" + TICKING, broker=redis_url, backend=servers.url, **options)
        beat, worker = project.beat(), project.worker()
        project.wait_for_notes("tick", 2)
        servers.fail_over()
        failed_over = time.time() * 1e6
        # What the replica had not received may run again, so only a loss is a fault.
        assert steps_until_now(project) <= {0, 0.25}
        wait_for(
            lambda: any(
                run.state == "succeeded" and run.first > failed_over
                for run in runs(project, "tick")
            )
        )
    assert "sentinel://" in beat.log
    assert "hunter2" not in beat.log + worker.log


def test_a_django_project_whose_connections_go_stale(project, postgres_server, postgres_url):
    point_django_at(postgres_url)
    migrate()
    database = django_database(postgres_url) | {"CONN_MAX_AGE": None}
    (project.folder / "site_settings.py").write_text(
        f"INSTALLED_APPS = ['django_celery_results']\nDATABASES = {{'default': {database}}}"
    )
    project.write(ASKING_DJANGO + TICKING, backend="django-db")
    variables = {"DJANGO_SETTINGS_MODULE": "site_settings"}
    beat, _ = project.beat(**variables), project.worker(**variables)
    # This command does not import the tasks, which is when Celery sets Django up.
    history = project.run("schedule", "history", **variables)
    assert history.returncode == 0, history.stderr
    project.wait_for_notes("tick", 2)
    assert postgres_server.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        f"WHERE datname = '{database['NAME']}'"
    )
    assert steps_until_now(project) == {0.25}
    assert f"state -> postgresql://127.0.0.1:{postgres_server.port}" in beat.log


def test_beat_warns_at_start_up_if_redis_may_evict(project):
    with Redis(maxmemory="1gb", maxmemory_policy="allkeys-lru") as server:
        project.write("", backend=server.url).beat().wait_for_log("maxmemory-policy allkeys-lru")
