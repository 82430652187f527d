"""Telling real users' rows from placeholders, and from ids that an export has spoilt."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator

from fedpriv.data.origin import LONGEST_RECORD, Origin, RawRow
from fedpriv.errors import InputError

NO_AUTHOR = ""  # owns the public rows that have none. No private user has this id.
# How databases, pandas and Excel spell a missing value. R's NA is left out: it is also initials.
NULLS = frozenset(
    [r"\N", "NULL", "null", "nan", "NaN", "None", "<NA>", "N/A", "#N/A", "#NAME?", "#REF!"]
)
_DELETED = ("[deleted]", "[removed]")
_ROUNDED = re.compile(r"-?\d(?:[.,]\d+)?[eE]\+\d{2,3}")
_WHOLE_FLOAT = re.compile(r"(-?\d+)[.,]0+")


class RowFilter:
    """Passes on the rows that have a real author and a text, and counts the others by reason."""

    def __init__(self) -> None:
        self.rows = 0
        self.skipped: Counter[str] = Counter()
        self.users: dict[str, int] = {}  # numbered in the order of their first rows
        self._respelt: dict[str, str] = {}  # ids by their plainest spelling, where that differs

    def skip(self, reason: str, rows: int = 1) -> None:
        """Count rows that are not used."""
        self.skipped[reason] += rows

    def __call__(self, rows: Iterable[RawRow], origin: Origin) -> Iterator[tuple[str, str]]:
        for author, body in rows:
            self.rows += 1
            user = unicodedata.normalize("NFC", _as_text(author, "user").strip())
            text = _as_text(body, "text")
            if len(text) > LONGEST_RECORD:
                raise origin.too_large()
            if user == NO_AUTHOR and not origin.options.public:
                self.skip("missing author")
            elif user.lower() in _DELETED:
                self.skip("deleted author")
            elif user.lower() == "automoderator":
                self.skip("AutoModerator")
            elif text.strip() in _DELETED:
                self.skip("deleted text")
            else:
                if user not in self.users:
                    if not origin.options.public:
                        self._check(user, origin)
                    self.users[user] = len(self.users)
                yield user, text
        if broken := origin.broken:
            self.rows += len(broken)
            self.skip("broken", len(broken))
            origin.doubts.add(f"had broken lines: {len(broken):,} skipped, from line {broken[0]}.")

    def _check(self, user: str, origin: Origin) -> None:
        """Look for signs that a new id is not exactly one new person.

        No id is ever respelt, since who is held out follows from the spelling.
        """
        if _ROUNDED.fullmatch(user):
            raise InputError(
                f"{origin.name} has the user id {user}, a long number that a spreadsheet or a "
                "column of floats has rounded, so several people may share it. Export the data "
                "again with the ids as text, or choose another `user_column`."
            )
        plain = number[1] if (number := _WHOLE_FLOAT.fullmatch(user)) else user.casefold()
        twin = plain if plain in self.users else self._respelt.get(plain)
        if twin is not None and twin.casefold() != user.casefold():
            raise InputError(
                f"The user id {user} in {origin.name} is also spelt {twin}, so one person would "
                "count as two. pandas writes whole numbers as floats when some are missing; "
                "export the `user_column` as text or integers, as with .astype('Int64')."
            )
        if plain != user:
            self._respelt[plain] = user
        if twin is not None:
            origin.doubts.add(
                "has user ids that differ from others only in case. Each counts as a user; if "
                "they are one person, spell them alike, or that person's ε is larger."
            )
        if user in NULLS:
            origin.doubts.add(
                "has a user id such as NULL, None or nan, which counts as one user. If it stands "
                "for missing authors, remove those rows."
            )


def _as_text(value: object, role: str) -> str:
    """Spell a value the same way in every format, so that a user is one user across files."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        # A column of whole numbers turns to floats when one is missing, which rounds long ones.
        return f"{value:e}" if role == "user" and abs(value) >= 2**53 else str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict | list):
        raise InputError(
            f"The {role} column holds nested values, not text; choose another with "
            f"`{role}_column`. In JSON, a dotted name such as author.id reaches inside an object."
        )
    return str(value)
