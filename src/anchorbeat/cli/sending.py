"""The commands that publish runs or find those to publish, and the one that starts Flower."""

import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module

import click

from anchorbeat.app.schedulers import runs_periodic_tasks
from anchorbeat.cli.command import (
    GROUP,
    answer,
    command,
    current_app,
    fail,
    log_to_terminal,
    print_json,
    print_table,
    progress_bar,
    say,
    wants_json,
    warn,
)
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clock_time, counted
from anchorbeat.control.views import Backfill, OutcomeView
from anchorbeat.model.alerts import logger
from anchorbeat.service.runtime import Runtime

# A backfill of more runs than this has to be confirmed.
_MOST_UNASKED = 100
_LEVELS = click.Choice(["DEBUG", "INFO", "WARNING", "ERROR"], case_sensitive=False)


@command("run", is_change=True)
@click.argument("name")
def run(schedule: Schedule, name: str) -> None:
    """Send an extra run now. The planned runs stay as they are."""
    _report(schedule.run_now(name))


@command("rerun", is_change=True)
@click.argument("name")
@click.argument("scheduled_at")
def rerun(schedule: Schedule, name: str, scheduled_at: str) -> None:
    """Execute a failed, interrupted or lost run again."""
    _report(schedule.rerun(name, scheduled_at))


def _report(outcome: OutcomeView) -> None:
    answer(f"Sent {outcome.name!r}: {outcome.detail or f'task {outcome.task_id}'}", outcome)


@command("backfill", is_change=True)
@click.argument("name")
@click.option("--from", "start", required=True, metavar="TIME", help="The range's start.")
@click.option("--until", metavar="TIME", help="Its end, or last day. The default is now.")
@click.option("--again", is_flag=True, help="Also send the runs that were sent before.")
@click.option("--dry-run", is_flag=True, help="Only count the runs.")
@click.option("-y", "--yes", is_flag=True, help=f"Send over {_MOST_UNASKED} runs without asking.")
def backfill(
    schedule: Schedule,
    name: str,
    start: str,
    until: str | None,
    again: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Send an entry's runs for a past range, oldest first."""
    send = partial(schedule.backfill, name, start, until, again=again)
    left_out = "sent before, which --again would repeat"
    _send_range(send, dry_run, yes, f"{name!r} has no run in that range.", left_out)


@command("repair", is_change=True)
@click.argument("name")
@click.option("--from", "--start", "start", metavar="TIME", help="Leave older gaps alone.")
@click.option("--until", metavar="TIME", help="Leave gaps after this time, or day, alone.")
@click.option("--dry-run", is_flag=True, help="Only count the runs.")
@click.option("-y", "--yes", is_flag=True, help=f"Send over {_MOST_UNASKED} runs without asking.")
def repair(
    schedule: Schedule, name: str, start: str | None, until: str | None, dry_run: bool, yes: bool
) -> None:
    """Send the runs in an entry's gaps, except those skipped on purpose."""
    send = partial(schedule.repair, name, start, until)
    left_out = "that are under way, or whose keys `for_each` no longer yields"
    _send_range(send, dry_run, yes, f"{name!r} has no gap to repair.", left_out)


def _send_range(
    send: Callable[..., Backfill], dry_run: bool, yes: bool, if_none: str, left_out: str
) -> None:
    """Count the runs, ask if they are many, and send them. With --json, the text goes to stderr."""
    result, tell = send(dry_run=True), warn if wants_json() else say
    first, last, runs = result.first, result.last, counted(result.runs, "run")
    if not (first and last):
        answer(if_none, result)
        return
    tell(f"{runs} of {result.name!r}, from {clock_time(first)} to {clock_time(last)}.")
    if result.sent > _MOST_UNASKED and not (yes or dry_run):
        if not sys.stdin.isatty():
            fail(f"Add --yes to send {counted(result.sent, 'run')}.")
        click.confirm(f"Send {result.sent:,} of them?", abort=True, err=True)
    if not dry_run:
        with progress_bar("Runs", result.sent) as bar:
            result = send(progress=bar.update)
    verb = "Would send" if dry_run else "Sent"
    not_sent = (
        (result.vetoed, "Its `when` said no to {:,}."),
        (result.already_sent, f"Left out {{:,}} {left_out}."),
        (result.not_yielded, "Left out {:,} whose keys `for_each` no longer yields."),
    )
    reasons = " ".join(words.format(number) for number, words in not_sent if number)
    answer(f"{verb} {counted(result.sent, 'run')}. {reasons}", result)


@command("gaps")
@click.argument("name")
@click.option("--from", "--start", "start", metavar="TIME", help="The range's start.")
@click.option("--until", metavar="TIME", help="Its end, or last day. The default is now.")
@click.option("--key", help="Only what this fan-out key lacks.")
def gaps(
    schedule: Schedule, name: str, start: str | None, until: str | None, key: str | None
) -> None:
    """List the planned runs of an entry that have not succeeded."""
    found = schedule.gaps(name, start=start, until=until, key=key)
    print_json(found)
    rows = [
        (
            *(clock_time(gap.first), clock_time(gap.last), f"{gap.runs:,}", gap.reason),
            gap.key or "",
            f"by {gap.by}: {gap.note}".removesuffix(": ") if gap.by else gap.note or gap.detail,
        )
        for gap in found
    ]
    none = f"{name!r} has no gaps{' in that range' if start or until else ''}."
    print_table(("FIRST", "LAST", "RUNS", "REASON", "KEY", "DETAIL"), rows, if_empty=none)
    if rows:
        say(
            f"{counted(found.runs, 'run')} without success. repair would send {found.repairable:,}."
        )
    since = found.complete_since
    say(f"This is complete since {clock_time(since)}." if since else "No run has ended yet.")


@command("tick", json_help=None)
@click.option("-l", "--loglevel", type=_LEVELS, default="INFO", help="What to log.")
def tick(_: Schedule, loglevel: str) -> None:
    """Send what is due and exit, for cron or a CronJob."""
    log_to_terminal(loglevel.upper())
    with ExitStack() as undo:
        # SIGTERM must unwind, so that the lease is given back.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        undo.callback(signal.signal, signal.SIGTERM, before)
        own = undo.enter_context(closing(Runtime(current_app())))
        if runs_periodic_tasks(current_app()):
            from anchorbeat.contrib.django.scheduler import RowFollower

            undo.callback(RowFollower(current_app(), own.replica).close)
        if not own.replica.run_once(time.sleep):
            logger.info("Another scheduler leads, so there is nothing to do")
        if any(elector.broker_conflict for elector in own.replica.electors.values()):
            fail("This schedule is shared with an environment that has another broker.")


@GROUP.command("flower", context_settings={"ignore_unknown_options": True})
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def flower(context: click.Context, options: tuple[str, ...]) -> None:
    """Start Flower, with a page for the schedule.

    OPTIONS are Flower's own, such as --port=5555 or --basic-auth=USER:PASSWORD.
    """
    try:
        import_module("anchorbeat.flower")
    except ImportError as error:
        fail(f"{error}. Install anchorbeat with its `flower` extra.")
    original = import_module("flower.command").flower
    with original.make_context("flower", list(options), parent=context.find_root()) as own:
        original.invoke(own)
