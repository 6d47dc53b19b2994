"""The commands that publish runs, and the one that starts Flower."""

import signal
import sys
import time
from contextlib import ExitStack, closing
from importlib import import_module

import click

from anchorbeat.cli.command import answer, command, current_app, fail, log_to_terminal, wants_json
from anchorbeat.cli.terminal import print_json, say, warn
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clock_time, counted
from anchorbeat.control.views import OutcomeView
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
    result = schedule.backfill(name, start, until, dry_run=True)
    first, last, runs = result.first, result.last, counted(result.runs, "run")
    tell = warn if wants_json() else say
    if first and last:
        tell(f"{runs} of {name!r}, from {clock_time(first)} to {clock_time(last)}.")
    else:
        tell(f"{name!r} has no run in that range.")
    if first and last and not dry_run:
        if result.runs > _MOST_UNASKED and not yes:
            if not sys.stdin.isatty():
                fail(f"Add --yes to send {runs}.")
            click.confirm("Send them?", abort=True, err=True)
        with click.progressbar(length=result.runs, show_pos=True, file=sys.stderr) as bar:
            result = schedule.backfill(name, first, last, again=again, progress=bar.update)
        vetoed = f" Its `when` said no to {result.vetoed:,}." if result.vetoed else ""
        copies = f" Left out {result.already_sent:,} sent before, which --again would repeat."
        tell(f"Sent {counted(result.sent, 'run')}.{vetoed}{copies if result.already_sent else ''}")
    if wants_json():
        print_json(result)


@command("tick", json_help=None)
@click.option("-l", "--loglevel", type=_LEVELS, default="INFO", help="What to log.")
def tick(_: Schedule, loglevel: str) -> None:
    """Send what is due and exit, for cron or a CronJob."""
    with ExitStack() as undo:
        log_to_terminal(loglevel.upper(), undo)
        # SIGTERM must unwind, so that the lease is given back.
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        undo.callback(signal.signal, signal.SIGTERM, before)
        own = undo.enter_context(closing(Runtime.load(current_app()).start()))
        if not own.replica.run_once(time.sleep):
            logger.info("Another scheduler leads, so there is nothing to do")
        if any(elector.has_broker_conflict for elector in own.replica.electors.values()):
            fail("This schedule is shared with an environment that has another broker.")


@click.command("flower", context_settings={"ignore_unknown_options": True})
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
