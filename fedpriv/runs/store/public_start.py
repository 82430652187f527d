"""The public start: an English model that ships with the package, as one safetensors file.

The file's metadata hold its words, so no later word list can shift them against its embedding.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import safetensors

from fedpriv.durable import replace_file
from fedpriv.errors import InputError
from fedpriv.runs.store.documents import document_content, parse_document, to_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Distillation

SHIPPED = Path(__file__).parents[2] / "models" / "english-quick.safetensors"
_KEY = "fedpriv"


@dataclass(frozen=True, kw_only=True)
class PublicStart:
    """What the file says of its weights. docs/run-folder.md describes it."""

    FORMAT: ClassVar[str] = "fedpriv-public-start"

    source: Distillation
    settings: dict[str, Any]  # those that a run must share with it
    words: list[str]

    def metadata(self) -> dict[str, str]:
        """Return what `read_public_start` reads."""
        return {_KEY: to_json(document_content(self))}


def public_start_file(folder: RunFolder | None) -> Path:
    """Return a run's own copy, or else the package's file."""
    return folder.public_start if folder and folder.public_start.exists() else SHIPPED


def keep_public_start(folder: RunFolder) -> None:
    """Give a new run its own copy, so that an upgrade cannot change what it starts from."""
    replace_file(folder.public_start, SHIPPED.read_bytes())


def read_public_start(folder: RunFolder | None = None) -> PublicStart:
    """Return the description in a run's own copy, or else in the package's file."""
    path = public_start_file(folder)
    remedy = "Install fedpriv again." if path == SHIPPED else "Restore it from a copy."
    try:
        with safetensors.safe_open(path, "numpy") as file:
            content = file.metadata()[_KEY]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        raise InputError(f"{path} is missing or damaged. {remedy}") from None
    return parse_document(content, path, PublicStart, remedy)
