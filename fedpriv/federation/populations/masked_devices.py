"""Enrolled devices whose updates the server never sees, and its dealings with their helper."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from flwr.app import Message, RecordDict

from fedpriv.errors import InputError, warn
from fedpriv.federation import wire
from fedpriv.federation.populations.devices import Announce, Devices
from fedpriv.federation.populations.population import OpenRound
from fedpriv.privacy.mechanism import Candidates, Mechanism, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.release import Charger
from fedpriv.privacy.secure_aggregation.description import Description, RefusedError
from fedpriv.privacy.secure_aggregation.helper import EndedError, Progress
from fedpriv.privacy.secure_aggregation.server import MaskedRound
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.recipe import Recipe

_DESCRIPTION = "description"  # its name among the mechanism's secrets, whose history it shares
_MOST_RESTARTS = 3  # of the helper, while one step closes


class HelperApi(Protocol):
    """The requests of `secure_aggregation.helper.Helper`. Nothing that it answers is trusted."""

    def begin(self, proposal: bytes) -> bytes: ...

    def progress(self, digest: bytes) -> Progress: ...

    def admit(self, digest: bytes, step: int, device: bytes, sealed: bytes) -> None: ...

    def close(self, digest: bytes, step: int, at_least: int = 0) -> bytes: ...


@dataclass(frozen=True, kw_only=True)
class Masking:
    """What a run with a helper needs beyond any other."""

    helper: HelperApi
    helper_key: bytes  # its public key, which the greeting names
    device_key: Callable[[int], bytes]  # the canonical spelling of an enrolled device's key
    training_seconds: float


class MaskedDevices(Devices):
    """Keeps the helper's mechanism in step with the server's, so that the two ledgers agree."""

    _round: MaskedRound  # the latest

    def __init__(
        self,
        roster: Callable[[], Iterable[int]],
        recipe: Recipe,
        task: str,
        hooks: Hooks,
        announce: Announce,
        masking: Masking,
    ) -> None:
        super().__init__(roster, recipe, task, hooks, announce)
        self._masking, self._helper = masking, masking.helper
        self._description: Description | None = None

    def require_all_charged(self, steps: Mapping[str, int]) -> None:
        """Refuse a ledger that has fewer steps of a mechanism than the helper has answered."""
        for digest, charged in steps.items():
            with suppress(EndedError):
                # The server always charges first, so only a restored ledger can be behind.
                if self._helper.progress(bytes.fromhex(digest)).step > charged:
                    raise InputError(
                        "The helper has answered more rounds than this run's ledger lists, so the "
                        "run's folder is an older copy and its ε is too low. Continue the latest "
                        "copy."
                    )

    def continue_mechanism(self, secrets: Secrets) -> bool:
        """Take up the helper's side of an earlier history, and say whether that is possible."""
        if _DESCRIPTION not in secrets.arrays:
            return secrets.step == 0
        description = Description.parse(secrets.arrays[_DESCRIPTION].tobytes())
        try:
            self._helper.progress(description.digest)
        except EndedError:
            warn(
                "The helper cannot continue this run's mechanism, so both servers begin another. "
                "That costs more privacy, or with `epsilon` some rounds."
            )
            return False
        self._description = description
        return True

    def propose(self, proposal: Description) -> None:
        """Have the helper begin a mechanism, unless one is continued. It may refuse."""
        if self._description is None:
            self._description = replace(proposal, nonce=self._helper.begin(proposal.to_bytes()))

    def begin_round(
        self,
        mechanism: Mechanism,
        parameters: RoundParameters,
        charge: Charger,
        candidates: Candidates,
        sizes: Sequence[int],
        secrets: Secrets,
    ) -> MaskedRound:
        """Charge a round, once the helper is ready to answer it."""
        if (description := self._description) is None:
            raise RuntimeError("No mechanism has been proposed to the helper.")
        # A round that was lost in a crash is paid for here, and the helper must pass it too.
        for lost in range(self._helper.progress(description.digest).step, secrets.step):
            self._helper.close(description.digest, lost)
        progress = self._helper.progress(description.digest)
        if progress.step != secrets.step or not progress.can_close:
            raise InputError(
                "The helper is not ready for the next round, which was not charged. Its operator "
                "can check its cap and its disk; then continue with `resume`."
            )
        if secrets.step == 0:  # the ledger then names the helper's side, even without the secrets
            secrets.id = description.digest.hex()
        secrets.arrays[_DESCRIPTION] = np.frombuffer(description.to_bytes(), np.uint8)
        self._round = MaskedRound(
            description, mechanism, parameters, charge, candidates, sizes, secrets
        )
        return self._round

    def collect(self, opened: OpenRound, replies: Iterable[Message]) -> None:
        """Forward each sealed seed as it arrives, and then fetch the helper's answer."""
        masked = self._round
        for user, content in self._first_replies(replies):
            try:
                device, upload = self._masking.device_key(user), wire.read_upload(content)
            except Exception:
                continue
            masked.add(device, upload, self._is_admitted)
        masked.accept(self._answer())

    def _answer(self) -> bytes:
        """Close the step. A helper that has restarted refuses until it has the seeds again."""
        masked = self._round
        close = partial(
            self._helper.close, masked.description.digest, masked.step, len(masked.admitted)
        )
        for _ in range(_MOST_RESTARTS):
            try:
                return close()
            except RefusedError:
                for device, sealed in masked.admitted.items():
                    self._is_admitted(device, sealed)
        return close()

    def _instruction(self, opened: OpenRound) -> RecordDict:
        content, masked = super()._instruction(opened), self._round
        request = wire.MaskRequest(
            description=masked.description,
            step=masked.step,
            arrivals=masked.arrivals,
            training_seconds=self._masking.training_seconds,
        )
        wire.ask_for_masks(content, request)
        return content

    def _is_admitted(self, device: bytes, sealed: bytes) -> bool:
        try:
            self._helper.admit(self._round.description.digest, self._round.step, device, sealed)
        except EndedError:
            raise
        except RefusedError:
            return False
        return True
