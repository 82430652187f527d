"""Small JSON files, each with its format and version."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedpriv.durable import replace_file
from fedpriv.errors import InputError

Document = TypeVar("Document")
VERSION = 1


def write_document(path: Path, document: Any, *, secret: bool = False) -> None:
    """Store a dataclass, whose FORMAT names it."""
    values = TypeAdapter(type(document)).dump_python(document, mode="json")
    content = {"format": document.FORMAT, "version": VERSION, **values}
    replace_file(path, json.dumps(content, indent=2).encode() + b"\n", secret=secret)


def read_document(path: Path, kind: type[Document], remedy: str) -> Document:
    """Return what `write_document` stored, or say what is wrong and then the `remedy`."""
    try:
        content = json.loads(path.read_bytes())
        if content.pop("format") != kind.FORMAT:  # type: ignore[attr-defined]
            raise ValueError("another format")
        if (version := int(content.pop("version"))) == VERSION:
            return TypeAdapter(kind).validate_python(content)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or another kind of file. {remedy}") from None
    raise InputError(f"{path} has format version {version}; upgrade fedpriv.")
