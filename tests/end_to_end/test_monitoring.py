"""Prometheus, OpenTelemetry and Sentry, each with its real package."""

import socket
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.project import wait_for
from tests.servers import Proxy

TICKING = """
@every(0.2, name="fast")
@every(0.2, name="vetoed", when=lambda run: False)
@app.task
def work():
    note("ran")
"""


def scrape(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    return {
        (s.name.removeprefix("anchorbeat_"), *sorted(s.labels.values())): s.value for s in samples
    }


def listening(process):
    sockets = psutil.Process(process.pid).net_connections()
    return [tuple(each.laddr) for each in sockets if each.status == "LISTEN"]


@pytest.mark.parametrize("victim", ["store", "broker"])
def test_metrics_are_served_on_loopback_if_a_port_is_set(project, redis_server, redis_url, victim):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with Proxy(redis_server) as proxy:
        urls = {"broker": redis_url, "backend": redis_url}
        urls[victim.replace("store", "backend")] = proxy.through(redis_url)
        project.write(TICKING, **urls, anchorbeat_metrics_port=port)
        leader = project.beat().wait_for_log("Leading")
        wait_for(lambda: scrape(port)["runs_total", "default", "veto"] >= 2)
        wait_for(lambda: ("entries", "default") in scrape(port))  # Absent until first counted.
        figures = scrape(port)
        assert figures["runs_total", "default", "sent"] >= 1
        assert (figures["leader", "default"], figures["entries", "default"]) == (1, 2)
        assert not any("fast" in key for key in figures)
        assert listening(leader) == [("127.0.0.1", port)]

        project.beat().wait_for_log("its own anchorbeat_metrics_port")
        project.write(TICKING, **urls)
        assert listening(project.beat().wait_for_log("Standing by")) == []

        proxy.refuse()
        wait_for(lambda: scrape(port)["lag_seconds", "default"] > 1)
        down = [each for each in ("store", "broker") if not scrape(port)["server_up", each]]
        assert down == [victim]


OPEN_TELEMETRY = """
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

class Exporter(InMemorySpanExporter):
    def export(self, spans):
        for span in spans:
            note(
                span.kind.name,
                span=span.context.span_id,
                parent=span.parent and span.parent.span_id,
                task_id=span.attributes["messaging.message.id"],
            )
        return super().export(spans)

provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(Exporter()))
trace.set_tracer_provider(provider)
CeleryInstrumentor().instrument()
"""


def test_opentelemetry_links_each_execution_to_its_own_publishing(project, redis_url):
    project.write(OPEN_TELEMETRY + TICKING, broker=redis_url, backend=redis_url)
    project.beat(), project.worker()
    executions = project.wait_for_notes("CONSUMER", 4)[:3]
    publishings = {note["task_id"]: note for note in project.notes("PRODUCER")}
    for execution in executions:
        publishing = publishings[execution["task_id"]]
        assert (execution["parent"], publishing["parent"]) == (publishing["span"], None)


SENTRY = """
import sentry_sdk
from celery.schedules import crontab
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport

class InMemory(Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                note("check-in", **item.payload.json)

sentry_sdk.init(
    dsn="http://key@127.0.0.1:9/1",
    transport=InMemory,
    integrations=[CeleryIntegration(monitor_beat_tasks=True)],
)

@app.task(name="work")
def work(fails=False):
    note("ran", trace=sentry_sdk.get_traceparent().split("-")[0])
    assert not fails

app.conf.beat_schedule = {
    "stock": {"task": "work", "schedule": crontab(minute=0, hour="9-17")},
    "jittered": {
        "task": "work",
        "schedule": cron("0 2 * * *", jitter="30 minutes", catch_up="latest"),
    },
    "interval": {"task": "work", "schedule": 3600, "args": [True]},
    "ours": {
        "task": "work",
        "schedule": cron("H(5-5) * * * *", tz="Asia/Tokyo", catch_up="latest"),
    },
    "monitors cannot follow": {"task": "work", "schedule": every("1 month", catch_up="latest")},
}

if shift := os.getenv("SHIFT"):
    from anchorbeat.model.clock import Clock
    from anchorbeat.store import Repository
    Clock.now = Repository.now = lambda self: time.time_ns() // 1000 + int(shift) * 1_000_000
"""


def test_sentry_traces_each_run_and_checks_in_to_its_beat_monitors(project, redis_url):
    project.write(SENTRY, broker=redis_url, backend=redis_url)
    assert project.run("schedule", "tick", SHIFT=str(-32 * 86400)).returncode == 0
    project.beat(), project.worker()
    check_ins = {}
    for note in project.wait_for_notes("check-in", 8):
        check_ins.setdefault(note["monitor_slug"], []).append(note)

    def summary(opened, closed):
        assert opened["status"] == "in_progress"
        assert opened["check_in_id"] == closed["check_in_id"]
        config = opened["monitor_config"]
        return closed["status"], config["schedule"], config["timezone"]

    assert {slug: summary(*notes[:2]) for slug, notes in check_ins.items()} == {
        "stock": ("ok", {"type": "crontab", "value": "0 9-17 * * *"}, "UTC"),
        "jittered": ("ok", {"type": "crontab", "value": "0 2 * * *"}, "UTC"),
        "interval": ("error", {"type": "interval", "value": 1, "unit": "hour"}, "UTC"),
        "ours": ("ok", {"type": "crontab", "value": "5 * * * *"}, "Asia/Tokyo"),
    }
    margins = {
        slug: {note["monitor_config"].get("checkin_margin") for note in notes}
        for slug, notes in check_ins.items()
    }
    assert margins == {"jittered": {31}, "stock": {None}, "interval": {None}, "ours": {None}}
    runs = project.wait_for_notes("ran", 5)
    assert len({note["trace"] for note in runs}) == len(runs)
    assert {note["entry"] for note in runs} == {*check_ins, "monitors cannot follow"}
