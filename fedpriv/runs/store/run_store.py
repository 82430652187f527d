"""Everything that a run keeps, in memory or in its folder. Nothing else changes a manifest."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from enum import Enum, auto
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import replace_file, reserved_space
from fedpriv.federation.optimizers import BUILT_IN, ServerOptimizer
from fedpriv.federation.secret_store import SecretStore
from fedpriv.federation.state import ServerState
from fedpriv.privacy.mechanism import Mechanism, Secrets
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.documents import to_json, write_json
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.identity import RunIdentity, changed_model, file_sha256, read_summary
from fedpriv.runs.store.manifest import Manifest, Software
from fedpriv.runs.store.records import append_record, read_records, write_records
from fedpriv.runs.store.secrets import SecretFile
from fedpriv.runs.store.shared_ledger import open_shared_ledger

if TYPE_CHECKING:
    from torch import nn


class Status(Enum):
    """How far a run has come."""

    NEW = auto()  # it has no constants and no checkpoint yet
    STARTED = auto()
    FINISHED = auto()  # its summary is written


class RunStore:
    """A run that writes no files."""

    folder: RunFolder | None = None
    checkpoint: Checkpoint  # the latest, once the run has started

    def __init__(self, settings: Settings, manifest: Manifest) -> None:
        self.settings, self._manifest = settings, manifest
        # The settings that had other values in the run that `init` names, and are now defaults.
        self.reverted_settings: list[str] = []
        self.history: list[dict[str, Any]] = []  # a record for each stored round

    @property
    def manifest(self) -> Manifest:
        """What the run is, as far as that is known yet."""
        return self._manifest

    @property
    def status(self) -> Status:
        """How far the run has come."""
        return Status.NEW if self.manifest.resolved is None else Status.STARTED

    @cached_property
    def ledger(self) -> Ledger:
        """The run's own ledger. It charges the shared one first, if the settings name one."""
        ledger = self._own_ledger()
        if self.settings.privacy.ledger is not None:
            ledger.share_with(open_shared_ledger(self.settings.privacy, ledger), self.manifest.id)
        return ledger

    def charged_rounds(self) -> int:
        """Return how many rounds the run has paid for, those lost in a crash included."""
        return sum(c.run == self.manifest.id and c.release.kind == "round" for c in self.ledger)

    def charged_steps(self) -> Counter[str]:
        """Return how many steps the run has paid for, by the id of their mechanism's history."""
        histories = (c.release.history for c in self.ledger if c.run == self.manifest.id)
        return Counter(history[0] for history in histories if history is not None)

    def record(self, **facts: Any) -> None:
        """Change fields of the manifest. They last once `save_manifest` or `start` is called."""
        self._manifest = replace(self._manifest, **facts)

    def add_caveat(self, code: str) -> None:
        """Add a caveat to the run, and so to all of its charges from now on."""
        if code not in self.manifest.caveats:
            self.record(caveats=sorted([*self.manifest.caveats, code]))
            if self.status is not Status.NEW:
                self.save_manifest()

    def save_manifest(self) -> None:
        """Make the manifest last."""

    def keep_new_paths(self) -> None:
        """Store the paths of a run that has moved. Call this once they have proved right."""

    def secret_store(
        self, mechanism: Mechanism, folder: Path, order: Callable[[], str]
    ) -> SecretStore:
        """Return where the mechanism's secrets stay; on disk they go into `folder`.

        `order` gives a digest that changes if the users' keys may have.
        """
        return SecretStore(Secrets(id=self.manifest.id))

    def start(self, model: "nn.Module", state: ServerState, resolved: dict[str, Any]) -> None:
        """Store what resuming needs, and then the constants that mark the run as started."""
        self.checkpoint = self._as_checkpoint(state, None)
        self._write_start(model)
        self.record(resolved=resolved, software=[Software.running()])
        self.save_manifest()

    def resume(self, model: "nn.Module") -> None:
        """Read back the checkpoint and the history of a started run, and restore the model."""

    def room_for_round(self) -> AbstractContextManager[None]:
        """Hold the space that the next round's files need, or raise OSError."""
        return nullcontext()

    def save_round(
        self, state: ServerState, record: Mapping[str, Any], model: "nn.Module | None"
    ) -> None:
        """Make a round the latest. `model` has its weights, if the round was evaluated."""
        line = json.loads(to_json(record))  # as it will be read back
        self._note_software(state.round)
        self.checkpoint = self._as_checkpoint(state, line)
        self._write_round(line, model)
        self.history.append(line)

    def save_diagnostics(self, record: Mapping[str, Any]) -> None:
        """Keep a round's exact, non-private statistics, if there is a folder for them."""

    def save_late_scores(self, scores: Mapping[str, float]) -> None:
        """Add scores to the last stored round, whose evaluation was not due at the time."""
        if self.history:
            self.history[-1] |= json.loads(to_json(scores))

    def identity(self, model: "nn.Module") -> RunIdentity:
        """Return what traces this model, as `finish` will store it, back to the run."""
        from fedpriv.runs.store.model_file import model_sha256

        return RunIdentity.of(self.manifest, model_sha256(model), self.checkpoint.coordinates)

    def finish(
        self, model: "nn.Module", summary: Mapping[str, Any], plot: Callable[[], bytes]
    ) -> None:
        """Store the results. `plot` is called only if there is a folder to put it in."""

    def _note_software(self, number: int) -> None:
        """Record that other code than before has trained this round, if so."""
        known, now = self.manifest.software or [Software()], Software.running(number)
        if replace(known[-1], first_round=number) != now:
            self.record(software=[*(each for each in known if each.first_round < number), now])
            self.save_manifest()

    def _as_checkpoint(self, state: ServerState, record: dict[str, Any] | None) -> Checkpoint:
        values = {part.name: getattr(state, part.name) for part in fields(ServerState)}
        return Checkpoint(**values, charges=len(self.ledger), record=record)

    def _own_ledger(self) -> Ledger:
        return Ledger()

    def _write_start(self, model: "nn.Module") -> None:
        pass

    def _write_round(self, line: dict[str, Any], model: "nn.Module | None") -> None:
        pass


