"""Canvases on a real beat and worker end, once and at once, in the state that their tasks logged.

A canvas is written here as nested lists, such as ["chain", ["ok", "a"], ["fail", "b"]].
"""

from collections import Counter
from contextlib import suppress
from itertools import count
from random import Random

from tests.project import wait_for
from tests.worker.rig import runs

SOURCE = """
from celery import chain, chord, group
from anchorbeat import signals

@app.task(name="step", bind=True, default_retry_delay=0)
def step(self, kind, label, inner=None):
    note("step", label=label, attempt=self.request.retries)
    time.sleep(hash(label) % 3 / 50)  # So that siblings end in any order.
    if kind.startswith("retry") and not self.request.retries:
        raise self.retry()
    if kind == "replace":
        return self.replace(build(inner))
    if kind == "add":
        self.add_to_chord(build(inner))
    if kind.endswith("fail"):
        raise ValueError(label)

def build(node):
    kind, *parts = node
    if kind == "chord":
        return chord([build(part) for part in parts[:-1]], build(parts[-1]))
    if kind in ("chain", "group"):
        return {"chain": chain, "group": group}[kind]([build(part) for part in parts])
    if kind == "chunks":
        return step.chunks(parts, 1)
    if kind == "unknown":
        return app.signature("unknown " + parts[0], immutable=True)
    return step.si(*node)

@signals.run_finished.connect
def finished(sender, state, **_):
    note("finished", name=sender, state=state)

app.conf.beat_schedule = {
    name: {"task": build(node), "schedule": every("1000 days", immediately=True, overlap="skip")}
    for name, node in CANVASES.items()
}
"""
NESTING = ("chain", "group", "chord", "chunks")
FAILING = ("fail", "retry, then fail", "unknown")


def random_canvas(rng, labels, depth, bad):
    """`bad` is the chance that a task fails."""

    def part():
        if depth and rng.random() < 0.35:
            return random_canvas(rng, labels, depth - 1, bad)
        if rng.random() < bad:
            return [rng.choice(FAILING), next(labels)]
        if rng.random() < 0.15:
            return ["replace", next(labels), part()]
        return [rng.choice(["ok", "ok", "retry"]), next(labels)]

    return [rng.choice(["chain", "group", "chord"]), *(part() for _ in range(rng.randint(2, 3)))]


def tasks_of(node):
    """Yield the kind and the label of every task in a canvas."""
    kind, *parts = node
    if kind not in NESTING:
        yield kind, parts.pop(0)
    for part in parts:
        yield from tasks_of(part)


def problems_of(project, worker, name, canvas):
    kinds = {label: kind for kind, label in tasks_of(canvas)}
    notes = [note for note in project.notes("step") if note["label"] in kinds]
    ran = {note["label"] for note in notes}
    ran |= {label for label in kinds if f"task of type 'unknown {label}'" in worker.log}
    failed = {label for label in ran if kinds[label] in FAILING}
    told = [note["state"] for note in project.notes("finished", name=name)]
    if told != ["failed" if failed else "succeeded"]:
        yield f"{sorted(failed)} failed and {sorted(kinds.keys() - ran)} never ran, but: {told}"
        return
    [run] = runs(project, name)
    if not failed and ran != kinds.keys():
        yield f"it succeeded without {kinds.keys() - ran}"
    if max(Counter((note["label"], note["attempt"]) for note in notes).values(), default=1) > 1:
        yield "a task started twice"
    if any(note["at"] * 1e6 > run.finished_at or note.get("entry") != name for note in notes):
        yield "a task ran outside the run"
    named = [part.error + part.label for part in run.parts if part.state == "failed"]
    if len(named) != min(len(failed), 10) or not all(any(f in n for f in failed) for n in named):
        yield f"{sorted(failed)} failed, but history names {named}"


def check(project, redis_url, canvases):
    project.write(f"CANVASES = {canvases!r}\n{SOURCE}", broker=redis_url, backend=redis_url)
    # Not on threads, where two chords that end together trip over a global flag in Celery.
    worker = project.worker(pool="prefork", concurrency=3).wait_for_log("ready.")
    project.beat()
    with suppress(AssertionError):  # The problems below say which have not.
        wait_for(lambda: {note["name"] for note in project.notes("finished")} >= canvases.keys())
    problems = {
        f"{name}: {canvas}": found
        for name, canvas in canvases.items()
        if (found := list(problems_of(project, worker, name, canvas)))
    }
    assert not problems, "\n".join(f"{key}\n    {found}" for key, found in problems.items())
    # That would be a step which Celery sent after the run had been taken to be over.
    assert "Dropped a copy" not in worker.log


def test_canvases_end_in_the_state_that_their_tasks_logged(project, redis_url):
    labels = (f"<{number}>" for number in count())

    def task(kind, *inner):
        return [kind, next(labels), *inner]

    pair = ["group", task("retry"), task("ok")]
    canvases = {
        "first of a header fails": ["chord", task("fail"), task("retry"), task("ok"), task("ok")],
        "chunks succeed": ["chunks", task("ok"), task("ok")],
        "every chunk fails": ["chunks", task("fail"), task("fail")],
        "chunks in a chain": ["chain", task("ok"), ["chunks", task("ok"), task("fail")]],
        "an added member succeeds": ["chord", task("add", task("retry")), task("ok")],
        "an added member fails": ["chord", task("add", task("fail")), task("ok"), task("ok")],
        "no task inherits the id": ["group", task("replace", ["chord", task("ok"), pair])],
        "one is added late": ["chord", task("fail"), task("add", task("retry")), task("ok")],
    }
    for seed in range(40):
        rng = Random(seed)
        canvases[f"seed {seed}"] = random_canvas(rng, labels, 2, rng.choice([0, 0.1, 0.3]))
    check(project, redis_url, canvases)
