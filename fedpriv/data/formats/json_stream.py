"""Walking a JSON text of any size, decoding one record at a time with the standard library."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fedpriv.data.origin import DEEPEST_NESTING, LONGEST_RECORD, Origin
from fedpriv.errors import InputError

_CHUNK = 1 << 20
_CONTENT = re.compile(r"[^\s\x00\x1a\ufeff]")  # some dumps have NULs or marks between records
_DECODER = json.JSONDecoder(strict=False)


class JsonStream:
    """A position in a JSON text."""

    def __init__(self, text: TextIO, origin: Origin) -> None:
        self._text, self._origin = text, origin
        self._buffer, self._at, self._lines_dropped = "", 0, 0

    @property
    def line(self) -> int:
        """The number of the current line."""
        return self._lines_dropped + self._buffer.count("\n", 0, self._at) + 1

    def peek(self, characters: int = 1) -> str:
        """Move past white space, and return what comes next; "" at the end."""
        while not (found := _CONTENT.search(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = found.start()
        return self._buffer[self._at : self._at + characters]

    def value(self) -> Any:
        """Decode the next value whole."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise self._origin.too_deep(self.line) from None
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterm") or error.pos > len(self._buffer) - 16
                if unfinished and self._read_more():
                    continue
                raise self.invalid(error.msg.removesuffix(" starting at")) from None
            except ValueError:
                raise self.invalid("a number is too long") from None
            if end < len(self._buffer) or not self._read_more():  # a number might go on
                break
        brackets = self._buffer.count("[", self._at, end) + self._buffer.count("{", self._at, end)
        if brackets > DEEPEST_NESTING and _is_too_deep(value):
            raise self._origin.too_deep(self.line)
        self._at = end
        return value

    def elements(self, brackets: str = "[]") -> Iterator[None]:
        """Enter an array, and stop before each element, which the caller must then read."""
        self._expect(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self._expect(",")
        self._at += 1

    def members(self) -> Iterator[str]:
        """Enter an object, and yield each key; the caller must then read its value."""
        for _ in self.elements("{}"):
            key = self.value()
            self._expect(":")
            yield str(key)

    def invalid(self, cause: str) -> InputError:
        """Return the error for a fault in the record that starts here."""
        return InputError(
            f"{self._origin.name}, line {self.line}, is not a valid JSON record: {cause}. "
            "Mend or remove it."
        )

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self.invalid(f"{character!r} is missing")
        self._at += 1

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > LONGEST_RECORD:
            raise self._origin.too_large(self.line)
        more = self._text.read(min(max(_CHUNK, 3 * held), LONGEST_RECORD + 1 - held))
        if more:
            self._lines_dropped = self.line - 1
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    return bool(containers)
