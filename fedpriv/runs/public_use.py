"""The three ways in which a private run uses public data: first, mixed in, or as a basis."""

from pathlib import Path

import numpy as np

from fedpriv.federation.launch import Workers
from fedpriv.runs.basis import Basis
from fedpriv.runs.guidance import Guidance
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.overlap import NO_KEYS, Keys, known_keys, require_apart, store_keys
from fedpriv.runs.pretraining import restore_public_phase, run_public_phase
from fedpriv.runs.progress import Display
from fedpriv.runs.public_cohorts import PublicCohorts
from fedpriv.runs.settings import Settings
from fedpriv.runs.sides import Sides
from fedpriv.runs.state import State
from fedpriv.training.layout import Layout


class PublicUse:
    """Opens what the rounds that are left will need, and takes on a basis's charges."""

    def __init__(self, run: OpenRun, sides: Sides, state: State, *, finished: bool) -> None:
        self._run, self._state, settings = run, state, run.settings
        self._first = run.started is None and _trains_first(settings, sides.public is not None)
        self._public = basis = cohorts = self.guidance = None
        self._keys = NO_KEYS
        if finished:
            return
        self._keys, caveats = known_keys(run), set(run.manifest.caveats)
        if self._first:
            restore_public_phase(run, state.model)
        if self._first or settings.mixes:
            self._public = sides.require_public()
            self._keys = np.union1d(self._keys, self._public.keys)
            caveats |= self._public.caveats
        if self._public is not None and settings.mixes:
            task, size = self._public.everyone(), settings.public_users_per_round
            cohorts = PublicCohorts(task, state.model, settings, size, Workers(0))
        if settings.basis is not None:
            layout = Layout.of(state.checkpoint.arrays)
            basis = Basis(Path(settings.basis), settings.basis_rank, layout)
            state.ledger.include(basis.ledger)
            self._keys = np.union1d(self._keys, basis.public)
            caveats.update(basis.provenance.caveats)
            run.manifest.counted = sorted({*run.manifest.counted, *basis.provenance.counted})
        run.manifest.caveats = sorted(caveats)
        self.guidance = Guidance(settings, basis, cohorts) if basis or cohorts else None

    def require_apart(self, private: Keys) -> None:
        """Refuse private users who are among the public ones, and list those in the folder."""
        require_apart(private, self._keys)
        if self._keys is not NO_KEYS:
            store_keys(self._run.folder, self._run.manifest.caveats, self._keys)

    def prepare(self, workers: Workers, display: Display) -> None:
        """Run any public rounds that come before the first private one."""
        if self._first and self._public is not None:
            run_public_phase(self._run, self._public, self._keys, self._state, workers, display)


def _trains_first(settings: Settings, has_public: bool) -> bool:
    """By default public data come first, unless the settings give them another use."""
    if settings.public_rounds is not None:
        return settings.public_rounds > 0
    if settings.public_patience is not None:
        return True
    if settings.mixes or settings.basis is not None:
        return False
    return has_public and (settings.init is None or bool(settings.public_data))
