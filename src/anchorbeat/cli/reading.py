"""The commands that only read. The exit codes of status and check are for alerts and for CI."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, get_args

import click

from anchorbeat.cli.command import (
    FAILED,
    command,
    prefix_option,
    print_facts,
    print_json,
    print_paragraphs,
    print_table,
    say,
    wants_json,
    warn,
)
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clock_time, counted, dated, distance, some_of, span
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.read.listing import Filter
from anchorbeat.control.read.snapshots import Snapshot
from anchorbeat.control.views import EntryView, Health, OutcomeView, ScheduleStatus, State, Status
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.model.entry import Entry
from anchorbeat.model.masking import with_masked_signatures
from anchorbeat.triggers import duration, rule_from_text
from anchorbeat.triggers.instants import SECOND, to_datetime

_HOW_MANY = click.IntRange(1, 100_000)

_at_option = click.option("--at", metavar="TIME", help="Look ahead from this time, not from now.")


@command("list")
@prefix_option
@click.option("--search", default="", help="Only names, descriptions or tasks that contain this.")
@click.option("--task", default="", help="Only the entries of this task, by its whole name.")
@click.option(
    "--health",
    type=click.Choice(get_args(Health), case_sensitive=False),
    help="Only entries with this health.",
)
@click.option(
    "--state",
    type=click.Choice(get_args(State), case_sensitive=False),
    help="Only entries in this state.",
)
@click.option("--after", metavar="NAME", help="Start after this name, for the next page.")
@click.option("-n", "--limit", type=_HOW_MANY, metavar="N", help="At most this many entries.")
@_at_option
@click.option("--all", "finished", is_flag=True, help="Include entries that have no run left.")
def list_(
    schedule: Schedule, after: str | None, limit: int | None, at: str | None, **filters: Any
) -> None:
    """List the entries, each with its next run."""
    if wants_json():
        print_json(schedule.scan(after=after, limit=limit, at=at, **filters))
        return
    chosen, now = Filter(**filters), schedule.now()
    # Without a limit there may be millions, so they are printed as they are read.
    found = schedule._matching(chosen, after, limit, at)
    page = [*found] if limit else []
    hides_some = not (chosen.finished or chosen.health or chosen.state)
    print_table(
        ("NAME", "TRIGGER", "NEXT RUN", "", "LAST RUN", "HEALTH", "DESCRIPTION"),
        (_list_row(e, now) for e in page or found),
        shorten={"NAME", "TRIGGER", "DESCRIPTION"},
        if_empty="No entries. --all includes finished ones." if hides_some else "No entries.",
    )
    if len(page) == limit:
        warn(f"For the next page, add --after {shlex.quote(page[-1].entry.name)}")


def _list_row(snapshot: Snapshot, now: datetime) -> tuple[str, ...]:
    entry, health = snapshot.entry, snapshot.health()
    return (
        entry.name,
        entry.trigger.describe() if isinstance(entry, Entry) else "",
        *_next_run(snapshot, now),
        _last_run(snapshot, now),
        health if health in ("failing", "overdue") else "",
        entry.policy.description.partition("\n")[0].strip() if isinstance(entry, Entry) else "",
    )


@command("show")
@click.argument("name")
def show(schedule: Schedule, name: str) -> None:
    """Explain an entry: when it runs, and why it did not."""
    explanation, now = schedule.explain(name), schedule.now()
    print_json(explanation)
    say(name, bold=True)
    if entry := explanation.entry:
        print_facts(_facts(entry, now))
    _print_findings(explanation.findings)
    if explanation.next_runs:
        say("")
        _print_times("Next runs", explanation.next_runs, now)
    if explanation.history:
        say("")
        _print_outcomes(explanation.history, now, with_names=False)


@command("next")
@click.argument("expression", required=False)
@click.option("-n", "--limit", type=_HOW_MANY, metavar="N", default=10, help="How many runs.")
@prefix_option
@_at_option
@click.option("--tz", metavar="ZONE", help="The expression's zone, if not the app's.")
@click.option("--name", default="", help="The entry name that hashed cron fields go by.")
def next_(
    schedule: Schedule,
    expression: str | None,
    limit: int,
    prefix: str,
    at: str | None,
    tz: str | None,
    name: str,
) -> None:
    """Show the coming runs of all entries, or of an expression.

    EXPRESSION is cron, words, an interval, an RFC 5545 rule or a date and time, in quotes.
    """
    now = schedule.now()
    if expression is not None:
        if prefix:
            raise click.UsageError("--prefix is for entries, not for an expression.")
        trigger = Recurrence(rule_from_text(expression, tz=tz))
        words, times = schedule.preview(trigger, limit, at=at, name=name)
        print_json({"planned": time.isoformat()} for time in times)
        _print_times(words, times, now)
    elif tz or name:
        raise click.UsageError("--tz and --name are for an expression.")
    else:
        runs = schedule.upcoming(limit, prefix=prefix, at=at)
        print_json(runs)
        rows = (
            (clock_time(r.planned.astimezone(now.tzinfo)), distance(r.planned, now), r.name, r.task)
            for r in runs
        )
        header = "PLANNED", "", "NAME", "TASK"
        print_table(header, rows, shorten={"NAME", "TASK"}, if_empty="No run is coming.")


def _print_times(title: str, times: Iterable[datetime], now: datetime) -> None:
    say(title, bold=True)
    print_paragraphs(*(dated(time, now) for time in times))


@command("history")
@click.argument("name", required=False)
@click.option("-n", "--limit", type=_HOW_MANY, metavar="N", default=30, help="How many lines.")
def history(schedule: Schedule, name: str | None, limit: int) -> None:
    """Show what became of recent runs, of one entry or of all."""
    explanation = None if name is None else schedule.explain(name, runs=0, outcomes=limit)
    outcomes = explanation.history if explanation else schedule.history(limit=limit)
    print_json(outcomes)
    _print_outcomes(outcomes, schedule.now(), with_names=name is None)
    _print_findings(explanation.findings if explanation else ())


def _next_run(snapshot: Snapshot, now: datetime) -> tuple[str, str]:
    if snapshot.next_run is None or snapshot.hold:
        return "cannot be foretold" if snapshot.state == "active" else snapshot.state, ""
    planned = to_datetime(snapshot.next_run, snapshot.zone)
    return clock_time(planned), "paused" if snapshot.pause else distance(planned, now)


def _last_run(snapshot: Snapshot, now: datetime) -> str:
    if (last := next(iter(snapshot.history.outcomes), None)) is None:
        return ""
    what = "skipped" if last.is_skip else last.state or last.kind
    return (
        f"{what} {distance(to_datetime((last.is_finished and last.finished_at) or last.at), now)}"
    )


def _facts(entry: EntryView, now: datetime) -> dict[str, str]:
    args = map(repr, with_masked_signatures(entry.args))
    kwargs = (f"{key}={value!r}" for key, value in with_masked_signatures(entry.kwargs).items())
    arguments = [
        *(args if entry.argsrepr is None else [entry.argsrepr]),
        *(kwargs if entry.kwargsrepr is None else [entry.kwargsrepr]),
    ]
    return {
        "Description": " ".join(entry.description.split()),
        "Task": entry.task and f"{entry.task}({', '.join(arguments)})",
        "Steps": ", ".join(entry.steps),
        "Options": ", ".join(f"{key}={value!r}" for key, value in entry.options.items()),
        "Runs": entry.trigger,
        "Zone": entry.zone,
        "Keywords": ", ".join(f"{key}={value!r}" for key, value in entry.keywords.items()),
        "Source": {
            "code": "declared in code",
            "stored": "added at run time",
            "django-celery-beat": f"django-celery-beat's PeriodicTask {entry.periodic_task_id}",
        }[entry.source],
        "State": entry.state,
        "Health": entry.health,
        "Last success": dated(entry.last_success_at, now) if entry.last_success_at else "",
    }


def _print_findings(findings: Sequence[str]) -> None:
    if findings:
        say("")
        print_paragraphs(*findings)


def _print_outcomes(outcomes: Sequence[OutcomeView], now: datetime, *, with_names: bool) -> None:
    rows = (
        (
            clock_time(outcome.last),
            outcome.name if with_names else "",
            distance(outcome.at, now),
            _outcome_in_words(outcome),
            "" if outcome.seconds is None else span(outcome.seconds),
            outcome.worker or "",
            outcome.task_id or "",
        )
        for outcome in outcomes
    )
    print_table(
        ("PLANNED", "NAME", "DECIDED", "OUTCOME", "TOOK", "WORKER", "TASK ID"),
        rows,
        shorten={"NAME", "OUTCOME", "WORKER", "TASK ID"},
        if_empty="No run has been recorded.",
    )


def _outcome_in_words(outcome: OutcomeView) -> str:
    what = outcome.summary
    if outcome.runs > 1:
        what = f"{counted(outcome.runs, 'run')} from {outcome.first:%Y-%m-%d %H:%M} {what}"
    if not outcome.state:
        return what
    counts = ", ".join(f"{number:,} {state}" for state, number in outcome.counts.items())
    part = next((part.label for part in outcome.parts if part.error == outcome.error), None)
    error = f"{part}: {outcome.error}" if part and outcome.error else outcome.error
    more = "; ".join(filter(None, (counts, error)))
    return f"{what}: {outcome.state} ({more})" if more else f"{what}: {outcome.state}"


@command("status")
@click.option(
    "--max-lag", default="60s", show_default=True, metavar="DURATION", help="Fail beyond this lag."
)
@click.option("--lag-only", is_flag=True, help="Expect no leader, as with `schedule tick`.")
def status(schedule: Schedule, max_lag: str, lag_only: bool) -> None:
    """Show leaders, lag and entries in trouble. Fail if unhealthy."""
    seconds = duration(max_lag, "--max-lag") / SECOND
    report = schedule.status(max_lag=seconds, needs_leader=not lag_only)
    print_json(report)
    say(f"Namespace {report.namespace!r} in {report.store}")
    for each in report.schedules:
        _print_schedule(each, schedule.now(), report.problems)
    _print_runs(report)
    warnings = [*_warnings(report)]
    say("", *warnings, fg="yellow")
    say(*report.problems, fg="red")
    if not report.healthy:
        raise click.exceptions.Exit(FAILED)
    replicas = (one for each in report.schedules for one in (each.leader, *each.standbys) if one)
    if warnings or any(replica.troubles for replica in replicas):
        say("The scheduler is keeping up, but the above needs attention.", fg="yellow")
    else:
        say("Healthy.", fg="green")


@command("counts")
def counts(schedule: Schedule) -> None:
    """Count the entries: in code, stored, paused, held, failing and overdue."""
    found = schedule.counts()
    print_json(found)
    print_facts({name.capitalize(): f"{n:,}" for name, n in found.to_json().items()})


@command("check")
@click.option(
    "--remote",
    multiple=True,
    metavar="PATTERN",
    help="Tasks that only other apps have, such as 'billing.*'. Can be repeated.",
)
@click.option("--stored", is_flag=True, help="Also check stored entries. This needs the store.")
def check(schedule: Schedule, remote: tuple[str, ...], stored: bool) -> None:
    """Find mistakes in the entries and settings, with no server."""
    problems = schedule.check(remote=remote, stored=stored)
    print_json({"ok": not problems, "problems": problems})
    say(*problems)
    if problems:
        say(f"{counted(len(problems), 'problem')}.", fg="red")
        raise click.exceptions.Exit(FAILED)
    say("No problems.", fg="green")


def _warnings(report: Status) -> Iterator[str]:
    """Yield what is worth knowing, and no reason to fail a probe."""
    if report.failing:
        names = some_of(report.failing_names, report.failing)
        yield f"{counted(report.failing, 'entry is', 'entries are')} failing: {names}."
    for worker in report.cut_off_workers:
        yield f"Worker {worker!r} cannot reach the store, and gives scheduled runs back."
    yield from map(hold_in_words, report.holds)
    for name, pause in report.pauses_without_entry.items():
        yield f"No entry is named {name!r}, but that name has been paused {since_and_why(pause)}"


def _print_runs(report: Status) -> None:
    age = f", the oldest for {span(report.oldest_queued_seconds)}" if report.queued else ""
    unserved = (f"{q.name or 'unknown'} ({counted(q.runs, 'run')})" for q in report.unserved_queues)
    say("", "Unfinished runs", bold=True)
    print_facts(
        {
            "Queued": f"{report.queued:,}{age}",
            "Running": f"{report.running:,}",
            "Retrying": f"{report.retrying:,}",
            "Queues without a worker": ", ".join(unserved),
        }
    )


def _print_schedule(schedule: ScheduleStatus, now: datetime, problems: tuple[str, ...]) -> None:
    leader, behind = schedule.leader, schedule.entries_behind
    runs = counted(schedule.runs_owed, "run")
    owed = f"{runs} owed by {counted(behind, 'entry', 'entries')}"
    say("", f"Schedule {schedule.name!r}", bold=True)
    print_facts(
        {
            "Leader": leader.name if leader else "none",
            "Standbys": ", ".join(standby.name for standby in schedule.standbys) or "none",
            "Reached": dated(schedule.reached, now) if schedule.reached else "",
            "Lag": "" if schedule.lag is None else span(schedule.lag),
            "Backlog": owed if behind else "none",
        }
    )
    for replica in filter(None, (leader, *schedule.standbys)):
        troubles = (f"{replica.name}: {each}" for each in replica.troubles if each not in problems)
        print_paragraphs(*troubles, fg="yellow")