class ReadOnlyStore(RunStore):
    """A started run whose data are opened again. It changes no file, and joins no shared ledger."""

    folder: RunFolder

    def __init__(self, manifest: Manifest, folder: RunFolder) -> None:
        super().__init__(manifest.run_settings, manifest)
        self.folder, self.ledger = folder, Ledger()
        self.ledger.include(folder.existing_ledger())


class FolderStore(RunStore):
    """A run in a folder that the caller has claimed. A crash at any point leaves it resumable."""

    folder: RunFolder

    def __init__(self, settings: Settings, manifest: Manifest, folder: RunFolder) -> None:
        super().__init__(settings, manifest)
        self.folder = folder

    @property
    def status(self) -> Status:
        return Status.FINISHED if self.folder.summary.exists() else super().status

    def save_manifest(self) -> None:
        self.folder.write_manifest(self.manifest)

    def keep_new_paths(self) -> None:
        if self.folder.read_manifest().settings != self.manifest.settings:
            self.save_manifest()

    def secret_store(
        self, mechanism: Mechanism, folder: Path, order: Callable[[], str]
    ) -> SecretStore:
        if not mechanism.keeps_secrets:
            return super().secret_store(mechanism, folder, order)
        return SecretFile(folder, mechanism.name, self.manifest.id, self.ledger, order())

    def resume(self, model: "nn.Module") -> None:
        from fedpriv.runs.store.model_file import model_sha256, restore_model

        checkpoint = Checkpoint.load(self.folder.checkpoint)
        # An older checkpoint may have been restored. The rounds logged after it were released too.
        later = max(self.folder.logged_rounds() - checkpoint.round, 0)
        self.folder.require_charges(self.ledger, checkpoint.charges + later)
        restore_model(self.folder.model, checkpoint.arrays, model)
        # Finishing again must not vouch for frozen weights that were changed since.
        recorded = read_summary(self.folder).get("model_sha256")
        if recorded not in (None, file_sha256(self.folder.model), model_sha256(model)):
            raise changed_model(self.folder, recorded)
        logged = read_records(self.folder.metrics)
        self.checkpoint = checkpoint
        self.history = [line for line in logged if line["round"] < checkpoint.round]
        if checkpoint.record is not None:
            self.history.append(checkpoint.record)
        write_records(self.folder.metrics, self.history)
        self._keep_snapshot()  # in case the run was killed just before it did

    def room_for_round(self) -> AbstractContextManager[None]:
        training, size = self.settings.training, self.folder.checkpoint.stat().st_size
        if not self.checkpoint.optimizer:  # the first round adds the optimiser's state
            optimizer = BUILT_IN.get(training.server_optimizer, ServerOptimizer)
            size += 8 * optimizer.state_vectors * self.checkpoint.coordinates
        if training.snapshot_every:
            size *= 2
        return reserved_space(self.folder.path, size + self.folder.model.stat().st_size)

    def save_diagnostics(self, record: Mapping[str, Any]) -> None:
        append_record(self.folder.diagnostics, record)

    def save_late_scores(self, scores: Mapping[str, float]) -> None:
        super().save_late_scores(scores)
        if self.history:
            self.checkpoint = replace(self.checkpoint, record=self.history[-1])
            self.checkpoint.save(self.folder.checkpoint)
            write_records(self.folder.metrics, self.history)

    def finish(
        self, model: "nn.Module", summary: Mapping[str, Any], plot: Callable[[], bytes]
    ) -> None:
        self._save_model(model)
        write_json(self.folder.summary, summary)
        replace_file(self.folder.plot, plot())

    def _own_ledger(self) -> Ledger:
        if self.status is Status.NEW:
            return Ledger(self.folder.ledger)
        return self.folder.existing_ledger()

    def _write_start(self, model: "nn.Module") -> None:
        self._save_model(model)
        self.checkpoint.save(self.folder.checkpoint)
        write_records(self.folder.metrics, [])

    def _write_round(self, line: dict[str, Any], model: "nn.Module | None") -> None:
        self.checkpoint.save(self.folder.checkpoint)
        append_record(self.folder.metrics, line)
        if model is not None:
            self._save_model(model)
        self._keep_snapshot()

    def _save_model(self, model: "nn.Module") -> None:
        # Torch takes seconds to load, and a run is opened, or refused, without it.
        from fedpriv.runs.store.model_file import save_model

        save_model(self.folder.model, model)

    def _keep_snapshot(self) -> None:
        every, number = self.settings.training.snapshot_every, self.checkpoint.round
        if every and number > 0 and number % every == 0:
            self.folder.snapshots.mkdir(exist_ok=True)
            self.checkpoint.save(self.folder.snapshot(number))
