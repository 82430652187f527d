"""Rows of (author, text): finding their columns, and telling users from placeholders."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fedpriv.data.store import Tally
from fedpriv.errors import InputError

RawRow = tuple[object, object]  # an author and a text, as the file has them

_USER_NAMES = ("user", "userid", "author", "authorid", "username", "speaker", "sender", "clientid")
_TEXT_NAMES = ("text", "body", "content", "message", "comment", "utterance")
_DELETED = ("[deleted]", "[removed]")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user has said about their files; None leaves it to detection."""

    user_column: str | None = None
    text_column: str | None = None


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _matches(names: Sequence[str], chosen: str | None, usual: Sequence[str]) -> list[str]:
    if chosen is not None and chosen in names:
        return [name for name in names if name == chosen]
    wanted = usual if chosen is None else [_plain(chosen)]
    found = [name for name in names if _plain(name) in wanted]
    return [name for name in found if _plain(name) == wanted[0]] or found


def has_columns(names: Sequence[str], options: ReadOptions) -> bool:
    """Say whether these names include both a user and a text column."""
    users = _matches(names, options.user_column, _USER_NAMES)
    return bool(users and _matches(names, options.text_column, _TEXT_NAMES))


def find_columns(names: Sequence[str], options: ReadOptions, source: str) -> tuple[str, str]:
    """Return the user column and the text column, or say which setting would settle them."""
    columns = []
    for role, chosen, usual in [
        ("user", options.user_column, _USER_NAMES),
        ("text", options.text_column, _TEXT_NAMES),
    ]:
        found = _matches(names, chosen, usual)
        if len(found) == 1:
            columns += found
            continue
        if found:
            cause = f"has several columns that could be the {role}"
        else:
            cause = f"has no {role} column" if chosen is None else f"has no column {chosen!r}"
        listed = ", ".join(repr(name[:40]) for name in (found or names)[:30])
        raise InputError(f"{source} {cause}; choose among {listed} with `{role}_column`.")
    if columns[0] == columns[1]:
        raise InputError("`user_column` and `text_column` name the same column; give two.")
    return columns[0], columns[1]


class RowFilter:
    """Passes on the rows that have a real author and a text, and counts the others by reason."""

    def __init__(self) -> None:
        self._rows = 0
        self._skipped: Counter[str] = Counter()

    @property
    def tally(self) -> Tally:
        """The counts so far."""
        return Tally(self._rows, dict(+self._skipped))

    def skip(self, reason: str, rows: int = 1) -> None:
        """Count rows that are not used."""
        self._skipped[reason] += rows

    def __call__(self, rows: Iterable[RawRow]) -> Iterator[tuple[str, str]]:
        for author, body in rows:
            self._rows += 1
            user = unicodedata.normalize("NFC", _as_text(author, "user").strip())
            text = _as_text(body, "text")
            if not user:
                self.skip("missing author")
            elif user.lower() in _DELETED:
                self.skip("deleted author")
            elif user.lower() == "automoderator":
                self.skip("AutoModerator")
            elif text.strip() in _DELETED:
                self.skip("deleted text")
            else:
                yield user, text


def _as_text(value: object, role: str) -> str:
    """Spell a value the same way in every format, so that a user is one user across files."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # a column of whole numbers turns to floats when one is missing
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list):
        raise InputError(
            f"The {role} column holds nested values, not text; choose another with `{role}_column`."
        )
    return str(value)
