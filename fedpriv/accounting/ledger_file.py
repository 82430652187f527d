"""A ledger on disk: JSON Lines that are only appended to. docs/ledger.md gives the format."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedpriv.accounting.cap import Cap
from fedpriv.accounting.charge import Charge, Scope
from fedpriv.accounting.pricing import require_known
from fedpriv.durable import append_to_file, replace_file
from fedpriv.errors import InputError
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.privacy.release import Release

FORMAT, VERSION = "fedpriv-ledger", 1
_KEYS = {"id", "run", "release", "neighbours", "scope"}
_COMMON_FIELDS = {common.name for common in fields(Release)} - {"mechanism", "details"}
_ALWAYS_WRITTEN = "ftrl"  # in this version of the format every release has this key, if only null
_DIGITS = 16  # of a checksum


class LedgerFile:
    """Reads each line once, whichever process wrote it. A new file gets the `cap`."""

    def __init__(self, path: Path, cap: Cap | None) -> None:
        self.path, self._lines = path, 1
        real = path.resolve()  # or two links to one ledger would have a lock each
        self._lock = real.with_name(f".{real.name}.lock")
        if not path.exists():
            header: dict[str, Any] = {"format": FORMAT, "version": VERSION}
            if cap is not None:
                header["cap"] = asdict(cap)
                header["checksum"] = _checksum("", header)
            real.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._lock):
                if not path.exists():
                    replace_file(real, _line(header))
        with path.open("rb") as file:
            line = file.readline(10_000)
        self.cap, self._checksum = self._read_header(line)
        self._bytes_read = len(line)
        self._line_open = False  # the last line is whole but for its line break

    def unread(self) -> Iterator[Charge]:
        """Yield the charges that have been appended since the last look."""
        with self.path.open("rb") as file:
            if file.seek(0, os.SEEK_END) < self._bytes_read:
                raise self._damaged("it has been cut short")
            file.seek(self._bytes_read)
            for line in file:
                if not line.endswith((b"\n", b'"}')):
                    self._require_unfinished(line)
                    break
                charge = self._read_charge(line) if line.strip() else None
                self._bytes_read += len(line)
                self._line_open = not line.endswith(b"\n")
                if charge is not None:
                    yield charge

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out for the block."""
        with FileLock(self._lock):
            yield

    def append(self, charges: Sequence[Charge]) -> None:
        """Put charges on disk. The caller holds the lock, and has read what is unread."""
        # What lies past the last line is a write that never returned, so nothing followed it.
        os.truncate(self.path, self._bytes_read)
        lines = [b"\n"] if self._line_open else []
        checksum = self._checksum
        for entry in map(_to_entry, charges):
            checksum = _checksum(checksum, entry)
            lines.append(_line({**entry, "checksum": checksum}))
        append_to_file(self.path, b"".join(lines))

    def _require_unfinished(self, tail: bytes) -> None:
        """Allow a write in progress or cut short, but not whole charges with a damaged ending."""
        if b"\0" in tail or not b'{"id": "'.startswith(tail[:8].rstrip(b"\r")):
            raise self._damaged(f"line {self._lines + 1} has been overwritten")
        if len(tail.partition(b'"checksum": "')[2].rstrip(b"\r")) >= _DIGITS + len('"}'):
            raise self._damaged(f"line {self._lines + 1} does not end properly")

    def _read_header(self, line: bytes) -> tuple[Cap | None, str]:
        try:
            header = json.loads(line)
            is_ledger = header["format"] == FORMAT and line.endswith(b"\n")
            version, checksum = header["version"], header.pop("checksum", "")
        except (ValueError, KeyError, TypeError):
            is_ledger = False
        if not is_ledger:
            raise self._damaged("its first line is not a ledger's header")
        if version != VERSION:
            raise InputError(f"{self.path} has format version {version}; upgrade fedpriv.")
        if header.keys() == {"format", "version"} and not checksum:
            return None, ""
        if checksum != _checksum("", header):
            raise self._damaged("its first line fails its checksum")
        return Cap(**header["cap"]), checksum

    def _read_charge(self, line: bytes) -> Charge:
        try:
            entry = json.loads(line)
            checksum = entry.pop("checksum")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(f"line {self._lines + 1} cannot be read") from None
        if checksum != _checksum(self._checksum, entry):
            raise self._damaged(f"line {self._lines + 1} fails its checksum")
        try:
            charge = _from_entry(entry)
        except InputError as error:
            raise InputError(f"In {self.path}, line {self._lines + 1}: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"Line {self._lines + 1} of {self.path} is a charge that this version does not "
                "know, so no ε can be given; upgrade fedpriv."
            ) from None
        self._checksum = checksum
        self._lines += 1
        return charge

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"The ledger {self.path} is damaged: {cause}. Without it the spent privacy is "
            "unknown, so restore it from a copy."
        )


def _to_entry(charge: Charge) -> dict[str, Any]:
    # No inner object may end in a string: `unread` takes '"}' for the end of a line.
    release = asdict(charge.release)
    mechanism, details = release.pop("mechanism"), release.pop("details")
    release[_ALWAYS_WRITTEN] = None
    if not release["exact_noise"]:
        del release["exact_noise"]  # so that versions without exact noise can read the line
    if details is not None:
        release[mechanism] = details
    scope = None if charge.scope is None else asdict(charge.scope)
    if scope is not None and scope["test_data"] is None:
        del scope["test_data"]  # so that versions without test data can read the line
    return {
        "id": charge.id,
        "run": charge.run,
        "release": release,
        "neighbours": charge.mechanism.neighbours,
        "scope": scope,
    }


def _from_entry(entry: dict[str, Any]) -> Charge:
    """Return a line's charge. The first release wrote neither `neighbours` nor `scope`."""
    release, scope = _read_release(entry["release"]), entry.get("scope")
    require_known(release)
    neighbours = MECHANISMS[release.mechanism].neighbours
    if entry.keys() - _KEYS or entry.get("neighbours", neighbours) != neighbours:
        raise ValueError("the line means something else")
    if scope is not None:
        scope = Scope(**scope | {name: tuple(scope[name]) for name in ("counted", "caveats")})
    return Charge(entry["id"], entry["run"], release, scope)


def _read_release(entry: dict[str, Any]) -> Release:
    """Return a line's release, whose details stand under the name of their mechanism."""
    common = {name: entry[name] for name in entry if name in _COMMON_FIELDS}
    further = {name: entry[name] for name in entry if name not in _COMMON_FIELDS}
    if further.get(_ALWAYS_WRITTEN) is None:
        further.pop(_ALWAYS_WRITTEN, None)
    if not further:
        return Release(**common)
    ((mechanism, details),) = further.items()
    if not isinstance(details, dict):
        raise ValueError("the release has a field that this version does not know")
    return Release(**common, mechanism=mechanism, details=details)


def _line(entry: dict[str, Any]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _checksum(previous: str, entry: dict[str, Any]) -> str:
    """Chain each line to those before it, so that an edited or missing line shows."""
    digest = hashlib.sha256((previous + json.dumps(entry, sort_keys=True)).encode())
    return digest.hexdigest()[:_DIGITS]
