"""What beat can find out from real brokers and result backends."""

import pytest
from celery import Celery

from anchorbeat.errors import BrokerUnavailable
from anchorbeat.service.inspector import CeleryInspector
from tests.servers import Proxy


@pytest.mark.parametrize("broker", ["redis_url", "rabbitmq_url"])
def test_a_survey_tells_empty_queues_and_consumers(project, request, broker):
    options = {"broker_transport_options": {"global_keyprefix": "shop:"}}
    project.write("", broker=request.getfixturevalue(broker), backend="disabled", **options)
    project.worker("-Qserved", "-none@host").wait_for_log("ready.")
    with project.app() as app:
        app.send_task("work", queue="full", priority=7)
        survey = CeleryInspector(app).survey(["unknown", "full", "served"])
    assert survey == ({"unknown", "served"}, [("one@host", {"served"})], True)


def test_a_survey_of_a_broker_that_is_away_fails(redis_server, redis_url):
    with Proxy(redis_server) as proxy:
        proxy.refuse()
        app = Celery(broker=proxy.through(redis_url), set_as_current=False)
        with pytest.raises(BrokerUnavailable):
            CeleryInspector(app).survey(["celery"])


@pytest.mark.parametrize("backend", ["{redis}", "db+sqlite:///{folder}/db", "file://{folder}"])
def test_results_are_found(redis_url, tmp_path, backend):
    app = Celery(backend=backend.format(redis=redis_url, folder=tmp_path), set_as_current=False)
    app.backend.mark_as_done("done", None)
    app.backend.mark_as_started("started")
    assert CeleryInspector(app).with_results(["new", "done", "started"]) == {"done", "started"}


@pytest.mark.parametrize("backend", ["rpc://", "disabled"])
def test_a_backend_that_cannot_know_is_not_asked(backend, monkeypatch):
    app = Celery(broker="memory://", backend=backend, set_as_current=False)
    monkeypatch.setattr(app.backend, "get_task_meta", pytest.fail)
    assert CeleryInspector(app).with_results(["any"]) == set()
