"""The three ways in which a private run uses public data: first, mixed in, or as a basis."""

from pathlib import Path

import numpy as np

from fedpriv.errors import InputError
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.basis import Basis
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.public.earlier_runs import check_earlier_runs
from fedpriv.runs.public.postprocessing import PublicPostprocessing
from fedpriv.runs.public.pretraining import restore_public_phase, run_public_phase
from fedpriv.runs.store.public_ids import NO_KEYS, Keys, known_public, require_apart, store_keys
from fedpriv.runs.store.restore import State
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.runs.tasks.text.data import Sides
from fedpriv.training.layout import Layout


class PublicUse:
    """A run's use of public data. Create it before the model is handed to any trainer."""

    def __init__(self, run: OpenRun, sides: Sides, state: State) -> None:
        self._run, self._sides, self._state = run, sides, state
        self._first: PublicUsers | None = None
        self._keys = NO_KEYS
        if run.started is None and run.settings.trains_public_first(sides.public is not None):
            restore_public_phase(run, state.model)
            self._first = sides.require_public()

    def admit(self, private: Keys) -> PublicPostprocessing | None:
        """Check the public users against these, record them, and take on a basis's charges."""
        run, settings, state = self._run, self._run.settings, self._state
        keys, caveats = known_public(run)
        public = self._first or (self._sides.require_public() if settings.mixes else None)
        if public is not None:
            keys, caveats = np.union1d(keys, public.keys), caveats | public.caveats
        if basis := self._open_basis():
            keys, caveats = np.union1d(keys, basis.public), caveats.union(basis.provenance.caveats)
            run.manifest.counted = sorted({*run.manifest.counted, *basis.provenance.counted})
        require_apart(private, keys)
        if run.started is None and "public" in caveats and (public or basis):
            charged = [state.ledger, *([basis.ledger] if basis else [])]
            caveats |= check_earlier_runs(run, charged, self._sides.encoder, keys)
        self._keys, run.manifest.caveats = keys, sorted(caveats)
        store_keys(run.folder, caveats, keys)
        if basis is not None:
            state.ledger.include(basis.ledger)
        cohorts = None
        if public is not None and settings.mixes:
            size = settings.public_users_per_round
            cohorts = PublicCohorts(public.everyone(), state.model, settings, size, Workers(0))
        return PublicPostprocessing(settings, basis, cohorts) if basis or cohorts else None

    def prepare(self, workers: Workers, display: Display) -> None:
        """Run any public rounds that come before the first private one."""
        if self._first is not None:
            run_public_phase(self._run, self._first, self._keys, self._state, workers, display)

    def _open_basis(self) -> Basis | None:
        settings = self._run.settings
        if settings.basis is None:
            return None
        layout = Layout.of(self._state.checkpoint.arrays)
        basis = Basis(Path(settings.basis), settings.basis_rank, layout)
        if settings.epsilon and not all(charge.release.noise_multiplier for charge in basis.ledger):
            raise InputError(
                "`basis` is NOT PRIVATE, so no `epsilon` can be met. Find one on public users, or "
                "give `noise_multiplier` for a run whose ε is infinite."
            )
        return basis
