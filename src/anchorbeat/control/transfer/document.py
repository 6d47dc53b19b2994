"""Stored entries and pauses as a document: plain rows that people can read and edit."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from itertools import chain, islice
from typing import Any, BinaryIO

from anchorbeat.control.context import PAGE, ControlContext, Damaged
from anchorbeat.control.edit.edits import Progressed
from anchorbeat.control.edit.pausing import ROW_DISABLED
from anchorbeat.control.formatting import with_commas
from anchorbeat.control.read.entry_views import keywords
from anchorbeat.declare import keywords as check
from anchorbeat.declare.stored import JSONEncoder, object_hook, read_row
from anchorbeat.errors import InvalidSchedule, shown
from anchorbeat.model.pause import in_force
from anchorbeat.model.stdlib import batches
from anchorbeat.store.tables import ENTRIES, FORMAT, PAUSES, PROGRESS, check_format
from anchorbeat.triggers.instants import to_datetime

Row = Mapping[str, Any]

PAYLOAD = ("args", "kwargs", "options", "canvas")

_encode = JSONEncoder().encode

_CHUNK = 1 << 16
_LARGEST_VALUE = 1 << 24
_SPACE = re.compile(r"[ \t\r\n]*")


@dataclass(frozen=True)
class Document:
    entries: Sequence[Row] = ()
    pauses: Sequence[Row] = ()
    # The zone of the triggers that name none.
    timezone: str | None = None
    # What could not be carried over, and why.
    left_out: Sequence[str] = ()

    def dumps(self) -> str:
        """Return JSON with one row to a line, for grep and diff."""
        return "\n".join(lines(self.timezone, self.entries, self.pauses)) + "\n"


Source = Document | BinaryIO | bytes | str


def lines(timezone: str | None, entries: Iterable[Row], pauses: Iterable[Row]) -> Iterator[str]:
    return chain(
        ["{", f'  "anchorbeat": {FORMAT},', f'  "timezone": {json.dumps(timezone)},'],
        ['  "entries": ['],
        with_commas(f"    {_encode(row)}" for row in entries),
        ["  ],", '  "pauses": ['],
        with_commas(f"    {_encode(row)}" for row in pauses),
        ["  ]", "}"],
    )


def entry_rows(
    context: ControlContext, warn: Callable[[str], object], progress: Progressed
) -> Iterator[Row]:
    repository, now = context.repository, context.clock.now()
    for page in batches(repository.scan(ENTRIES, page=PAGE), PAGE):
        # A mirrored entry is left out, as its row in django-celery-beat's table is the original.
        found = {context.load(n, text): text for n, text in page if not context.is_mirrored(text)}
        entries = [each for each in found if not isinstance(each, Damaged)]
        one_offs = repository.get_many(PROGRESS, [e.name for e in entries if e.trigger.once])
        earlier = [old for each in entries if (old := each.policy.renamed_from)]
        reused = {*repository.get_many(ENTRIES, earlier), *context.in_code(earlier)}
        for entry, text in found.items():
            if isinstance(entry, Damaged):
                warn(f"Entry {shown(entry.name)} is left out, as {entry.problem}")
            # A one-off that has been sent is left out too, since another store would not know that.
            elif not (entry.name in one_offs and entry.was_sent_as(one_offs[entry.name].call)):
                stored, words = read_row(text), keywords(entry.policy)
                if entry.policy.renamed_from in reused:
                    del words["renamed_from"]
                if entry.trigger.once and entry.trigger.after(now) is None:
                    # An import refuses a one-off that is long past, unless it is known to be owed.
                    words["owed_after"] = to_datetime(now).isoformat()
                parts = {key: stored[key] for key in ("task", "trigger", *PAYLOAD) if key in stored}
                yield {"name": entry.name, **parts, **words}
        progress(len(page))


def pause_rows(context: ControlContext) -> Iterator[Row]:
    now = context.clock.now()
    for name, pauses in context.repository.scan(PAUSES):
        # Under `DatabaseScheduler`, a disabled row's pause goes with the row, as its entry does.
        pauses = tuple(p for p in pauses if p.note != ROW_DISABLED or not context.protects_mirrored)
        if pause := in_force(pauses, now):
            end = {} if pause.until is None else {"until": to_datetime(pause.until).isoformat()}
            end |= {"by": pause.by} if pause.by else {}
            yield {"name": name, "at": to_datetime(pause.at).isoformat(), "note": pause.note, **end}


def read_sections(source: Source) -> Iterable[tuple[str, Any]]:
    """Return a document's keys, each with its value. Those of "entries" and "pauses" yield rows."""
    if isinstance(source, Document):
        return [(key, getattr(source, key)) for key in ("timezone", "entries", "pauses")]
    data = source.encode(errors="surrogatepass") if isinstance(source, str) else source
    return _read_file(BytesIO(data) if isinstance(data, bytes) else data)


