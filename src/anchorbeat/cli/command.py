"""What all subcommands share: the app's `Schedule`, and errors as one line and an exit code."""

import gc
import getpass
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import wraps
from typing import Any, NoReturn

import click
from celery import Celery
from celery.exceptions import ImproperlyConfigured

from anchorbeat.app.apps import lacks_configuration
from anchorbeat.cli.terminal import print_json, say, warn
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import log_change
from anchorbeat.control.views import View
from anchorbeat.errors import AnchorbeatError, BrokerUnavailable, StoreUnavailable
from anchorbeat.model.alerts import logger

# 2 is click's, for a command that is typed wrongly. 69 is what Celery's own commands use.
FAILED = 1
UNAVAILABLE = 69

# Each subcommand, once its module has been imported.
COMMANDS: list[click.Command] = []

everything_option = click.option(
    "--everything", is_flag=True, help="Confirm that every stored entry is meant."
)


def command(
    name: str, json_help: str | None = "Print JSON.", *, is_change: bool = False
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a subcommand of a function that takes the schedule.

    Without `json_help` it has no --json. With `is_change`, each use is logged with the user's name.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def invoke(as_json: bool = False, **options: Any) -> None:
            # `next EXPRESSION` is the one command that reads nothing of an app.
            if not options.get("expression"):
                _require_app()
            # This process runs only the command. With many entries, Python's default would have
            # the cycle collector go over the same cached triggers again and again.
            gc.set_threshold(50_000)
            try:
                with closing(Schedule(current_app())) as schedule:
                    function(schedule, **options)
            except StoreUnavailable as error:
                fail(f"Cannot use the store. {error}", UNAVAILABLE)
            except BrokerUnavailable as error:
                fail(f"Cannot use the broker. {error}", UNAVAILABLE)
            except (AnchorbeatError, ImproperlyConfigured) as error:
                fail(str(error))
            if is_change and not options.get("dry_run"):
                _log_use(name, options)

        made = click.command(name)(invoke)
        if json_help:
            made.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json_help))
        COMMANDS.append(made)
        return made

    return decorate


def system_user() -> str:
    """Return who has typed the command, also under sudo."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (OSError, KeyError):  # A container may run under an id that has no name.
        return f"uid {os.getuid()}"


def _log_use(command_name: str, options: dict[str, Any]) -> None:
    """The line goes wherever the project sends its logs. If it sends them nowhere, to stderr."""
    source = options.get("scheduler") or getattr(options.get("file"), "name", "")
    subject = options.get("name") or options.get("prefix") or source or "all entries"
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logger.level or logging.INFO)
        if not logger.hasHandlers():
            log_to_terminal("INFO", undo)
        log_change(system_user(), "the command line", command_name, subject)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


def log_to_terminal(level: str, undo: ExitStack) -> None:
    handler = _Handler()
    handler.setFormatter(logging.Formatter("[%(asctime)s: %(levelname)s] %(message)s"))
    undo.callback(logger.removeHandler, handler)
    undo.callback(logger.setLevel, logger.level)
    undo.callback(setattr, logger, "propagate", logger.propagate)
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


def wants_json() -> bool:
    return bool(click.get_current_context().params["as_json"])


def answer(text: str, data: View | dict[str, Any]) -> None:
    if wants_json():
        print_json(data)
    else:
        say(text)


@contextmanager
def showing_progress(label: str) -> Iterator[Callable[[int], None]]:
    """Keep a count on one line of a terminal, and wipe it at the end."""
    done, line = 0, ""

    def advance(more: int) -> None:
        nonlocal done, line
        done += more
        if sys.stderr.isatty():
            line = f"{label}: {done:,}"
            click.echo(f"\r{line}", err=True, nl=False)

    try:
        yield advance
    finally:
        if line:
            click.echo(f"\r{' ' * len(line)}\r", err=True, nl=False)


def _require_app() -> None:
    """Given no app and no configuration module, Celery makes up an empty app."""
    is_given = click.get_current_context().find_root().params.get("app", True)
    if not is_given and lacks_configuration(current_app()):
        raise click.UsageError(
            "No app is given. Put -A before `schedule`, as in `celery -A proj schedule "
            f"{click.get_current_context().info_name}`, or set CELERY_APP."
        )


def current_app() -> Celery:
    return click.get_current_context().obj.app


def fail(message: str, code: int = FAILED) -> NoReturn:
    warn(f"Error: {message}")
    raise click.exceptions.Exit(code)
