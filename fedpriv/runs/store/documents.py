"""JSON files, and the small ones among them that state their format and version."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedpriv.durable import replace_file
from fedpriv.errors import InputError

Document = TypeVar("Document")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # each takes milliseconds to build


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which an infinite or undefined number is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, allow_nan=False)


def write_json(path: Path, content: Mapping[str, Any], *, secret: bool = False) -> None:
    """Replace a file with indented, strict JSON."""
    replace_file(path, to_json(content, indent=2).encode() + b"\n", secret=secret)


def document_content(document: Any) -> dict[str, Any]:
    """Return a dataclass under its FORMAT and its VERSION, which is 1 unless it has another."""
    values: dict[str, Any] = _adapter(type(document)).dump_python(document)
    header = {"format": document.FORMAT, "version": getattr(document, "VERSION", 1)}
    return header | values


def write_document(path: Path, document: Any, *, secret: bool = False) -> None:
    """Store what `read_document` reads."""
    write_json(path, document_content(document), secret=secret)


def read_document(path: Path, kind: type[Document], remedy: str) -> Document:
    """Return a document of this or an earlier version, or say what is wrong and the `remedy`."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from None
    return parse_document(text, path, kind, remedy)


def parse_document(text: str | bytes, path: Path, kind: type[Document], remedy: str) -> Document:
    """Return the document in some JSON that came from `path`."""
    try:
        content = json.loads(text)
        if content.pop("format") != kind.FORMAT:  # type: ignore[attr-defined]
            raise ValueError("another format")
        version = int(content.pop("version"))
        if 1 <= version <= getattr(kind, "VERSION", 1):
            document: Document = _adapter(kind).validate_python(content)
            return document
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or another kind of file. {remedy}") from None
    raise InputError(f"{path} has format version {version}; upgrade fedpriv.")
