"""Random entries and versions of an app's code, and how they are declared to anchorbeat."""

from dataclasses import replace
from datetime import timedelta

from anchorbeat import at, every
from anchorbeat.triggers.instants import to_datetime, to_instant
from tests.simulation.model import SECOND, Spec

ORIGIN = 1_800_000_000 * SECOND
MOVER = "mover"


def random_spec(rng, name, *, in_code):
    spec = Spec(
        name,
        ORIGIN,
        rng.choice([10, 20, 20, 30, 60]) * SECOND,
        catch_up=rng.choice(["all", "all", "latest", "none"]),
        limit=rng.choice([1, 4, 1000, 1000]),
        grace=rng.choice([3, 15, 60]) * SECOND,
        jitter=rng.choice([0, 0, 0, 5, 40]) * SECOND,
        overlap=rng.choice(["allow"] * 4 + ["skip", "wait"]),
    )
    if not in_code:
        return spec
    keys = ("x", "y", "z") if rng.random() < 0.2 else (None,)
    return replace(spec, keys=keys, vetoes=rng.random() < 0.15)


def retimed(spec, edition):
    """Return the entry with a trigger that shares no instant with its other editions."""
    return replace(spec, first=ORIGIN + edition * 1000)


def random_versions(rng, *, with_mover):
    """Return three versions of the code. Between them entries come, go, change and move."""
    schedules = ["default", "reports"] if with_mover else ["default"]
    specs = [
        replace(random_spec(rng, name, in_code=True), schedule=rng.choice(schedules))
        for name in "abcd"
    ]
    if rng.random() < 0.3:
        specs.append(Spec("bad", ORIGIN, 30 * SECOND, poison=rng.choice(["message", "code"])))
    mover = random_spec(rng, MOVER, in_code=True)
    versions = []
    for edition in range(3):
        code = {
            spec.name: retimed(spec, edition if rng.random() < 0.15 else 0)
            for spec in specs
            if rng.random() < 0.85
        }
        if with_mover:
            code[MOVER] = replace(mover, schedule=schedules[edition % 2])
        versions.append(code)
    return versions


def recurrence(spec):
    def when(run):
        if spec.poison:
            raise RuntimeError("poisoned")
        return not spec.is_vetoed(to_instant(run.scheduled_at))

    keywords = {
        "catch_up": spec.catch_up,
        "catch_up_limit": spec.limit,
        "grace": spec.grace / SECOND,
        "jitter": spec.jitter / SECOND,
        "overlap": spec.overlap,
        "schedule": spec.schedule,
    }
    if spec.vetoes or spec.poison == "code":
        keywords["when"] = when
    if spec.keys != (None,):
        keywords["for_each"] = lambda run: [(key, ()) for key in spec.keys]
    if spec.period is None:
        return at(to_datetime(spec.first), **keywords)
    return every(timedelta(microseconds=spec.period), start=to_datetime(spec.first), **keywords)
