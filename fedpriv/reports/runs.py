"""A run folder as a report reads it."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.disclosures import disclosures, privacy_facts
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.output.projected_epsilon import projected_epsilon
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.identity import RunIdentity, read_identity, read_summary
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.records import RESERVED, last_scores, read_records
from fedpriv.runs.tasks.family import TaskFamily
from fedpriv.runs.tasks.registry import family_of


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """What a run has released. Its guarantee is computed from the ledger, not taken on trust."""

    folder: RunFolder
    manifest: Manifest
    ledger: Ledger
    history: list[dict[str, Any]]
    guarantee: Guarantee
    projection: dict[str, Any] | None
    privacy: dict[str, Any]  # the guarantee again, with its relation and its caveats' codes
    notes: list[str]

    @classmethod
    def read(cls, folder: RunFolder) -> "StoredRun":
        """Read a run that has begun its rounds, finished or not."""
        manifest = folder.read_manifest()
        if manifest.pretraining:
            raise InputError(
                f"{folder.path} was trained on public data, and makes no privacy claim. Give a run "
                "that started from it; its own curves are in its curves.png."
            )
        if manifest.resolved is None:
            raise InputError(f"{folder.path} has no round yet; continue the run with `resume`.")
        settings, planned = manifest.run_settings, manifest.run_settings.training.rounds
        history = read_records(folder.metrics)
        ledger = folder.existing_ledger(folder.known_charges())
        guarantee = ledger.guarantee(manifest.constants.delta, settings.privacy.accountant)
        evaluated = any(line.keys() - set(RESERVED) for line in history)
        notes = family_of(manifest).scoring_notes(settings)
        notes += disclosures(manifest, ledger, folder, guarantee.epsilon, evaluated=evaluated)
        if len(history) < planned:
            state = "stopped at its budget" if folder.summary.exists() else "is unfinished"
            notes.insert(0, f"This run {state}, after {len(history)} of {planned} rounds.")
        return cls(
            folder=folder,
            manifest=manifest,
            ledger=ledger,
            history=history,
            guarantee=guarantee,
            projection=projected_epsilon(manifest, ledger),
            privacy=privacy_facts(manifest, ledger, folder, guarantee),
            notes=notes,
        )

    @property
    def settings(self) -> Settings:
        """What the user asked for."""
        return self.manifest.run_settings

    @property
    def constants(self) -> Constants:
        """What the run derived from that."""
        return self.manifest.constants

    @property
    def family(self) -> TaskFamily:
        """The kind of task that it trained."""
        return family_of(self.manifest)

    @property
    def rounds(self) -> int:
        """The number of rounds that were stored."""
        return int(self.history[-1]["round"]) if self.history else 0

    @property
    def scores(self) -> dict[str, float]:
        """The latest evaluation, in which a score that was not finite is NaN."""
        return last_scores(self.history)

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json. An unfinished run has none."""
        return dict(read_summary(self.folder))

    @cached_property
    def identity(self) -> RunIdentity:
        """Its id, the code that trained it and its model's hash."""
        return read_identity(self.folder, self.manifest)

    @property
    def target_epsilon(self) -> float | None:
        """Its budget: infinite without noise, and None if it was given its noise instead."""
        return math.inf if self.constants.noise_multiplier == 0 else self.settings.privacy.epsilon

    def epsilon_after(self, rounds: int) -> float:
        """Return the ε that it had spent after so many rounds, or at its end if that came first."""
        if not 0 < rounds < self.rounds:
            return self.guarantee.epsilon
        return self.curve("epsilon").get(rounds, math.inf)

    @cached_property
    def held_out_counts(self) -> HeldOutCounts | None:
        """Each scored user's share of its final accuracy, if it has finished and stored them."""
        return HeldOutCounts.read(self.folder.path)

    @property
    def scored_users(self) -> int | None:
        """The number of users that it was scored on, if that is known."""
        return None if self.per_user is None else int(self.per_user["users"])

    @property
    def per_user(self) -> dict[str, Any] | None:
        """How accuracy spreads over the held-out users, once the run has finished."""
        return self.summary.get("per_user")

    def curve(self, name: str) -> dict[int, float]:
        """Return a logged value by round, where it is finite."""
        return {line["round"]: line[name] for line in self.history if line.get(name) is not None}

    @property
    def work_per_round(self) -> float:
        """The most that a cohort of the expected size computes, in the family's `work_unit`.

        It follows from the settings alone, since the users' real amounts are private.
        """
        public, users = self.settings.public, float(self.constants.users_per_round)
        if public.mixes:
            users += public.public_users_per_round
        return self.family.work_per_user(self.settings) * users

    @property
    def public_work(self) -> float:
        """The same measure for all of the run's own public rounds, before its first private one."""
        rounds = len(read_records(RunFolder(self.folder.public_phase).metrics))
        users = rounds * self.settings.public.public_users_per_round
        return self.family.work_per_user(self.settings) * users
