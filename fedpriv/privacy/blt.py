"""DP-FTRL with buffered linear Toeplitz noise (McMahan, Xu and Zhang 2024). It needs no sampling.

The rounds' sums N are released as N + C^-1 g, for independent Gaussians g and the lower-triangular
Toeplitz matrix C with c_0 = 1 and c_i = sum_j SCALES_j * DECAYS_j^(i - 1). That is a function of
C N + g, a single Gaussian mechanism. Two data sets are neighbours here when one user's updates are
replaced by zeros. The paper's b is `min_separation`, and its k is `max_participations`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import require_count, require_number
from fedpriv.privacy.noise import gaussian_noise
from fedpriv.privacy.randomness import Stream
from fedpriv.privacy.round import Charger, Round, RoundParameters

# The paper's parameters. They make c non-negative and non-increasing, as `influence` needs.
DECAYS = np.array([0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778])
SCALES = np.array(
    [0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734]
)
MOST_ROUNDS = 10**6


@dataclass(frozen=True, kw_only=True)
class Limits:
    """A user takes part at most `max_participations` times, `min_separation` rounds apart."""

    min_separation: int
    max_participations: int

    def __post_init__(self) -> None:
        require_count("min_separation", self.min_separation)
        require_count("max_participations", self.max_participations)

    @classmethod
    def choose(
        cls, users: int, cohort: float, rounds: int, separation: int | None, most: int | None
    ) -> "Limits":
        """Fill in what is None with the tightest limits that can still fill every cohort."""
        if separation is None:
            separation = max(users // math.ceil(cohort), 1)
        require_count("min_separation", separation)
        most = max(-(-rounds // separation), 1) if most is None else most
        return cls(min_separation=separation, max_participations=most)

    def filled_share(self, users: int, cohort: float, rounds: int) -> float:
        """Return the largest share of a run's places that so many users can fill."""
        turns = min(self.max_participations, math.ceil(rounds / self.min_separation))
        return min(users * turns / (cohort * rounds), 1.0) if rounds else 1.0

    def allow(self, count: NDArray[np.int64], gap: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Say who may take part, from how often they have and how many rounds ago they last did."""
        rested = (count < self.max_participations) & (gap >= self.min_separation)
        return np.asarray((count == 0) | rested)

    def influence(self, first: int, rounds: int) -> NDArray[np.float64]:
        """Return m_t = sum over j < k of c_(t - j b), for so many steps t from `first`.

        Assumes: the limits hold, and updates have norm at most 1.
        Guarantees: one user moves the first T rows of C N by at most sqrt(sum of m_t^2 for t < T),
        which they reach by taking part as early and as often as they may.
        """
        require_number("rounds", first + rounds, zero=True, most=MOST_ROUNDS)
        steps = np.arange(first, first + rounds)[:, None]
        period, most = self.min_separation, self.max_participations
        earlier = np.minimum((steps - 1) // period + 1, most)  # participations before step t
        rate = np.log(DECAYS)
        latest = np.exp(rate * np.where(earlier, steps - 1 - (earlier - 1) * period, 0))
        echoes = SCALES * latest * np.expm1(rate * earlier * period) / np.expm1(rate * period)
        now = (steps % period == 0) & (steps // period < most)
        return np.asarray(echoes.sum(axis=1) + now[:, 0])

    def most_influence(self, step: int) -> float:
        """Return the most that one user can move one row of C N: by taking part as late as may be.

        Their turns are then 0, b, 2b, ... steps before it, as at the step of an early user's turn.
        """
        turns = min(step // self.min_separation + 1, self.max_participations)
        return float(self.influence((turns - 1) * self.min_separation, 1)[0])

    def sensitivity(self, rounds: int) -> float:
        """Return how far one user can move the whole run's C N, in clip norms."""
        return float(np.linalg.norm(self.influence(0, rounds)))


@dataclass(kw_only=True)
class History:
    """One mechanism's secrets. The buffers undo its noise, and the records name its cohorts."""

    id: str
    step: int = 0
    buffers: NDArray[np.float64] = field(default_factory=lambda: np.zeros((len(DECAYS), 1)))
    keys: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))  # ascending
    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    last_steps: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))

    def recruit(
        self, keys: NDArray[np.uint64], size: int, limits: Limits, stream: Stream
    ) -> NDArray[np.intp]:
        """Record a random `size` of the candidates that the limits allow, and return which."""
        if len(new := np.setdiff1d(keys, self.keys)):
            places = np.searchsorted(self.keys, new)
            self.keys = np.insert(self.keys, places, new)
            self.counts = np.insert(self.counts, places, 0)
            self.last_steps = np.insert(self.last_steps, places, 0)
        rows = np.searchsorted(self.keys, keys)
        allowed = np.flatnonzero(limits.allow(self.counts[rows], self.step - self.last_steps[rows]))
        chosen = np.sort(allowed[np.argsort(stream.words(len(allowed)))[:size]])
        self.counts[rows[chosen]] += 1
        self.last_steps[rows[chosen]] = self.step
        return chosen

    def correlate(self, fresh: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return this step's row of C^-1 g, given its row of g, and move to the next step."""
        noise: NDArray[np.float64] = fresh - SCALES @ self.buffers
        self.buffers = DECAYS[:, None] * self.buffers + noise
        self.step += 1
        return noise


class BltRound(Round):
    """One step of DP-FTRL. `cohort` holds positions among the candidates.

    Assumes: the mechanism is the same at every step, with a fixed denominator; who is a candidate
    does not depend on anyone's data; and `history` is stored before the cohort is contacted.
    Guarantees: step t is charged as an unsampled Gaussian with multiplier z / m_t, so the first T
    charges compose to the privacy of the first T rounds, even for someone who knows the cohorts.
    """

    def __init__(
        self,
        mechanism: RoundParameters,
        charge: Charger,
        sizes: Sequence[int],
        *,
        limits: Limits,
        history: History,
        candidates: NDArray[np.uint64],
        size: int,
        store: Callable[[History], None],
    ) -> None:
        noise = float(mechanism.noise_multiplier)
        release = replace(
            mechanism.release,
            sampling_rate=1.0,
            noise_multiplier=noise / float(limits.influence(history.step, 1)[0]),
            ftrl={"id": history.id, "step": history.step, "noise_multiplier": noise}
            | asdict(limits),
        )
        super().__init__(mechanism, lambda _: charge(release), 0, sizes)
        self.release = release
        self.cohort = history.recruit(candidates, size, limits, self._sampling)
        fresh = gaussian_noise(sum(sizes), mechanism.noise_std, self._noise)
        self._correlated = history.correlate(fresh)
        store(history)

    def _draw_noise(self, size: int) -> NDArray[np.float64]:
        return self._correlated
