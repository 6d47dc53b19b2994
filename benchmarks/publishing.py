"""Bursts of what is not one plain message, and bursts under tracing tools."""

import sys
from functools import partial
from subprocess import check_output

from benchmarks.bursts import NUMBER, PLAIN, burst, with_keywords
from benchmarks.stage import Stage

CANVASES = """
from celery import group
for i in range(N // {messages}):
    app.add_periodic_task(every("1 hour", start=DUE), {canvas}, name=f"entry-{{i}}")
"""
OWN_ETAS = PLAIN + (
    "\nfor i in range(N):"
    "\n    entries[f'entry-{i}']['options'] = {'eta': datetime.fromtimestamp(4e9 + i, UTC)}"
)
# Neither sends anything anywhere.
SENTRY = """
import sentry_sdk
from sentry_sdk.transport import Transport

class Nowhere(Transport):
    def capture_envelope(self, envelope):
        pass

sentry_sdk.init(transport=Nowhere, traces_sample_rate=1.0)
"""
OPEN_TELEMETRY = """
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider

trace.set_tracer_provider(TracerProvider())
CeleryInstrumentor().instrument()
"""
# Prints the CPU seconds for each message that stock beat sends, to a broker in memory.
STOCK_LOOP = """
import time
from celery.beat import ScheduleEntry, Scheduler
from proj import app

app.conf.update(broker_url="memory://", result_backend="disabled")
scheduler = Scheduler(app, lazy=True)
entries = [ScheduleEntry(str(i), "noop", schedule=60, args=[i], app=app) for i in range(3000)]

def seconds(some):
    began = time.process_time()
    for entry in some:
        scheduler.apply_entry(entry, producer=scheduler.producer)
    return (time.process_time() - began) / len(some)

# The fastest part has no warming up or full garbage collection to be put down to the tool.
print(min(seconds(entries[start::10]) for start in range(10)))
"""


def canvases(canvas, messages=1):
    source = CANVASES.format(canvas=canvas, messages=messages)
    return partial(burst, source, number=NUMBER * messages)


def stock_cost(source):
    with Stage() as stage:
        stage.write(source)
        return float(check_output([sys.executable, "-c", STOCK_LOOP], cwd=stage.project.folder))


def traced(tool):
    """A tool's own cost is what it adds to each message of stock beat."""
    own, figures = (stock_cost(tool) - stock_cost("")) * 1e6, burst(tool + PLAIN)
    return {**figures, "the tool's own": own, "beyond it": figures["CPU µs a message"] - own}


MEASURES = {
    "publishing": {
        "plain": burst,
        "countdown": with_keywords("options={'countdown': 60}"),
        "an eta for each entry": partial(burst, OWN_ETAS),
        "overlap": with_keywords("overlap='skip'"),
        "when": with_keywords("when=bool"),
        "chains of two": canvases("noop.s(i) | noop.s()"),
        "chains of three": canvases("noop.s(i) | noop.s() | noop.s()"),
        "groups of two": canvases("group(noop.s(i), noop.s())", 2),
        "groups of three": canvases("group(noop.s(i), noop.s(), noop.s())", 3),
    },
    "tracing": {
        "Sentry": partial(traced, SENTRY),
        "OpenTelemetry": partial(traced, OPEN_TELEMETRY),
    },
}
