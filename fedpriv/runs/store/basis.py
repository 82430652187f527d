"""A stored basis of directions that updates can be projected on, with what it has cost."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.privacy.clipping import Update
from fedpriv.runs.store.documents import read_document, write_document
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.public_ids import Keys, store_keys, stored_keys
from fedpriv.training.layout import Layout

DIRECTIONS, _INDEX = "basis.npy", "basis.json"  # the first holds [rank, parameters] float32
_REMEDY = "Give `basis` the folder that 'fedpriv analyze spectrum' wrote."


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a basis fits, and what a run that uses it must disclose, as in a run's manifest."""

    FORMAT: ClassVar[str] = "fedpriv-basis"
    run: str  # the folder of the model at which it was found
    shapes: list[tuple[str, tuple[int, ...]]]
    charges: int
    counted: list[str]
    caveats: list[str]


def read_provenance(path: Path) -> Provenance:
    """Return what a basis's folder says of itself."""
    return read_document(path / _INDEX, Provenance, _REMEDY)


def store_provenance(
    folder: RunFolder, provenance: Provenance, charges: Iterable[Charge], public: Keys
) -> None:
    """Complete a folder that holds the directions."""
    Ledger(folder.ledger).include(charges)
    store_keys(folder, provenance.caveats, public)
    write_document(folder.path / _INDEX, provenance)


class Basis:
    """The first `rank` directions in a folder, read from disk as they are needed."""

    def __init__(self, path: Path, rank: int | None, layout: Layout) -> None:
        self.provenance, folder = read_provenance(path), RunFolder(path)
        if self.provenance.shapes != list(layout.shapes.items()):
            raise InputError(f"{path} is a basis for another model; analyse a run of this one.")
        self.ledger = folder.existing_ledger(self.provenance.charges)
        self.public = stored_keys(folder, self.provenance.caveats)
        try:
            directions = np.load(path / DIRECTIONS, mmap_mode="r", allow_pickle=False)
            if directions.shape[1:] != (sum(layout.sizes),) or directions.dtype != np.float32:
                raise ValueError("another array")
        except (OSError, ValueError, EOFError, AttributeError):
            raise InputError(f"{path / DIRECTIONS} is missing or damaged. {_REMEDY}") from None
        if (rank or 0) > len(directions):
            raise InputError(f"`basis_rank` is {rank}; {path} holds {len(directions)} directions.")
        self._directions = np.asarray(directions[:rank])

    def project(self, update: Update) -> Update:
        """Return the part of the update that lies in the directions' span."""
        projected: Update = (self._directions @ update.astype(np.float32)) @ self._directions
        return projected
