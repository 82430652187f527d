"""Dropping rows without a real author, and checking that each user id is one person."""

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
        self._by_normal_form: dict[str, str] = {}  # only the ids that differ from that form

    def __call__(self, rows: Iterable[RawRow], origin: Origin) -> Iterator[tuple[str, str]]:
        for author, body in rows:
            user, text = self.author(author, origin), _as_text(body, "text")
            if len(text) > LONGEST_RECORD:
                raise origin.too_large()
            if user is None:
                continue
            if text.strip() in _DELETED:
                self.skipped["deleted text"] += 1
            else:
                self.number(user, origin)
                yield user, text
        if broken := origin.broken:
            self.rows += len(broken)
            self.skipped["broken"] += len(broken)
            origin.warnings.add(
                f"had broken lines: {len(broken):,} skipped, from line {broken[0]}."
            )

    def author(self, cell: object, origin: Origin) -> str | None:
        """Count a row, and return its author's id, or None if the row is to be skipped."""
        self.rows += 1
        user = unicodedata.normalize("NFC", _as_text(cell, "user").strip())
        if user == NO_AUTHOR and not origin.options.public:
            self.skipped["missing author"] += 1
        elif user.lower() in _DELETED:
            self.skipped["deleted author"] += 1
        elif user.lower() == "automoderator":
            self.skipped["AutoModerator"] += 1
        else:
            return user
        return None

    def number(self, user: str, origin: Origin) -> int:
        """Return the number of the author of a row that is kept, checking an id that is new."""
        if user not in self.users:
            if not origin.options.public or origin.options.optional_user:  # as test data have
                self._check(user, origin)
            self.users[user] = len(self.users)
        return self.users[user]

    def _check(self, user: str, origin: Origin) -> None:
        """Look for signs that a new id is not exactly one new person.

        Ids are compared in a normal form but never changed, since their hash picks who is held out.
        """
        if _ROUNDED.fullmatch(user):
            raise InputError(
                f"{origin.name} has the user id {user}, a long number that a spreadsheet or a "
                "column of floats has rounded, so several people may share it. Export the data "
                "again with the ids as text, or choose another `user_column`."
            )
        normal = without_decimals(user).casefold()
        same_id = normal if normal in self.users else self._by_normal_form.get(normal)
        if same_id is not None and same_id.casefold() != user.casefold():
            raise InputError(
                f"The user id {user} in {origin.name} is also spelt {same_id}, so one person would "
                "count as two. pandas writes whole numbers as floats when some are missing; "
                "export the `user_column` as text or integers, as with .astype('Int64')."
            )
        if normal != user:
            self._by_normal_form[normal] = user
        if same_id is not None:
            origin.warnings.add(
                "has user ids that differ from others only in case. Each counts as a user; if "
                "they are one person, spell them alike, or that person's ε is larger."
            )
        if user in NULLS:
            origin.warnings.add(
                "has a user id such as NULL, None or nan, which counts as one user. If it stands "
                "for missing authors, remove those rows."
            )


def without_decimals(user: str) -> str:
    """Return an id such as 7.0 as the whole number that it stands for, and any other as it is."""
    return number[1] if (number := _WHOLE_FLOAT.fullmatch(user)) else user


def _as_text(value: object, role: str) -> str:
    """Convert a cell to text alike in every format, so that a user has one id across files."""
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
