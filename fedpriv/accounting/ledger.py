"""The append-only record of everything that was released."""

import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock

from fedpriv.accounting.accountants import Guarantee, account
from fedpriv.durable import append_to_file, replace_file
from fedpriv.errors import InputError
from fedpriv.privacy.release import Release

FORMAT, VERSION = "fedpriv-ledger", 1


@dataclass(frozen=True)
class Charge:
    """A release, with an id that follows it into other ledgers and the run that made it."""

    id: str
    run: str
    release: Release


class Ledger:
    """Every release made from a set of users, and the epsilon that they add up to.

    With a `path`, the file is created or continued, and a charge is on disk before `charge`
    returns. Without one the ledger lives in memory.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path)
        self._charges: list[Charge] = []
        self._ids: set[str] = set()
        self._schedule: Counter[tuple[float, ...]] = Counter()
        self._bytes_read = 0
        self._line_open = False  # the last line is whole but for its line break
        self._checksum = ""
        self._shared: Ledger | None = None
        if self._path is not None and not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock(self._path):
                if not self._path.exists():
                    replace_file(self._path, _line({"format": FORMAT, "version": VERSION}))
        self._catch_up()

    def __len__(self) -> int:
        self._catch_up()
        return len(self._charges)

    def __iter__(self) -> Iterator[Charge]:
        self._catch_up()
        return iter(tuple(self._charges))

    def epsilon(self, delta: float, accountant: str = "auto") -> float:
        """Return the epsilon of all releases together; infinite if any had no noise."""
        return self.guarantee(delta, accountant).epsilon

    def guarantee(self, delta: float, accountant: str = "auto") -> Guarantee:
        """Return the epsilon of all releases together, with the accountant that proved it."""
        return account(self.schedule(), delta, accountant)

    def schedule(self) -> Counter[tuple[float, ...]]:
        """Return the number of releases at each privacy cost, as the accountants take it."""
        self._catch_up()
        return self._schedule.copy()

    def charge(self, release: Release, run: str = "") -> int:
        """Record a release that is about to be computed, and return its position.

        Under a shared ledger it is the position there, so that seeded forks draw different noise.
        """
        charge = Charge(uuid.uuid4().hex, run, release)
        positions = []
        for ledger in (self,) if self._shared is None else (self._shared, self):
            with ledger._writing():
                ledger._append([charge])
                positions.append(len(ledger._charges) - 1)
        return positions[0]

    def include(self, charges: Iterable[Charge]) -> None:
        """Take on the charges behind something that is reused, skipping those already here."""
        offered = {charge.id: charge for charge in charges}
        if self._shared is not None:
            self._shared.include(offered.values())
        with self._writing():
            self._append([charge for charge in offered.values() if charge.id not in self._ids])

    def share_with(self, shared: "Ledger") -> None:
        """Copy the charges to a ledger of several runs, and from now on charge that one first."""
        shared.include(self)
        self._shared = shared

    @staticmethod
    def _lock(path: Path) -> FileLock:
        return FileLock(path.with_name(f".{path.name}.lock"))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._path is None:
            yield
            return
        with self._lock(self._path):
            self._catch_up()
            # What lies past the last line is a write that never returned, so nothing followed it.
            os.truncate(self._path, self._bytes_read)
            yield

    def _append(self, charges: list[Charge]) -> None:
        if self._path is None:
            for charge in charges:
                self._remember(charge)
            return
        lines, checksum = [b"\n"] * self._line_open, self._checksum
        for entry in map(asdict, charges):
            checksum = _checksum(checksum, entry)
            lines.append(_line({**entry, "checksum": checksum}))
        append_to_file(self._path, b"".join(lines))
        self._catch_up()

    def _remember(self, charge: Charge) -> None:
        self._charges.append(charge)
        self._ids.add(charge.id)
        self._schedule[charge.release.cost] += 1

    def _catch_up(self) -> None:
        """Read the lines that this or another process has appended since the last look."""
        if self._path is None:
            return
        with self._path.open("rb") as file:
            if file.seek(0, os.SEEK_END) < max(self._bytes_read, 1):
                raise self._damaged("it has been cut short")
            file.seek(self._bytes_read)
            for line in file:
                if self._bytes_read == 0:
                    self._read_header(line)
                elif not line.endswith((b"\n", b'"}')):
                    break  # a write in progress, or one that a crash cut short
                elif line.strip():
                    self._read_charge(line)
                self._bytes_read += len(line)
                self._line_open = not line.endswith(b"\n")

    def _read_header(self, line: bytes) -> None:
        try:
            header = json.loads(line)
            is_ledger = header["format"] == FORMAT and line.endswith(b"\n")
            version = header["version"]
        except (ValueError, KeyError, TypeError):
            is_ledger = False
        if not is_ledger:
            raise self._damaged("its first line is not a ledger's header")
        if version != VERSION:
            raise InputError(f"{self._path} has format version {version}; upgrade fedpriv.")

    def _read_charge(self, line: bytes) -> None:
        try:
            entry = json.loads(line)
            checksum = entry.pop("checksum")
            charge = Charge(entry["id"], entry["run"], Release(**entry["release"]))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise self._damaged(f"line {len(self._charges) + 2} cannot be read") from None
        if checksum != _checksum(self._checksum, entry):
            raise self._damaged(f"line {len(self._charges) + 2} fails its checksum")
        self._checksum = checksum
        self._remember(charge)

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"The ledger {self._path} is damaged: {cause}. Without it the spent privacy is "
            "unknown, so restore it from a copy."
        )


def _line(entry: dict[str, object]) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _checksum(previous: str, entry: dict[str, object]) -> str:
    """Chain each line to those before it, so that an edited or missing line shows."""
    return hashlib.sha256((previous + json.dumps(entry, sort_keys=True)).encode()).hexdigest()[:16]
