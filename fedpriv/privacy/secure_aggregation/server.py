"""The server's part: a round whose sum it cannot read until both noises are in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fedpriv.privacy.clipping import Update
from fedpriv.privacy.mechanism import Candidates, Mechanism, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.release import Charger
from fedpriv.privacy.round import Round
from fedpriv.privacy.round_noise import Correlate
from fedpriv.privacy.secure_aggregation.description import (
    DEVIATIONS,
    Description,
    RefusedError,
    noise_of_both,
)
from fedpriv.privacy.secure_aggregation.device import Upload
from fedpriv.privacy.secure_aggregation.ring import (
    HEADING_BYTES,
    WORD,
    Words,
    answer_heading,
    rounded_noise,
)
from fedpriv.privacy.secure_aggregation.sealing import SEALED_BYTES


class MaskedRound(Round):
    """A round of masked uploads. Their last coordinate is the count of arrivals.

    It is charged, and its cohort is chosen within the limits, as in any round.

    Assumes: only the cohort's uploads are added, devices follow `device`, and the helper sees none.
    Guarantees: whatever the helper admits and answers, the result is a function of what it knows
    and of the admitted devices' sum with the server's noise. So it costs no more than `release`.
    """

    def __init__(
        self,
        description: Description,
        mechanism: Mechanism,
        parameters: RoundParameters,
        charge: Charger,
        candidates: Candidates,
        sizes: Sequence[int],
        secrets: Secrets,
    ) -> None:
        charged = replace(
            description,
            mechanism=mechanism,  # type: ignore[arg-type]
            noise_multiplier=parameters.noise_multiplier,
            length=sum(sizes) + 1,
        )
        if charged.digest != description.digest or parameters.arrivals is None:
            raise RuntimeError("The description differs from the round that would be charged.")
        self.description, self.step, self.arrivals = description, secrets.step, parameters.arrivals
        self.admitted: dict[bytes, bytes] = {}  # each device's sealed seed, by its key
        self._full_cohort = math.ceil(candidates.users_per_round)
        self._uploads = np.zeros(description.length, WORD)
        self._answer: Words | None = None
        self._is_answered = False
        super().__init__(mechanism, parameters, charge, candidates, sizes, secrets)

    def add(self, device: bytes, upload: Upload, admit: Callable[[bytes, bytes], bool]) -> None:
        """Forward a device's sealed seed, and add its upload only if the helper admits that."""
        lengths = (len(upload.masked), len(upload.sealed))
        is_whole = lengths == (self._uploads.nbytes, SEALED_BYTES)
        if is_whole and device not in self.admitted and admit(device, upload.sealed):
            self.admitted[device] = upload.sealed
            self._uploads += np.frombuffer(upload.masked, WORD)

    def accept(self, answer: bytes) -> None:
        """Take the step's one answer. If it is for another set of devices, the step is lost."""
        was_answered, self._is_answered = self._is_answered, True
        heading = answer_heading(self.description, self.step, self.admitted)
        is_whole = len(answer) == HEADING_BYTES + self._uploads.nbytes
        if was_answered or not (is_whole and answer.startswith(heading)):
            raise RefusedError(
                "The helper's answer is not for this round's devices, so the round was discarded. "
                "It stays charged. Ask the helper's operator whether it restarted, and continue "
                "with `resume`."
            )
        self._answer = np.frombuffer(answer, WORD, offset=HEADING_BYTES)

    @property
    def known_uploads(self) -> int:
        """The number that were admitted. A device without data uploads all the same."""
        return len(self.admitted)

    def nonprivate_diagnostics(self) -> dict[str, int | float]:
        """Return the little that the server knows exactly."""
        return {"nonprivate_cohort": len(self.cohort), "nonprivate_uploads": len(self.admitted)}

    def _draw_noise(self, size: int, correlate: Correlate, stream: Stream) -> None:
        self._own_noise = rounded_noise(self.description, correlate, stream)

    def _noised_average(self, divisor: float) -> tuple[Update, int | None]:
        if self._answer is None:
            raise RuntimeError("A masked round has no result without the helper's answer.")
        noised = self._uploads - self._answer + self._own_noise
        # Centring before the noise would let a helper's false answer read the signs of the sum.
        in_clip_norms = noised.view("<i4") / self.description.scale
        noise = noise_of_both(self.description.mechanism, self.description.noise_multiplier)
        reach = self._full_cohort + noise * (math.sqrt(len(noised)) + DEVIATIONS)
        norm, count = float(np.linalg.norm(in_clip_norms)), in_clip_norms[-1] / self.arrivals.share
        self.is_spoilt = norm > reach  # as one false upload can make it, or a false answer
        factor = reach / max(norm, reach) * self.parameters.clipping.clip_norm / divisor
        return (in_clip_norms[:-1] * factor).astype(np.float32), 0 if self.is_spoilt else round(
            count
        )
