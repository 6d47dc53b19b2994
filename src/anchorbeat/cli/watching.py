"""status and check, whose exit codes are for probes and for CI."""

from collections.abc import Iterator
from datetime import datetime

import click

from anchorbeat.cli.command import FAILED, command, wants_json
from anchorbeat.cli.terminal import print_facts, print_json, print_paragraph, say
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import counted, dated, some_of, span
from anchorbeat.control.read.explaining import hold_in_words, since_and_why
from anchorbeat.control.views import ScheduleStatus, Status
from anchorbeat.triggers import duration
from anchorbeat.triggers.instants import SECOND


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
