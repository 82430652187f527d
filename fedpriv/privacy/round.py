"""One private round: charge, choose a cohort, clip, average, add noise."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedpriv.privacy.clipping import ClippedSum, Update
from fedpriv.privacy.mechanism import Candidates, Mechanism, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.release import Charger, Release
from fedpriv.privacy.round_noise import Correlate, draw_noise


class Round:
    """One round of a mechanism. Creating it pays for it, and it yields one noised average.

    `cohort` holds positions among the candidates.
    It moves `secrets` on by a step, and the caller stores them before the cohort is contacted.

    Assumes: only users in `cohort` are added to `sum`, and `cohort` and `sum` stay secret.
    Guarantees: `finish`, `next_parameters` and `noised_updates` together cost no more than
    `release`, under the mechanism's neighbouring relation.
    """

    def __init__(
        self,
        mechanism: Mechanism,
        parameters: RoundParameters,
        charge: Charger,
        candidates: Candidates,
        sizes: Sequence[int],
        secrets: Secrets,
    ) -> None:
        self.mechanism, self.parameters = mechanism, parameters
        if parameters.exact_noise and not mechanism.independent_rounds:
            raise RuntimeError(f"The noise of {mechanism.title} cannot be exact.")
        self.release = mechanism.release(parameters, secrets)
        _require_own_release(mechanism, self.release, parameters, secrets.step)
        # The streams follow the charge, not the round number: a seeded round that is repeated
        # after a crash gets a fresh cohort and fresh noise too.
        index = charge(self.release)
        cohort_stream = parameters.randomness.stream("cohort", index)
        local_stream = parameters.randomness.stream("local", index)
        noise_stream = parameters.randomness.stream("noise", index)

        self.cohort = mechanism.choose_cohort(parameters, candidates, secrets, cohort_stream)
        _require_each_once(self.cohort, candidates.count)
        self.local_seed = int(local_stream.words(1)[0]) >> 1  # safe to show to users
        self.sum = ClippedSum(parameters.clipping, sizes)
        self.next_parameters = parameters  # `finish` may adapt their clip norm
        self.noised_updates: int | None = None  # `finish` counts them, if the parameters ask it to
        self.is_spoilt = False  # `finish` may find a noised sum that no clipped updates could make

        # Adaptive clipping's count has noise of its own.
        self._count_stream = noise_stream.fork() if parameters.tracker else noise_stream
        self._draw_noise(
            sum(sizes), lambda fresh: mechanism.correlate(fresh, secrets), noise_stream
        )
        secrets.step += 1
        self._finished = False

    def finish(self) -> Update:
        """Return the noised average update, however few users took part."""
        if self._finished:
            raise RuntimeError("This round has released its average; another needs a new charge.")
        self._finished = True
        parameters = self.parameters
        if parameters.tracker is not None:
            clip_norm = parameters.tracker.next_clip_norm(
                parameters.clipping.clip_norm, self.sum.votes, self._count_stream
            )
            self.next_parameters = parameters.with_clip_norm(clip_norm)
        divisor = parameters.estimator.denominator(parameters.sampling_rate, self.sum.weight)
        average, self.noised_updates = self._noised_average(divisor)
        return average

    @property
    def known_uploads(self) -> int | None:
        """The exact number of uploads, in a round where that depends on nobody's data."""
        return None

    def nonprivate_diagnostics(self) -> dict[str, int | float]:
        """Return exact facts about the cohort, which no ε covers."""
        return {
            "nonprivate_cohort": len(self.cohort),
            "nonprivate_usable_updates": self.sum.nonprivate_users,
            "nonprivate_clipped_updates": self.sum.nonprivate_clipped_users,
            "nonprivate_sum_norm": float(np.linalg.norm(self.sum.total)),
        }

    def _draw_noise(self, size: int, correlate: Correlate, stream: Stream) -> None:
        self._noise = draw_noise(self.parameters, size, correlate, stream)

    def _noised_average(self, divisor: float) -> tuple[Update, int | None]:
        return self._noise.add(self.sum, divisor)


# Charges a round, as `Round` itself does.
BeginRound = Callable[
    [Mechanism, RoundParameters, Charger, Candidates, Sequence[int], Secrets], Round
]


def _require_own_release(
    mechanism: Mechanism, release: Release, parameters: RoundParameters, step: int
) -> None:
    """Refuse a charge that is not what the mechanism's name and its planned costs say."""
    planned = mechanism.round_costs(parameters.sampling_rate, parameters.noise_multiplier, step, 1)
    charged = {release.cost: 1} if release.sampling_rate else {}
    if release.mechanism != mechanism.name or planned != charged:
        raise RuntimeError(f"The release of {mechanism.title} differs from its own costs.")


def _require_each_once(cohort: NDArray[np.intp], candidates: int) -> None:
    """Refuse a cohort in which a user would count twice."""
    edges = np.concatenate([[-1], cohort, [candidates]])
    if not (np.diff(edges) > 0).all():
        raise RuntimeError("A cohort must be distinct, ascending positions among the candidates.")
