"""The marks, labels and phrases that the templates give to what `Schedule` answers."""

import json
from collections.abc import Iterator, Sequence

from anchorbeat.console.forms import FIELDS
from anchorbeat.control.formatting import counted
from anchorbeat.control.views import EntryView, OutcomeView, ScheduleStatus, Status
from anchorbeat.declare.keywords import DURATIONS, KEYWORDS
from anchorbeat.model.record import FAILURES

# Seconds of lag from which a schedule is behind, as by default in `Schedule.status`.
_MAX_LAG = 60

# Each state of a run has a shape of its own, so that none is told apart by its colour alone.
MARKS = {
    "succeeded": ("✓", "good"),
    "failed": ("✕", "bad"),
    "interrupted": ("!", "bad"),
    "lost": ("∅", "bad"),
    "queued": ("○", "busy"),
    "running": ("▸", "busy"),
    "retrying": ("↻", "warn"),
    "revoked": ("⊘", "plain"),
    "expired": ("◷", "plain"),
    "skipped": ("\N{EN DASH}", "plain"),
    "untracked": ("?", "plain"),
}
_LABELS = {key: each.label for table in (KEYWORDS, FIELDS) for key, each in table.items()}
SOURCES = {
    "code": "Declared in code, and changed there",
    "stored": "Added at run time",
    "django-celery-beat": "A row of django-celery-beat, and changed there",
}


def mark(state: str) -> tuple[str, str]:
    """Return a symbol and a tone. A step that a worker has only prefetched is still queued."""
    return MARKS.get(state, MARKS["queued"])


def state_of(outcome: OutcomeView) -> str:
    """Return "" for a line of history that is no run, such as an edit."""
    return outcome.state or ("skipped" if outcome.is_skip else "")


def labels(entry: EntryView) -> list[tuple[str, str]]:
    """Return an entry's health, and whatever keeps it from running, each with its tone."""
    found = [
        ("failing", "bad", entry.failure),
        ("overdue", "bad", entry.health == "overdue"),
        ("broken", "bad", entry.state == "broken"),
        ("ok", "good", entry.health == "ok"),
        ("paused", "warn", entry.pause),
        ("held", "warn", entry.hold),
        (entry.state, "plain", entry.state in ("finishing", "finished")),
    ]
    return [(word, tone) for word, tone, applies in found if applies] or [("unknown", "plain")]


def last_success(entry: EntryView) -> OutcomeView | None:
    """Return the recent run that succeeded last. After a rerun, that is not the last planned."""
    ends = {run.finished_at: run for run in entry.recent if run.state == "succeeded"}
    return ends[max(known)] if (known := [end for end in ends if end]) else None


def runs_with_attempts(history: Sequence[OutcomeView]) -> list[list[OutcomeView]]:
    """Group the lines of a history by the run that they are about, each group newest first."""
    runs: dict[object, list[OutcomeView]] = {}
    for number, outcome in enumerate(history):
        is_one_run = outcome.runs == 1 and state_of(outcome)
        runs.setdefault(outcome.last.timestamp() if is_one_run else (number,), []).append(outcome)
    return [sorted(each, key=lambda one: -one.at.timestamp()) for each in runs.values()]


def can_rerun(attempts: Sequence[OutcomeView]) -> bool:
    return attempts[0].state in FAILURES and attempts[0].first == attempts[0].last


def definition(entry: EntryView) -> Iterator[tuple[str, str]]:
    """Yield an entry's arguments, sending options and keywords, under the labels of the form."""
    plain = entry.to_json()  # This masks whatever Celery would.
    arguments = {"args": entry.shown_args, "kwargs": entry.shown_kwargs}
    for key, value in (arguments | plain["options"] | plain["keywords"]).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        label = _LABELS.get(key, key.replace("_", " ").capitalize())
        is_length = key in (*DURATIONS, "expires", "countdown") and isinstance(value, int | float)
        if text and key not in ("description", "argsrepr", "kwargsrepr"):
            yield label, duration(value) if is_length else text


def is_held(name: str, status: Status) -> bool:
    return any(
        name == hold.name if hold.name else name.startswith(hold.prefix) for hold in status.holds
    )


def is_behind(schedule: ScheduleStatus) -> bool:
    return schedule.lag is None or schedule.lag > _MAX_LAG


def scheduler_problems(status: Status) -> list[str]:
    """Return what is wrong besides single entries, which the overview lists by themselves."""
    replicas = [one for each in status.schedules for one in (each.leader, *each.standbys) if one]
    overdue = f"{counted(status.overdue, 'entry is', 'entries are')} overdue"
    return [
        *(problem for problem in status.problems if not problem.startswith(overdue)),
        *(f"{replica.name}: {trouble}" for replica in replicas for trouble in replica.troubles),
        *(f"Worker {name} cannot use the store." for name in status.cut_off_workers),
    ]


def scheduler_headline(status: Status) -> str:
    leaderless = [each.name for each in status.schedules if not each.leader]
    if len(leaderless) == len(status.schedules):
        return "No scheduler is running"
    if leaderless:
        return f"No scheduler is running for {', '.join(leaderless)}"
    if any(map(is_behind, status.schedules)):
        return "The scheduler is behind"
    return "The schedule needs attention"


def verdict(status: Status) -> str:
    """Say in a few words what is wrong with the entries, or return "" if nothing is."""
    numbers = (("failing", status.failing), ("overdue", status.overdue))
    return ", ".join(f"{counted(n, 'entry is', 'entries are')} {word}" for word, n in numbers if n)


def duration(seconds: float) -> str:
    """Say how long something took, in its two largest units, as in "1 min 40 s"."""
    if seconds < 10:
        return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
    whole = round(seconds)
    parts = {"d": whole // 86400, "h": whole // 3600 % 24, "min": whole // 60 % 60, "s": whole % 60}
    return " ".join([f"{number} {unit}" for unit, number in parts.items() if number][:2])
