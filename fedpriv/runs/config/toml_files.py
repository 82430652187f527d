"""Reading a configuration file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedpriv.data.encoding import read_unicode
from fedpriv.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's tables and keys."""
    try:
        return tomllib.loads(read_unicode(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines such as rounds = 100 and "
            "algorithm = 'fedsgd'; data files go after `data`."
        ) from None


def flatten(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Return the keys, which tables may group, and in which hyphens may stand for underscores."""
    values: dict[str, Any] = {}
    for key, entry in document.items():
        if key in ("sweep", "variants", "compare"):
            raise InputError(f"{path} describes several runs; give it to 'fedpriv compare'.")
        is_group = isinstance(entry, dict) and key != "schedule"
        for spelling, value in (entry if is_group else {key: entry}).items():
            name = spelling.replace("-", "_")
            if name in values:
                raise InputError(f"{path} sets {name!r} twice; keep one.")
            values[name] = value
    return values