def _read_file(file: BinaryIO) -> Iterator[tuple[str, Any]]:
    """Yield a file's sections as they are read. Rows come in the meaning of the present format."""
    sections, early = _JsonStream(file).members(), []
    # The meaning of a row depends on the format, so whatever comes before that has to be kept.
    for key, value in sections:
        early.append((key, list(value) if isinstance(value, Iterator) else value))
        if key == "anchorbeat":
            break
    else:
        raise InvalidSchedule('The file is not an export: it lacks the key "anchorbeat"')
    _, version = early.pop()
    if type(version) is not int:
        raise InvalidSchedule(f'"anchorbeat" is {shown(version)}: write {FORMAT}')
    check_format(version)
    for key, value in chain(early, sections):
        check.refuse_unknown([key], {"anchorbeat", "timezone", "entries", "pauses"})
        if key != "timezone" and not isinstance(value, list | Iterator):
            raise InvalidSchedule(f'"{key}" is {shown(value)}: use a list of rows')
        yield key, map(_from_format_1, value) if key == "entries" and version == 1 else value


def json_object(pairs: list[tuple[str, Any]]) -> Any:
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} is given twice in {shown(mapping)}")
    try:
        return object_hook(mapping) if "__type__" in mapping else mapping
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        return mapping  # It is refused later, when its row is known.


def _from_format_1(row: Any) -> Any:
    """The keyword that format 1 called "deadline" is now `starting_deadline`."""
    if isinstance(row, dict) and "deadline" in row:
        row["starting_deadline"] = row.pop("deadline")
    return row


class _JsonStream:
    """Reads a JSON object whose lists may be too long to hold in memory, a row at a time.

    Each row is parsed by the standard library. ijson would not do: its fast backend turns the
    escape of a lone surrogate, which an entry's arguments may hold, into "?".
    """

    def __init__(self, file: BinaryIO) -> None:
        head = file.read(4)  # These bytes tell UTF-8 from the UTF-16 that PowerShell writes.
        chunks = chain([head], iter(partial(file.read, _CHUNK), b""))
        self._chunks = codecs.iterdecode(chunks, json.detect_encoding(head))
        self._decode = json.JSONDecoder(object_pairs_hook=json_object).raw_decode
        # The text that has been read, the position in it, and how many lines came before it.
        self._text, self._at, self._lines_gone = "", 0, 0

    def members(self) -> Iterator[tuple[str, Any]]:
        """Yield the object's keys with their values. A file that holds no object yields nothing.

        A list of rows comes as an iterator, which the caller must use up before it goes on.
        """
        if self._peek() != "{":
            self._value()
            return
        seen = set()
        for _ in self._elements("{", "}"):
            if self._peek() != '"':
                raise self._invalid("Expecting a name in double quotes", self._at)
            if (key := self._value()) in seen:
                raise self._invalid(f"the key {key!r} is given twice", self._at)
            seen.add(key)
            self._expect(":")
            rows = (self._value() for _ in self._elements("[", "]"))
            yield (
                key,
                rows if key in ("entries", "pauses") and self._peek() == "[" else self._value(),
            )
        if self._peek():
            raise self._invalid("Extra data", self._at)

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                if len(self._text) > _LARGEST_VALUE or not self._read():
                    raise self._invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self._at) from None

    def _peek(self) -> str:
        """Pass over spaces, and return the next character unread. At the end it is empty."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            # A number that is cut off by the end of the text would parse, so read ahead of it.
            if len(self._text) - self._at > 100 or not self._read():
                return self._text[self._at : self._at + 1]

    def _elements(self, opening: str, closing: str) -> Iterator[None]:
        """Read the brackets and commas of an object or a list, and stop before each element."""
        self._expect(opening)
        if self._peek() != closing:
            yield
            while self._peek() == ",":
                self._at += 1
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self._peek() != character:
            comma = "',' or " if character in "]}" else ""
            raise self._invalid(f"Expecting {comma}{character!r}", self._at)
        self._at += 1

    def _read(self) -> bool:
        """Read on, and drop what has been parsed. Return False at the end of the file."""
        # When the text ends in the middle of a JSON value, the parser starts that value again.
        # Reading as much again as is still unparsed keeps those restarts few for a large value.
        wanted = 1 + (len(self._text) - self._at) // _CHUNK
        try:
            more = "".join(islice(self._chunks, wanted))
        except UnicodeError as error:
            raise InvalidSchedule(f"The file is not valid JSON: {error}") from None
        if more:
            self._lines_gone += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, at: int) -> InvalidSchedule:
        line = self._lines_gone + self._text.count("\n", 0, at) + 1
        return InvalidSchedule(f"The file is not valid JSON: {cause}: line {line}")
