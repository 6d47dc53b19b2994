"""Reading a JSON object whose lists may be too long to hold."""

import codecs
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from anchorbeat.errors import InvalidSchedule

_CHUNK = 1 << 16
_LARGEST_VALUE = 1 << 24
_SPACE = re.compile(r"[ \t\r\n]*")


class JsonStream:
    def __init__(self, file: BinaryIO, hook: Callable[[list[tuple[str, Any]]], Any]) -> None:
        self._file, self._decode = file, json.JSONDecoder(object_pairs_hook=hook).raw_decode
        self._decoder: codecs.IncrementalDecoder | None = None
        self._text, self._at, self._lines_gone = "", 0, 0

    def keys(self) -> Iterator[str]:
        """Yield an object's keys. The caller reads each one's `value` or `items`."""
        for _ in self._members("{", "}"):
            if self.next_character() != '"':
                raise self._invalid("Expecting a name in double quotes", self._at)
            key = self.value()
            self._expect(":")
            yield key
        if self.next_character():
            raise self._invalid("Extra data", self._at)

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._members("[", "]"))

    def value(self) -> Any:
        self.next_character()
        while True:
            # It may be cut short by the end of what has been read, and as a number look whole.
            if len(self._text) - self._at < 100:
                self._read()
            try:
                value, self._at = self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if len(self._text) > _LARGEST_VALUE or not self._read():
                    raise self._invalid(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error), self._at) from None
            else:
                return value

    def next_character(self) -> str:
        """Return the next one that is not a space, and leave it unread. At the end it is empty."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._at = space.end() if space else self._at
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        self._expect(opening)
        if self.next_character() != closing:
            yield
            while self.next_character() == ",":
                self._at += 1
                yield
        self._expect(closing)

    def _expect(self, character: str) -> None:
        if self.next_character() != character:
            comma = "',' or " if character in "]}" else ""
            raise self._invalid(f"Expecting {comma}{character!r}", self._at)
        self._at += 1

    def _read(self) -> bool:
        data = self._file.read(max(_CHUNK, len(self._text) - self._at))
        self._decoder = self._decoder or codecs.getincrementaldecoder(json.detect_encoding(data))()
        try:
            more = self._decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise InvalidSchedule(f"The file is not valid JSON: {error}") from None
        if data:
            self._lines_gone += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(data)

    def _invalid(self, cause: str, at: int) -> InvalidSchedule:
        line = self._lines_gone + self._text.count("\n", 0, at) + 1
        return InvalidSchedule(f"The file is not valid JSON: {cause}: line {line}")
