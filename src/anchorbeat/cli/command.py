"""What all subcommands share: the app's `Schedule`, and errors as one line and an exit code."""

import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import wraps
from typing import Any, NoReturn

import click
from celery import Celery
from celery.exceptions import ImproperlyConfigured

from anchorbeat.app.apps import lacks_configuration
from anchorbeat.cli.terminal import print_json, say, warn
from anchorbeat.control import Schedule
from anchorbeat.control.bulk import collecting_seldom
from anchorbeat.control.views import View
from anchorbeat.errors import AnchorbeatError, BrokerUnavailable, StoreUnavailable

# 2 is click's, for a command that is typed wrongly. 69 is what Celery's own commands use.
FAILED = 1
UNAVAILABLE = 69

# Each subcommand, once its module has been imported.
COMMANDS: list[click.Command] = []

everything_option = click.option(
    "--everything", is_flag=True, help="Confirm that every stored entry is meant."
)


def command(
    name: str, json_help: str | None = "Print JSON."
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a subcommand of a function that takes the schedule. None leaves --json out."""

    def decorate(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def invoke(as_json: bool = False, **options: Any) -> None:
            # `next EXPRESSION` is the one command that reads nothing of an app.
            if not options.get("expression"):
                _require_app()
            try:
                with collecting_seldom(), closing(Schedule(current_app())) as schedule:
                    function(schedule, **options)
            except StoreUnavailable as error:
                fail(f"Cannot use the store. {error}", UNAVAILABLE)
            except BrokerUnavailable as error:
                fail(f"Cannot use the broker. {error}", UNAVAILABLE)
            except (AnchorbeatError, ImproperlyConfigured) as error:
                fail(str(error))

        made = click.command(name)(invoke)
        if json_help:
            made.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json_help))
        COMMANDS.append(made)
        return made

    return decorate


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
