"""The commands that only read. The exit codes of status and check are for alerts and for CI."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, get_args

import click

from anchorbeat.cli.command import (
    FAILED,
    command,
    print_facts,
    print_json,
    print_paragraph,
    print_table,
    say,
    wants_json,
    warn,
)
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clock_time, counted, dated, distance, some_of, span
from anchorbeat.control.read.entry_views import EntrySummary
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.views import EntryView, Health, OutcomeView, ScheduleStatus, State, Status
from anchorbeat.declare.recurrence import Recurrence
from anchorbeat.model.masking import with_masked_signatures
from anchorbeat.triggers import duration, rule_from_text
from anchorbeat.triggers.instants import SECOND

_HOW_MANY = click.IntRange(1, 100_000)

_at_option = click.option("--at", metavar="TIME", help="Look ahead from this time, not from now.")
_prefix_option = click.option("--prefix", default="", help="Only names that start with this.")


@command("list")
@_prefix_option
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
def list_(schedule: Schedule, limit: int | None, finished: bool, **chosen: Any) -> None:
    """List the entries, each with its next run."""
    if wants_json():
        return print_json(schedule.scan(limit=limit, finished=finished, **chosen))
    entries = schedule._summaries(limit=limit, finished=finished, **chosen)
    if (first := next(entries, None)) is None:
        hides = not (finished or chosen["health"] or chosen["state"])
        return say("No entries." + " --all includes finished ones." * hides)
    now = schedule.now()

    def rows() -> Iterator[tuple[str, ...]]:
        for number, e in enumerate(chain([first], entries), 1):
            trouble = e.health if e.health in ("failing", "overdue") else ""
            about = e.description.partition("\n")[0].strip()
            yield e.name, e.trigger, *_next_run(e, now), _last_run(e, now), trouble, about
            if number == limit:
                last_of_page.append(e.name)

    last_of_page: list[str] = []
    header = ("NAME", "TRIGGER", "NEXT RUN", "", "LAST RUN", "HEALTH", "DESCRIPTION")
    print_table(header, rows(), shorten={"NAME", "TRIGGER", "DESCRIPTION"})
    if last_of_page:
        warn(f"For the next page, add --after {shlex.quote(last_of_page[0])}")
    return None


@command("show")
@click.argument("name")
def show(schedule: Schedule, name: str) -> None:
    """Explain an entry: when it runs, and why it did not."""
    explanation, now = schedule.explain(name), schedule.now()
    if wants_json():
        return print_json(explanation)
    say(name, bold=True)
    if entry := explanation.entry:
        print_facts(_facts(entry, now))
    _print_findings(explanation.findings)
    if explanation.next_runs:
        say()
        say("Next runs", bold=True)
        for planned in explanation.next_runs:
            print_paragraph(dated(planned, now))
    if explanation.history:
        say()
        _print_outcomes(explanation.history, now, with_names=False)
    return None


@command("next")
@click.argument("expression", required=False)
@click.option("-n", "--limit", type=_HOW_MANY, metavar="N", default=10, help="How many runs.")
@_prefix_option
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
    if expression is None:
        if tz or name:
            raise click.UsageError("--tz and --name are for an expression.")
        runs = schedule.upcoming(limit, prefix=prefix, at=at)
        if wants_json():
            return print_json(runs)
        if not runs:
            return say("No run is coming.")
        times = [run.planned.astimezone(now.tzinfo) for run in runs]
        rows = (
            (clock_time(time), distance(time, now), run.name, run.task)
            for time, run in zip(times, runs, strict=True)
        )
        return print_table(("PLANNED", "", "NAME", "TASK"), rows, shorten={"NAME", "TASK"})
    if prefix:
        raise click.UsageError("--prefix is for entries, not for an expression.")
    trigger = Recurrence(rule_from_text(expression, tz=tz))
    words, times = schedule.preview(trigger, limit, at=at, name=name)
    if wants_json():
        return print_json([{"planned": time.isoformat()} for time in times])
    say(words, bold=True)
    for time in times:
        print_paragraph(dated(time, now))
    return None


@command("history")
@click.argument("name", required=False)
@click.option("-n", "--limit", type=_HOW_MANY, metavar="N", default=30, help="How many lines.")
def history(schedule: Schedule, name: str | None, limit: int) -> None:
    """Show what became of recent runs, of one entry or of all."""
    findings: Sequence[str] = ()
    outcomes: Sequence[OutcomeView]
    if name is None:
        outcomes = schedule.history(limit=limit)
    else:
        explanation = schedule.explain(name, runs=0, outcomes=limit)
        outcomes, findings = explanation.history, explanation.findings
    if wants_json():
        return print_json(outcomes)
    if outcomes:
        _print_outcomes(outcomes, schedule.now(), with_names=name is None)
    else:
        say("No run has been recorded.")
    return _print_findings(findings)


def _next_run(entry: EntrySummary, now: datetime) -> tuple[str, str]:
    if entry.next_run and not entry.hold:
        return clock_time(entry.next_run), "paused" if entry.pause else distance(
            entry.next_run, now
        )
    return "cannot be foretold" if entry.state == "active" else entry.state, ""


def _last_run(entry: EntrySummary, now: datetime) -> str:
    last = entry.last
    if last is None:
        return ""
    what = "skipped" if last.is_skip else last.state or last.kind
    return f"{what} {distance(last.finished_at or last.at, now)}"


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
        say()
    for finding in findings:
        print_paragraph(finding)


def _print_outcomes(outcomes: Sequence[OutcomeView], now: datetime, *, with_names: bool) -> None:
    def row(outcome: OutcomeView) -> tuple[str, ...]:
        what = outcome.summary
        if outcome.runs > 1:
            what = f"{counted(outcome.runs, 'run')} from {outcome.first:%Y-%m-%d %H:%M} {what}"
        if outcome.state:
            what += f": {_ending(outcome)}"
        took = "" if outcome.seconds is None else span(outcome.seconds)
        name, when = outcome.name if with_names else "", distance(outcome.at, now)
        return (
            clock_time(outcome.last),
            name,
            when,
            what,
            took,
            outcome.worker or "",
            outcome.task_id or "",
        )

    header = ("PLANNED", "NAME", "DECIDED", "OUTCOME", "TOOK", "WORKER", "TASK ID")
    print_table(header, map(row, outcomes), shorten={"NAME", "OUTCOME", "WORKER", "TASK ID"})


def _ending(outcome: OutcomeView) -> str:
    counts = ", ".join(f"{number:,} {state}" for state, number in outcome.counts.items())
    backend = outcome.task_state if outcome.state == "untracked" else None
    part = next((part.label for part in outcome.parts if part.error == outcome.error), None)
    error = f"{part}: {outcome.error}" if part and outcome.error else outcome.task_error
    more = "; ".join(filter(None, (counts, backend, error)))
    return f"{outcome.state} ({more})" if more else str(outcome.state)


@command("status")
@click.option(
    "--max-lag", default="60s", show_default=True, metavar="DURATION", help="Fail beyond this lag."
)
@click.option("--lag-only", is_flag=True, help="Expect no leader, as with `schedule tick`.")
def status(schedule: Schedule, max_lag: str, lag_only: bool) -> None:
    """Show leaders, lag and entries in trouble. Fail if unhealthy."""
    seconds = duration(max_lag, "--max-lag") / SECOND
    report = schedule.status(max_lag=seconds, needs_leader=not lag_only)
    if wants_json():
        print_json(report)
    else:
        say(f"Namespace {report.namespace!r} in {report.store}")
        for each in report.schedules:
            _print_schedule(each, schedule.now(), report.problems)
        _print_runs(report)
        say()
        for warning in _warnings(report):
            say(warning, fg="yellow")
        for problem in report.problems:
            say(problem, fg="red")
        if report.healthy:
            say("Healthy.", fg="green")
    if not report.healthy:
        raise click.exceptions.Exit(FAILED)


@command("counts")
def counts(schedule: Schedule) -> None:
    """Count the entries: in code, stored, paused, held, failing and overdue."""
    found = schedule.counts()
    if wants_json():
        print_json(found)
    else:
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
    if wants_json():
        print_json({"ok": not problems, "problems": problems})
    elif problems:
        for problem in problems:
            say(problem)
        say(f"{counted(len(problems), 'problem')}.", fg="red")
    else:
        say("No problems.", fg="green")
    if problems:
        raise click.exceptions.Exit(FAILED)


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
    say()
    say("Unfinished runs", bold=True)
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
    say()
    say(f"Schedule {schedule.name!r}", bold=True)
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
        for trouble in replica.troubles:
            if trouble not in problems:
                print_paragraph(f"{replica.name}: {trouble}", fg="yellow")
