"""The words, marks and colours that the templates give to what `Schedule` answers."""

from collections.abc import Sequence

from anchorbeat.control.formatting import counted, span
from anchorbeat.control.views import EntryView, OutcomeView, ScheduleStatus, Status
from anchorbeat.model.record import FAILURES

# Seconds of lag from which a schedule is behind, as by default in `Schedule.status`.
_MAX_LAG = 60

# Each has a shape of its own, so that none is told apart by its colour alone.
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


def mark(state: str) -> tuple[str, str]:
    """Return a symbol and a tone. A step that a worker has only prefetched is still queued."""
    return MARKS.get(state, MARKS["queued"])


def state_of(outcome: OutcomeView) -> str:
    """Return "" for a line of history that is no run, such as an edit."""
    return outcome.state or ("skipped" if outcome.is_skip else "")


def runs_of(entry: EntryView) -> list[OutcomeView]:
    return [outcome for outcome in reversed(entry.recent) if state_of(outcome)]


def labels(entry: EntryView) -> list[tuple[str, str]]:
    """Return all that is the matter with an entry, each with its tone, or else its state."""
    found = [
        ("failing", "bad", entry.failures),
        ("overdue", "bad", entry.health == "overdue"),
        ("broken", "bad", entry.state == "broken"),
        ("paused", "warn", entry.pause),
        ("held", "warn", entry.hold),
    ]
    return [(word, tone) for word, tone, applies in found if applies] or [(entry.state, "plain")]


def latest_error(entry: EntryView) -> str:
    failed = (each.error or each.state for each in entry.recent if each.state in FAILURES)
    return next(failed, None) or "" if entry.failures else ""


def is_behind(schedule: ScheduleStatus) -> bool:
    return schedule.lag is None or schedule.lag > _MAX_LAG


def scheduler_problems(status: Status) -> list[str]:
    """Return what is wrong besides single entries. The last of `problems` names the overdue."""
    replicas = [one for each in status.schedules for one in (each.leader, *each.standbys) if one]
    return [
        *(status.problems[:-1] if status.overdue else status.problems),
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
    return "The scheduler needs attention"


def verdict(status: Status) -> str:
    """Say in a few words what is wrong with the entries, or return "" if nothing is."""
    numbers = (("failing", status.failing), ("overdue", status.overdue))
    return ", ".join(f"{counted(n, 'entry is', 'entries are')} {word}" for word, n in numbers if n)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 10 else span(seconds)


def can_rerun(outcome: OutcomeView, history: Sequence[OutcomeView]) -> bool:
    """Only the last sending of a single run can be repeated, and only if it failed."""
    if outcome.state not in FAILURES or outcome.first != outcome.last:
        return False
    return not any(o.state and o.last == outcome.last and o.at > outcome.at for o in history)
