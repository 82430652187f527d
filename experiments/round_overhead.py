"""Time everything in a round but local training: python -m experiments.round_overhead

The paper's model goes through Ray, noise, accounting, the ledger and the checkpoint, with a
trainer that does no work. The late rounds continue a ledger that already has 20,000 charges.
"""

import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

import fedpriv
from experiments import workload
from fedpriv.accounting.charge import Charge
from fedpriv.nextword.task import LstmTask
from fedpriv.privacy.clipping import Update
from fedpriv.runs.store.folder import RunFolder
from fedpriv.training.recipe import Recipe, Trainer

USERS, USERS_PER_ROUND, ROUNDS, EARLIER_CHARGES = 763_430, 8, 40, 20_000


class Idle:
    backend = "idle"

    def key(self, user: int) -> int:
        return user

    def examples(self, user: int) -> int:
        return 1

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        return start[:0]  # of the wrong shape, so that not even clipping is timed


class IdleTask(fedpriv.Task):
    """Notes when each round's model is ready."""

    def __init__(self) -> None:
        super().__init__(workload.new_model, range(USERS), lambda net, batch: batch)
        self.ends: list[float] = []

    def trainer(self, model: nn.Module, backend: str = "auto", device: str = "cpu") -> Trainer:
        return Idle()

    def constrain(self, arrays: dict[str, NDArray[np.float32]]) -> None:
        LstmTask.constrain(self, arrays)  # type: ignore[arg-type]
        self.ends.append(time.perf_counter())


def round_times(out: Path, **settings: Any) -> NDArray[np.float64]:
    """Return the seconds that each round takes, once the workers and the accountant are ready."""
    task = IdleTask()
    with warnings.catch_warnings(action="ignore"):  # that these users' updates are empty
        fedpriv.simulate(
            task,
            rounds=ROUNDS,
            users_per_round=USERS_PER_ROUND,
            noise_multiplier=1,
            delta=1e-9,
            eval_every=ROUNDS,
            out=out,
            quiet=True,
            **settings,
        )
    return np.diff(task.ends[1:])


def measure(label: str, out: Path, init: Path | None) -> None:
    seconds = round_times(out, init=init)
    print(f"{label}: median {np.median(seconds):.3f} s, mean {seconds.mean():.3f} s a round")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        first = RunFolder(Path(scratch, "first"))
        measure(f"rounds 3 to {ROUNDS}", first.path, None)
        ledger = first.existing_ledger()
        release = next(iter(ledger)).release
        ledger.include(Charge(str(number), "", release) for number in range(EARLIER_CHARGES))
        measure(f"after {EARLIER_CHARGES:,} charges", Path(scratch, "late"), first.path)


if __name__ == "__main__":
    main()
