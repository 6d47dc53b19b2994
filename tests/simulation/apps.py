"""Random entries and versions of an app's code, and how they are declared to anchorbeat."""

from dataclasses import replace
from datetime import timedelta

from anchorbeat import at, every
from anchorbeat.model.record import part_of
from anchorbeat.triggers.instants import to_datetime, to_instant
from tests.simulation.model import SECOND, Spec

ORIGIN = 1_800_000_000 * SECOND
KEYS = "x", "y"
# The shares of entries that have these.
ACKS_LATE, FAN_OUT = 0.3, 0.2
# The share of apps with an entry that cannot be sent.
POISONED = 0.1
OVERLAPS = ["allow"] * 4 + ["skip", "wait", "replace"]
_PERIODS = [20, 30, 40, 60, 60, 120, 300]
_RENAMED = "-renamed"


def original_name(name):
    return name.removesuffix(_RENAMED)


def key_of(shown):
    """A key that no worker has had yet is shown by its digest."""
    return next((key for key in KEYS if shown == f"#{part_of(key)}"), shown)


def random_spec(rng, name, *, in_code):
    spec = Spec(
        name,
        ORIGIN,
        rng.choice(_PERIODS) * SECOND,
        catch_up=rng.choice(["all", "all", "latest", "none"]),
        limit=rng.choice([1, 3, 1000, 1000]),
        grace=rng.choice([3, 15, 60]) * SECOND,
        jitter=rng.choice([0, 0, 0, 5, 40]) * SECOND,
        overlap=rng.choice(OVERLAPS),
        acks_late=rng.random() < ACKS_LATE,
    )
    if not in_code:
        return spec
    keys = KEYS if rng.random() < FAN_OUT else (None,)
    return replace(spec, keys=keys, vetoes=rng.random() < 0.15)


def retimed(rng, spec):
    """Return the entry with a trigger that shares some of its instants, or none."""
    # A start that moves by just a few seconds is taken to be read from the clock, and is not moved.
    first = ORIGIN + rng.choice([0, 0, 0, 60, 7 - 86_400]) * SECOND
    return replace(spec, first=first, period=rng.choice(_PERIODS) * SECOND)


def random_versions(rng, schedules):
    """Return three versions of the code. Entries come, go, change, move and are renamed."""
    specs = [
        replace(random_spec(rng, name, in_code=True), schedule=rng.choice(schedules))
        for name in "abc"[: rng.randint(1, 3)]
    ]
    if rng.random() < POISONED:
        specs.append(Spec("z", ORIGIN, 60 * SECOND, poison=rng.choice(["message", "code"])))
    renames, versions = rng.random() < 0.2, []
    for number in range(3):
        code = [retimed(rng, spec) if rng.random() < 0.2 else spec for spec in specs]
        if renames and number:
            code[0] = replace(code[0], name="a" + _RENAMED, renamed_from="a")
        elif not renames:
            code[0] = replace(code[0], schedule=schedules[number % len(schedules)])
        versions.append({s.name: s for s in code if s is code[0] or rng.random() < 0.85})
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
        "incremental": spec.incremental,
        "schedule": spec.schedule,
    }
    if spec.renamed_from:
        keywords["renamed_from"] = spec.renamed_from
    if spec.vetoes or spec.poison == "code":
        keywords["when"] = when
    if spec.keys != (None,):
        keywords["for_each"] = lambda run: [(key, ()) for key in spec.keys]
    if spec.period is None:
        return at(to_datetime(spec.first), **keywords)
    return every(timedelta(microseconds=spec.period), start=to_datetime(spec.first), **keywords)
