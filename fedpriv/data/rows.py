"""Telling real users' rows from placeholders."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from fedpriv.data.origin import RawRow
from fedpriv.errors import InputError

NO_AUTHOR = ""  # owns the public rows that have none. No private user has this id.
_DELETED = ("[deleted]", "[removed]")


class RowFilter:
    """Passes on the rows that have a real author and a text, and counts the others by reason."""

    def __init__(self, *, public: bool = False) -> None:
        self._public = public
        self.rows = 0
        self.skipped: Counter[str] = Counter()

    def skip(self, reason: str, rows: int = 1) -> None:
        """Count rows that are not used."""
        self.skipped[reason] += rows

    def __call__(self, rows: Iterable[RawRow]) -> Iterator[tuple[str, str]]:
        for author, body in rows:
            self.rows += 1
            user = unicodedata.normalize("NFC", _as_text(author, "user").strip())
            text = _as_text(body, "text")
            if user == NO_AUTHOR and not self._public:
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
            f"The {role} column holds nested values, not text; choose another with "
            f"`{role}_column`. In JSON, a dotted name such as author.id reaches inside an object."
        )
    return str(value)
