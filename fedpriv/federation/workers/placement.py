"""Deciding how many workers each of a cluster's machines gets."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping


class Placement:
    """Spreads workers over the machines in proportion to their CPUs or GPUs; by default one each.

    GPUs are `reserved`: each worker takes a `share` of one, which stays as it was first set.
    """

    def __init__(self, workers: int | None, *, reserved: bool) -> None:
        self._workers, self._reserved = workers, reserved
        self._per_device = 0  # workers

    @property
    def share(self) -> float:
        """The part of a GPU that each worker reserves."""
        return 1 / self._per_device if self._per_device else 0

    def changes(
        self, sizes: Mapping[str, int], running: Mapping[int, str]
    ) -> tuple[list[int], list[str]]:
        """Return the running workers to stop, and a machine for each worker to start.

        `sizes` counts each live machine's devices. The machines take turns, so that a cohort that
        needs only the first workers is spread over all of them.
        """
        turns = sorted((i / size, machine) for machine, size in sizes.items() for i in range(size))
        slots = [machine for _, machine in turns]
        count = self._workers or len(slots)
        if self._reserved and slots:
            self._per_device = self._per_device or math.ceil(count / len(slots))
            count = min(count, self._per_device * len(slots))  # any more would never start
        wanted = list(itertools.islice(itertools.cycle(slots), count))
        room, surplus = Counter(wanted), []
        for worker, machine in running.items():
            room[machine] -= 1
            if room[machine] < 0:
                surplus.append(worker)
        missing = []
        for machine in wanted:
            room[machine] -= 1
            if room[machine] >= 0:
                missing.append(machine)
        return surplus, missing
