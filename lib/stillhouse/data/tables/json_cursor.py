"""A walk through a JSON file of any size, one value at a time."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from stillhouse.data.tables.base import BUFFER_BYTES, refuse_long
from stillhouse.errors import InputError

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(parse_int=len, parse_float=len, strict=False)
"""Only finds where a value ends."""
_LONGEST_TOKEN = len(r"\ud83d\ude00")


class Cursor:
    """Holds its bytes as Latin-1, so that a place in the text is a place in the file."""

    def __init__(self, file: BinaryIO, name: object) -> None:
        self._file, self._name = file, name
        self._text, self._at = "", 0
        self._dropped, self._dropped_lines = file.tell(), 0

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> bytes:
        self.peek()
        while True:
            try:
                stop = _DECODER.raw_decode(self._text, self._at)[1]
                if stop + _LONGEST_TOKEN < len(self._text) or not self._read_more():
                    start, self._at = self._at, stop
                    refuse_long(stop - start, f"{self._name}: a row")
                    return self._text[start:stop].encode("latin-1")
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN >= len(self._text)
                if not is_cut or not self._read_more():
                    self._at = error.pos
                    raise self.error(error.msg.removesuffix(" at")) from None
            except RecursionError:
                raise self.error("It is nested too deeply") from None

    def key(self) -> str:
        text = self.value()
        if text[:1] != b'"' or not self.skip(":"):
            raise self.error("Expecting a name in double quotes and a colon")
        return key_of(text)

    def items(self, closing: str) -> Iterator[None]:
        """Stops before each item of the array or object that has just been opened. The caller reads the item."""
        while not self.skip(closing):
            yield
            if not self.skip(",") and self.peek() != closing:
                raise self.error(f"Expecting ',' or '{closing}'")

    def error(self, problem: str) -> InputError:
        line = self._dropped_lines + self._text.count("\n", 0, self._at) + 1
        return InputError(f"{self._name}, line {line} is not valid JSON: {problem}. Fix it, or copy the file again.")

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        refuse_long(held, f"{self._name}: a row")
        if more := self._file.read(max(BUFFER_BYTES, held)):
            self._dropped, self._dropped_lines = self.offset, self._dropped_lines + self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more.decode("latin-1"), 0
        return bool(more)


def key_of(text: bytes) -> str:
    return json.loads(text.decode(errors="replace"), strict=False)
