"""What all readers share: the options, the size limits, and finding the columns."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedpriv.errors import InputError

RawRow = tuple[object, object]  # an author and a text or a labelled image, as the file has them

LONGEST_RECORD = 1 << 26  # characters; a record is a line, a row, or one user of a LEAF file
DEEPEST_NESTING = 100

_USUAL_NAMES = {
    "user": (
        *("user", "userid", "username", "author", "authorid", "authorname"),
        *("speaker", "sender", "clientid", "owneruserid"),
    ),
    "text": ("text", "body", "selftext", "content", "message", "comment", "utterance", "tweet"),
    "image": ("image", "img", "pixels", "picture", "photo", "png", "jpg", "x"),
    "label": ("label", "labels", "class", "target", "character", "digit", "category", "y"),
}
# The names in the field's benchmarks, which count only where no usual one is present.
_BENCHMARK_NAMES = {
    "user": ("writerid", "characterid", "celebid"),
    "text": ("x",),
    "label": ("finelabel", "cls"),
}
# Exports without one clear user column: (that column, another that identifies the export).
_EXPORTS = [
    *(("author", "subreddit"), ("author", "selftext")),  # Pushshift
    *(("user", "bot_id"), ("user", "subtype")),  # Slack
    *(("from_id", "from"), ("from_id", "actor_id")),  # Telegram
]
_UNDECODED = re.compile("[\udc80-\udcff]")


class NoImagesError(InputError):
    """The data hold no images at all, as against images with a fault."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read the data. A setting that is None is detected."""

    user_column: str | None = None
    text_column: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    format: str | None = None
    encoding: str | None = None
    split: str | None = None
    dataset_config: str | None = None
    skip_broken: bool = False
    one_user: bool = False  # all files are one person's plain text, as on a device
    public: bool = False  # the text may lack authors
    hints: bool = False  # if a named column is absent, detect one instead of failing
    optional_user: bool = False  # even a user column that is named may be absent
    running_text: bool = False  # a user's rows are one text, in which sliding windows count once
    partitions: int | None = None  # deal the running text out to so many made-up users


@dataclass(frozen=True)
class Origin:
    """One file or table being read."""

    name: str
    options: ReadOptions
    detected: Counter[str]  # shared by all origins: how many were read in each way
    # Each warning is the rest of a sentence that begins with `name`.
    warnings: set[str] = field(default_factory=set, init=False)
    broken: list[int] = field(default_factory=list, init=False)  # the lines that were skipped

    def has_columns(self, names: Sequence[str], *, with_user: bool = False) -> bool:
        """Say whether these names include a text column, and a user column unless it is public."""
        needs_user = with_user or not self.options.public
        roles = ("text", "user") if needs_user else ("text",)
        return all(self._matches(names, role) for role in roles)

    def columns(self, names: Sequence[str], kind: str, advice: str = "") -> tuple[str | None, str]:
        """Return the user column (None for public text without one) and the text column."""
        if not self._has_users(names):
            text = self._column(names, "text", advice)
            self.detected[f"{kind} with the column {text!r} and no authors"] += 1
            return None, text
        user, text = (self._column(names, role, advice) for role in ("user", "text"))
        if user == text:
            raise InputError("`user_column` and `text_column` name the same column; give two.")
        self.detected[f"{kind} with columns {user!r} and {text!r}"] += 1
        return user, text

    def image_columns(self, names: Sequence[str], kind: str) -> tuple[str | None, str, str]:
        """Return the user column (None if there is none and may be none), image and label."""
        try:
            image = self._column(names, "image", "")
        except InputError as error:
            raise NoImagesError(str(error)) from None
        label = self._column(names, "label", "")
        advice = " For data without users, give `partition` and `partitions`."
        user = self._column(names, "user", advice) if self._has_users(names) else None
        chosen = [name for name in (user, image, label) if name is not None]
        if len(set(chosen)) < len(chosen):
            raise InputError(
                "Two of `user_column`, `image_column` and `label_column` name the same column; "
                "give each its own."
            )
        self.detected[f"{kind} with columns {', '.join(map(repr, chosen))}"] += 1
        return user, image, label

    def reject(self, line: int, problem: str) -> None:
        """Stop at a broken line, or note that it is skipped if the user has asked for that."""
        if not self.options.skip_broken:
            raise InputError(
                f"{self.name}, line {line}, {problem} With `skip_broken`, such lines are left out."
            ) from None
        self.broken.append(line)

    def is_decoded(self, text: str, line: int) -> bool:
        """Say whether all of a line's bytes fitted the file's encoding, rejecting it if not."""
        if text.isascii() or not _UNDECODED.search(text):
            return True
        self.reject(line, "does not fit the file's encoding. Mend it, or name the `encoding`.")
        return False

    def too_large(self, line: int | None = None) -> InputError:
        """Return the error for a record past LONGEST_RECORD."""
        place = "" if line is None else f", from line {line},"
        return InputError(
            f"{self.name}{place} has a record of more than {LONGEST_RECORD:,} characters. Look "
            "for an unclosed quote, or split the record."
        )

    def too_deep(self, line: int) -> InputError:
        """Return the error for a record past DEEPEST_NESTING."""
        return InputError(
            f"{self.name}, line {line}, is nested more than {DEEPEST_NESTING} levels deep. "
            "Export flat records, each with a user and a text."
        )

    def _has_users(self, names: Sequence[str]) -> bool:
        options = self.options
        is_named = options.user_column and not (options.hints or options.optional_user)
        return bool(not options.public or is_named or self._matches(names, "user"))

    def _matches(self, names: Sequence[str], role: str) -> list[str]:
        chosen = getattr(self.options, f"{role}_column")
        if chosen in names:
            return [name for name in names if name == chosen]
        found = [
            name for name in names if chosen is not None and _normalize(name) == _normalize(chosen)
        ]
        if found or (chosen is not None and not self.options.hints):
            return found
        found = [name for name in names if is_usual(name, role)]
        if role == "user" and len(found) != 1:
            found = next(([pair[0]] for pair in _EXPORTS if set(pair) <= set(names)), found)
        if found or (role == "text" and not self.options.running_text):
            return found
        return [name for name in names if _normalize(name) in _BENCHMARK_NAMES.get(role, ())]

    def _column(self, names: Sequence[str], role: str, advice: str) -> str:
        found = self._matches(names, role)
        if len(found) == 1:
            return found[0]
        chosen = getattr(self.options, f"{role}_column")
        cause = f"has no {role} column" if chosen is None else f"has no column {chosen!r}"
        if found:
            cause, advice = f"has several columns that could be the {role}", ""
        listed = ", ".join(repr(name[:40]) for name in (found or names)[:30])
        raise InputError(
            f"{self.name} {cause}; choose among {listed} with `{role}_column`.{advice}"
        )


def is_usual(name: str, role: str) -> bool:
    """Say whether this is a usual name for the column of a role, such as "user"."""
    return _normalize(name) in _USUAL_NAMES[role]


def _normalize(name: str) -> str:
    return re.sub(r"[\s_*:\ufeff\u200b-]", "", name.casefold())
