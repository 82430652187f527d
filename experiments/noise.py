"""Time a round's noise, and one user's addition to the sum: python -m experiments.noise"""

import statistics
import timeit
from functools import partial

import numpy as np

from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round_noise import draw_noise

SIZE = 1_350_000  # about the paper's model


def add_noise(parameters: RoundParameters, summed: ClippedSum) -> None:
    draw_noise(parameters, SIZE, lambda fresh: fresh, Randomness().stream("", 0)).add(summed, 1)


def main() -> None:
    update = np.random.default_rng().standard_normal(SIZE, np.float32)
    for name in ("float", "exact"):
        parameters = RoundParameters(
            sampling_rate=0.01,
            noise_multiplier=1,
            clipping=Clipping(15),
            estimator=FixedDenominator(10_000),
            exact_noise=name == "exact",
        )
        summed = ClippedSum(parameters.clipping, [SIZE])
        jobs = {
            "a user": partial(summed.add, update, 1),
            "a round": partial(add_noise, parameters, summed),
        }
        for unit, job in jobs.items():
            seconds = statistics.median(timeit.repeat(job, number=1, repeat=9))
            print(f"{name}: {1000 * seconds:.1f} ms {unit}")


if __name__ == "__main__":
    main()
