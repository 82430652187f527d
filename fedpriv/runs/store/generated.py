"""generated.jsonl: what a teacher wrote, a line for each batch. docs/run-folder.md describes it."""

import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt, ValidationError

from fedpriv.durable import append_to_file
from fedpriv.errors import InputError

DRAWS = 16  # from the teacher's distribution, at each word


class Batch(BaseModel):
    """The continuations of one prompt. `fedpriv.nextword.teacher.Generated` explains `draws`."""

    version: Literal[1] = 1
    generated_by: str
    user: str  # the prompt, which counts as the text's author
    words: PositiveInt
    text: str
    draws: list[str] = []


def read_batches(path: Path) -> list[Batch]:
    """Return the batches that were written whole."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [Batch.model_validate_json(line) for line in lines]
    except ValidationError:
        raise InputError(
            f"{path} is damaged, or from a later fedpriv. Restore it from a copy, or delete it to "
            "have the teacher write it again."
        ) from None


def drop_unfinished_batch(path: Path) -> None:
    """Remove a last line that a crash has cut short."""
    if path.exists() and not (content := path.read_bytes()).endswith(b"\n"):
        os.truncate(path, content.rfind(b"\n") + 1)


def append_batch(path: Path, batch: Batch) -> None:
    """Add a batch, and return once it is on disk."""
    append_to_file(path, batch.model_dump_json().encode() + b"\n")
