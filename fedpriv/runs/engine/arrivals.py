"""Stopping a run to which next to no update arrives. It reads no count that tells of data."""

import math

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError
from fedpriv.privacy.mechanism import Mechanism

_FEWEST_ROUNDS = 2
_NEXT_TO_NOTHING, _FAR_TOO_FEW = 0.02, 0.25  # shares of the expected updates


class ArrivalWatch:
    """Keeps the counts since the run was started or resumed."""

    def __init__(self, mechanism: Mechanism, users_per_round: float) -> None:
        self._expected, response = users_per_round, mechanism.noise_response()
        # Between the noise of two rounds that are 0, 1, ... apart, for fresh noise of size 1.
        self._covariances = np.correlate(response, response, "full")[len(response) - 1 :]
        self._counts: list[float] = []
        self._fresh_variances: list[float] = []
        self._uploads: list[int | None] = []

    def add(self, count: int, noise_std: float, uploads: int | None = None) -> float:
        """Take in a round's count, and return its standard error, given that of its fresh noise.

        With a helper, the number of masked `uploads` is known too.
        """
        self._uploads.append(uploads)
        self._counts.append(count)
        self._fresh_variances.append(noise_std**2)
        return math.sqrt(self._covariances[0]) * noise_std

    def errors_of_totals(self) -> NDArray[np.float64]:
        """Return the standard error of the total of the latest count, the latest two, and so on.

        Correlated noise largely cancels in such a total. Its fresh noise has one size throughout.
        """
        rounds = len(self._counts)
        covariances = np.pad(self._covariances, (0, rounds))[:rounds]
        # Each further round adds its own variance, and twice its covariance with each of the rest.
        added = 2 * np.cumsum(covariances) - self._covariances[0]
        return np.asarray(np.sqrt(np.cumsum(added * self._fresh_variances[::-1])))

    def require_updates(self) -> None:
        """Raise if some latest rounds' total may well be nothing, and is surely far too few."""
        if self._uploads[-_FEWEST_ROUNDS:] == [0] * _FEWEST_ROUNDS:
            raise InputError(
                f"The run has stopped, since the helper admitted no upload in {_FEWEST_ROUNDS} "
                "rounds. Check the devices' logs, the helper's and the `deadline`, and then "
                "continue with `resume`. `keep_going` turns this check off."
            )
        totals, errors = np.cumsum(self._counts[::-1]), self.errors_of_totals()
        rounds = np.arange(1, len(totals) + 1)
        expected = self._expected * rounds
        # Sampling alone leaves a small cohort empty now and then, and every round tests anew.
        is_far_too_few = totals + 5 * np.sqrt(errors**2 + expected / 16) < _FAR_TOO_FEW * expected
        may_be_nothing = totals <= np.maximum(2 * errors, _NEXT_TO_NOTHING * expected)
        if (found := is_far_too_few & may_be_nothing & (rounds >= _FEWEST_ROUNDS)).any():
            last = int(np.argmax(found))
            is_masked = self._uploads[-1] is not None
            limits = "`deadline` and `training_seconds`" if is_masked else "`deadline`"
            raise InputError(
                "The run has stopped, since it is learning nothing: about "
                f"{max(totals[last], 0):,.0f} of {expected[last]:,.0f} expected updates arrived in "
                f"its last {last + 1} rounds. Check the devices' logs, their policies and the "
                f"{limits}, and then continue with `resume`. "
                "`keep_going` turns this check off. If the run ends here, quote the ε that was "
                "planned for its last round, since its own results have stopped it."
            )
