"""The JSON of the LEAF benchmark: {"users": [...], "user_data": {user: {"x": [...]}}}."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TextIO

import ijson

from fedpriv.data.formats.json_stream import events
from fedpriv.data.origin import Origin, RawRow
from fedpriv.errors import InputError

LEAF_START = re.compile(r'\{\s*("(users|num_samples|hierarchies)"\s*:\s*\[|"user_data"\s*:\s*\{)')
_MARKERS = {"<PAD>": "", "<BOS>": "\n", "<EOS>": "\n"}


def read_leaf(text: TextIO, origin: Origin) -> Iterator[RawRow]:
    """Yield a row for each sample."""
    for user, entry in leaf_users(text, origin):
        yield from ((user, sample) for sample in _texts(entry, origin))


def leaf_users(text: TextIO, origin: Origin) -> Iterator[tuple[str, Any]]:
    """Yield each user with their entry, with only one user's samples in memory at a time."""
    origin.detected["LEAF JSON"] += 1
    has_data = False
    for user, entry in ijson.kvitems(events(text, origin, 2), "user_data"):
        has_data = True
        yield user, entry
    if not has_data:
        raise InputError(
            f"{origin.name} starts like a LEAF file, but has no user_data. Export it as an array "
            "of objects, each with a user and a text."
        )


def _texts(entry: Any, origin: Origin) -> list[str]:
    try:
        samples = entry["x"]
        if not all(isinstance(sample, str) for sample in samples):
            return [_text(sample) for sample in samples]
    except (KeyError, TypeError):
        raise InputError(
            f"{origin.name} is a LEAF file whose samples are not text. Give Sent140, Reddit or "
            "Shakespeare; for FEMNIST, set `preset` to images."
        ) from None
    # Shakespeare's samples are windows that slide by one character.
    texts = list(samples[:1])
    for before, window in pairwise(samples):
        if len(window) > 10 and window[:-1] == before[1:]:
            texts[-1] += window[-1]
        else:
            texts.append(window)
    return texts


def _text(sample: list[Any]) -> str:
    if all(isinstance(part, list) for part in sample):  # Reddit: a comment in rows of tokens
        return " ".join(_MARKERS.get(token, token) for part in sample for token in part)
    if len(sample) in (5, 6) and isinstance(sample[4], str):  # Sent140: id, date, query, user, text
        return sample[4]
    return " ".join(_MARKERS.get(token, token) for token in sample)
