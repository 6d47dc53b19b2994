"""What all subcommands share: the app's `Schedule`, one-line errors with exit codes, and output.

A command gives its answer twice: as data to `print_json`, and as text to `say` and the other
`print_` functions. Only one of the two is printed, depending on --json. All text goes through here,
so that control characters in a name or a note cannot act on the terminal.
"""

import gc
import getpass
import json
import logging
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from functools import wraps
from io import StringIO
from itertools import chain, count, islice
from typing import Any, NoReturn, TextIO

import click
import wcwidth
from celery import Celery
from celery.exceptions import ImproperlyConfigured

from anchorbeat.app import lacks_configuration
from anchorbeat.control import Schedule
from anchorbeat.control.formatting import clean, log_change, with_commas
from anchorbeat.control.views import View
from anchorbeat.errors import AnchorbeatError, BrokerUnavailable, StoreUnavailable
from anchorbeat.model.alerts import logger
from anchorbeat.model.stdlib import batches

# 2 is click's, for a command that is typed wrongly. 69 is what Celery's own commands use.
FAILED = 1
UNAVAILABLE = 69

# Has each subcommand, once its module has been imported.
GROUP = click.Group()

prefix_option = click.option("--prefix", default="", help="Only entries whose names start so.")
everything_option = click.option(
    "--everything", is_flag=True, help="Confirm that every stored entry is meant."
)


def command(
    name: str,
    json_help: str | None = "Print JSON.",
    *,
    is_change: bool = False,
    shared: Sequence[click.Option] = (),
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a subcommand of a function that takes the schedule.

    Without `json_help` it has no --json. With `is_change`, each use is logged with the user's name.
    `shared` are options that it has in common with another command.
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

        made = GROUP.command(name)(invoke)
        made.params += shared
        if json_help:
            made.params.append(click.Option(["--json", "as_json"], is_flag=True, help=json_help))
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
    if logger.hasHandlers():
        logger.setLevel(logger.level or logging.INFO)
    else:
        log_to_terminal("INFO")
    log_change(system_user(), "the command line", command_name, subject)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(self.format(record))


def log_to_terminal(level: str) -> None:
    handler = _Handler()
    handler.setFormatter(logging.Formatter("[%(asctime)s: %(levelname)s] %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False


def wants_json() -> bool:
    return bool(click.get_current_context().params.get("as_json"))


def answer(text: str, data: View | dict[str, Any]) -> None:
    say(text.rstrip())
    print_json(data)


def progress_bar(label: str, length: int | None = None, *, is_shown: bool = True) -> Any:
    """Return a context manager for click's progress bar. Only a terminal gets to see it."""
    file = sys.stderr if is_shown and sys.stderr.isatty() else StringIO()
    return click.progressbar(count(), length, label, show_pos=True, file=file)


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


_GUTTER = "  "
_NARROWEST = 12
_LINES_AT_ONCE = 200
# A longer table is printed as it comes, in the columns that suit these first rows.
_ROWS_MEASURED = 1000


def say(*lines: str, **style: Any) -> None:
    is_styled = style and not click.get_current_context().obj.no_color
    if not wants_json():
        write_lines(
            click.style(clean(text), **style) if is_styled else clean(text) for text in lines
        )


def warn(text: str) -> None:
    click.echo(clean(text), err=True)


def print_json(data: View | dict[str, Any] | Iterable[View | dict[str, Any]]) -> None:
    """Print an object indented, and a list with a row to a line, for grep."""
    if not wants_json():
        return
    if isinstance(data, View | dict):
        write_lines([json.dumps(data, indent=2, default=View.to_json)])
    else:
        encode = json.JSONEncoder(default=View.to_json).encode
        write_lines(chain("[", with_commas(f"  {encode(row)}" for row in data), "]"))


def write_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Write many lines at a time. What the stream's encoding lacks is spelled out."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    for some in batches(lines, _LINES_AT_ONCE):
        text = "\n".join(some).encode(encoding, "backslashreplace").decode(encoding)
        try:
            click.echo(text, file, nl=False)
            # On a full disk, an unbuffered stream writes a part of the text without an error. It
            # fails only on the next write, so the last line break is written by itself.
            click.echo(file=file)
        except BrokenPipeError:
            raise  # Click leaves quietly.
        except OSError as error:
            raise click.ClickException(f"Cannot write the output: {error.strerror}") from None


def print_paragraphs(*texts: str, label: str = "", **style: Any) -> None:
    """Print indented texts, which on a terminal are wrapped. An empty text prints nothing."""
    first = _GUTTER + label
    wrapper = textwrap.TextWrapper(
        _columns() or sys.maxsize,
        initial_indent=first,
        subsequent_indent=" " * len(first),
        break_on_hyphens=False,
    )
    say(*(line for text in texts for line in wrapper.wrap(clean(text))), **style)


def print_facts(facts: dict[str, str]) -> None:
    """Print labelled values, leaving out the empty ones."""
    width = max(map(len, facts)) + len(_GUTTER)
    for label, value in facts.items():
        print_paragraphs(value, label=label.ljust(width))


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    shorten: Collection[str] = (),
    *,
    if_empty: str,
) -> None:
    """Print aligned columns. On a terminal, those named in `shorten` are cut to make it fit."""
    # Checking a whole row at once is much quicker than cleaning each cell, which few need.
    rest = (row if clean(line := " ".join(row)) == line else [*map(clean, row)] for row in rows)
    table = [list(header), *islice(rest, _ROWS_MEASURED)]
    if len(table) == 1 or wants_json():
        say(if_empty)
        return
    is_long = len(table) > _ROWS_MEASURED
    filled = [n for n in range(len(header)) if is_long or any(row[n] for row in table[1:])]
    widths = {n: max(wcwidth.width(row[n]) for row in table) for n in filled}
    cut = [n for n in filled if header[n] in shorten and _columns()]
    excess = sum(widths.values()) + len(_GUTTER) * (len(filled) - 1) - _columns()
    for _ in range(excess if cut else 0):
        widest = max(cut, key=widths.__getitem__)
        widths[widest] -= widths[widest] > _NARROWEST
    fit = {n: _fitted if n in cut else wcwidth.ljust for n in filled}
    lines = (
        _GUTTER.join([fit[n](row[n], widths[n]) for n in filled]).rstrip()
        for row in chain(table, rest)
    )
    say(next(lines), bold=True)
    write_lines(lines)


def _columns() -> int:
    """Return the terminal's width, or 0 for a pipe, which gets whole lines for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else 0


def _fitted(text: str, width: int) -> str:
    """Cut or pad to a number of the screen's columns. A Chinese character takes two of them."""
    if wcwidth.width(text) > width:
        text = wcwidth.clip(text, 0, width - 1).rstrip() + "…"
    return wcwidth.ljust(text, width)
