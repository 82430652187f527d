"""Joining each user's rows into one text, for models of characters."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedpriv.data.origin import Origin
from fedpriv.data.partitions import made_up_id

_SHORTEST_WINDOW = 11  # shorter rows can overlap by chance
_LEAF_WINDOW = 80
_PASSAGE = 400  # the most characters that a partition deals out at a time


def join_rows(
    rows: Iterable[tuple[str, str]], partitions: int | None, origin: Origin
) -> Iterator[tuple[str, str]]:
    """Yield pieces that add up to each user's text, with a line break between their rows."""
    pieces = _pieces(rows, origin)
    return pieces if partitions is None else _deal(pieces, partitions)


def _pieces(rows: Iterable[tuple[str, str]], origin: Origin) -> Iterator[tuple[str, str]]:
    """A row that is the same user's last one, moved on by a character, adds only that character."""
    overlaps: dict[str, int] = {}  # by user, the hash of what such a row would begin with
    within_a_line: set[str] = set()  # the users whose text so far ends without a line break
    count, loose_windows = 0, 0
    for user, text in rows:
        if not text:
            continue
        count += 1
        if len(text) >= _SHORTEST_WINDOW and overlaps.get(user) == hash(text[:-1]):
            yield user, text[-1]
        else:
            loose_windows += len(text) == _LEAF_WINDOW
            yield user, f"\n{text}" if user in within_a_line else text
        overlaps[user] = hash(text[1:])
        if text.endswith(("\n", "\r")):
            within_a_line.discard(user)
        else:
            within_a_line.add(user)
    if loose_windows > max(count / 2, 100):
        origin.warnings.add(
            f"has rows of {_LEAF_WINDOW} characters that look like sliding windows out of order, "
            "so each counts as a text of its own. Give them in their first order, unshuffled."
        )


def _deal(pieces: Iterable[tuple[str, str]], partitions: int) -> Iterator[tuple[str, str]]:
    """Give each made-up user a passage in turn, in an order that is shuffled for every turn."""
    rng, waiting = np.random.RandomState(0), list[int]()
    for passage in _passages(pieces):
        waiting = waiting or rng.permutation(partitions).tolist()
        yield made_up_id(waiting.pop()), passage


def _passages(pieces: Iterable[tuple[str, str]]) -> Iterator[str]:
    rest = ""
    for _, piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % _PASSAGE
        yield from (rest[first : first + _PASSAGE] for first in range(0, whole, _PASSAGE))
        rest = rest[whole:]
    if rest:
        yield rest
