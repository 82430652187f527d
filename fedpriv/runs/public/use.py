"""The three ways in which a private run uses public data: first, mixed in, or as a basis."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from fedpriv.errors import InputError
from fedpriv.federation.state import ServerState
from fedpriv.federation.workers.launch import Workers
from fedpriv.runs.output.progress import Display
from fedpriv.runs.public.cohorts import PublicCohorts
from fedpriv.runs.public.earlier_runs import check_earlier_runs
from fedpriv.runs.public.postprocessing import PublicPostprocessing
from fedpriv.runs.public.pretraining import restore_public_phase, run_public_phase
from fedpriv.runs.store.basis import Basis
from fedpriv.runs.store.public_ids import NO_KEYS, Keys, known_public, require_apart, store_keys
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.tasks.family import TaskData
from fedpriv.runs.tasks.public_users import PublicUsers
from fedpriv.training.evaluation import usable_device
from fedpriv.training.layout import Layout


class PublicUse:
    """A run's use of public data. Create it before the model is handed to any trainer."""

    def __init__(self, run: RunStore, data: TaskData, model: nn.Module) -> None:
        self._run, self._data, self._model = run, data, model
        self._settings = run.settings.public
        self._pretrain_on: PublicUsers | None = None
        self._keys = NO_KEYS
        if run.status is Status.NEW and self._settings.trains_public_first(data.has_public_users):
            restore_public_phase(run, model)
            self._pretrain_on = data.public_users()

    def check_and_record(self, private: Keys, state: ServerState) -> PublicPostprocessing | None:
        """Check the public users against these, record them, and take on a basis's charges."""
        run, settings = self._run, self._settings
        keys, caveats = known_public(run)
        public = self._pretrain_on
        if public is None and settings.mixes:
            public = self._data.public_users()
        if public is not None:
            keys, caveats = np.union1d(keys, public.keys), caveats | public.caveats
        basis, charged = self._open_basis(state), [run.ledger]
        if basis is not None:
            keys, caveats = np.union1d(keys, basis.public), caveats.union(basis.provenance.caveats)
            run.record(counted=sorted({*run.manifest.counted, *basis.provenance.counted}))
            charged.append(basis.ledger)
        require_apart(private, keys)
        if "public" in caveats and len(private) == 0:  # there were no ids to check against
            caveats.add("unnamed-public")
        if run.status is Status.NEW and "public" in caveats and (public or basis):
            caveats |= check_earlier_runs(run, charged, self._data, keys)
        self._keys = keys
        run.record(caveats=sorted(caveats))
        store_keys(run.folder, caveats, keys)
        if basis is not None:
            run.ledger.include(basis.ledger)
        cohorts = None
        if public is not None and settings.mixes:
            size = settings.public_users_per_round
            running = run.settings.running  # these users train in this process
            here = running.model_copy(update={"device": usable_device(running.device)})
            local = replace(run.settings, running=here)
            cohorts = PublicCohorts(public.everyone(), self._model, local, size, Workers(0))
        if basis is None and cohorts is None:
            return None
        return PublicPostprocessing(settings, run.settings.training.rounds, basis, cohorts)

    def pretrain(self, state: ServerState, workers: Workers, display: Display) -> ServerState:
        """Return the state after any public rounds that come before the first private one."""
        if self._pretrain_on is None:
            return state
        return run_public_phase(
            self._run, self._pretrain_on, self._keys, self._model, state, workers, display
        )

    def _open_basis(self, state: ServerState) -> Basis | None:
        settings = self._settings
        if settings.basis is None:
            return None
        basis = Basis(Path(settings.basis), settings.basis_rank, Layout.of(state.arrays))
        has_noise = all(charge.release.noise_multiplier for charge in basis.ledger)
        if self._run.settings.privacy.epsilon and not has_noise:
            raise InputError(
                "`basis` is NOT PRIVATE, so no `epsilon` can be met. Find one on public users, or "
                "give `noise_multiplier` for a run whose ε is infinite."
            )
        return basis
