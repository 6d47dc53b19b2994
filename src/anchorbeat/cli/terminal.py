"""All that the commands print goes through here, so that users' text stays text."""

import json
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice, pairwise
from typing import Any, TextIO

import click

from anchorbeat.control.formatting import clean
from anchorbeat.control.views import View
from anchorbeat.model.batches import batches

_GUTTER = "  "
_NARROWEST = 12
_LINES_AT_ONCE = 200
# A longer table is printed as it comes, in the columns that suit these first rows.
_ROWS_MEASURED = 1000


def say(text: str = "", **style: Any) -> None:
    _echo(clean(text), style)


def warn(text: str) -> None:
    click.echo(clean(text), err=True)


def print_json(answer: View | Iterable[View | dict[str, Any]] | dict[str, Any]) -> None:
    """Print an object indented, and a list with a row to a line, for grep."""
    if isinstance(answer, View | dict):
        write_lines([json.dumps(answer, indent=2, default=View.to_json)])
        return
    encode = json.JSONEncoder(default=View.to_json).encode
    rows = map(encode, answer)
    if (first := next(rows, None)) is None:
        write_lines(["[]"])
        return
    pairs = pairwise(chain([first], rows, [""]))
    write_lines(chain("[", (f"  {row}{',' * bool(following)}" for row, following in pairs), "]"))


def write_lines(lines: Iterable[str], file: TextIO | None = None) -> None:
    """Write many lines at a time. What the stream's encoding lacks is spelled out."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    for some in batches(lines, _LINES_AT_ONCE):
        text = "\n".join(some).encode(encoding, "backslashreplace").decode(encoding)
        try:
            click.echo(text, file, nl=False)
            # An unbuffered stream hides a short write, as to a full disk, but fails the next one.
            click.echo(file=file)
        except BrokenPipeError:
            raise  # Click leaves quietly.
        except OSError as error:
            raise click.ClickException(f"Cannot write the output: {error.strerror}") from None


def print_paragraph(text: str, **style: Any) -> None:
    for line in _wrapped(text, 2):
        _echo(_GUTTER + line, style)


def print_facts(facts: dict[str, str]) -> None:
    """Print labelled values, leaving out the empty ones."""
    indent = max(map(len, facts)) + len(_GUTTER)
    for label, value in facts.items():
        for number, line in enumerate(_wrapped(value, indent + 2) if value else ()):
            _echo(_GUTTER + ("" if number else label).ljust(indent) + line, {})


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], shorten: Collection[str] = ()
) -> None:
    """Print aligned columns. On a terminal, those named in `shorten` are cut to make it fit."""
    # Checking a whole row at once is much quicker than cleaning each cell, which few need.
    rest = (row if clean(line := " ".join(row)) == line else [*map(clean, row)] for row in rows)
    table = [list(header), *islice(rest, _ROWS_MEASURED)]
    is_long = len(table) > _ROWS_MEASURED
    filled = [n for n in range(len(header)) if is_long or any(row[n] for row in table[1:])]
    widths = {n: max(_width(row[n]) for row in table) for n in filled}
    flexible = [n for n in filled if header[n] in shorten]
    if columns := _columns():
        excess = sum(widths.values()) + len(_GUTTER) * (len(filled) - 1) - columns
        for _ in range(excess if flexible else 0):
            widest = max(flexible, key=widths.__getitem__)
            widths[widest] -= widths[widest] > _NARROWEST
    cut = flexible if columns else ()
    lines = (
        _GUTTER.join([_fitted(row[n], widths[n], may_cut=n in cut) for n in filled]).rstrip()
        for row in chain(table, rest)
    )
    _echo(next(lines), {"bold": True})
    write_lines(lines)


def _echo(line: str, style: dict[str, Any]) -> None:
    is_styled = style and not click.get_current_context().obj.no_color
    write_lines([click.style(line, **style) if is_styled else line])


def _columns() -> int | None:
    """A pipe gets whole lines, for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _wrapped(text: str, indent: int) -> list[str]:
    columns = _columns()
    if columns is None:
        return [clean(text)]
    return textwrap.wrap(clean(text), max(columns - indent, _NARROWEST), break_on_hyphens=False)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    visible = (char for char in text if unicodedata.category(char) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _fitted(text: str, width: int, *, may_cut: bool) -> str:
    if text.isascii() and len(text) <= width:
        return text.ljust(width)
    if may_cut and _width(text) > width:
        text = text[:width]
        while _width(text) >= width:
            text = text[:-1]
        text += "…"
    return text + " " * (width - _width(text))
