"""Three rounds on the GPUs of test_cluster.py's cluster, from a program that connects by itself.

Two machines have two workers each, and the tree is narrowed so that sums cross machines:
worker 1 adds those of worker 3 beside it and of worker 2, who adds that of worker 4.
"""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import ray

from fedpriv.federation import tree
from fedpriv.federation.populations.hosted_users import HostedUsers
from fedpriv.federation.workers import ray_grid
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.training.recipe import Recipe
from tests.serving import serve_round

ADDRESS, FOLDER = sys.argv[1], Path(sys.argv[2])
USERS, SIZE = 4, 20_000  # so large that a sum stays on its machine until it is fetched


class Saboteur:
    """User i moves coordinate i, on worker i + 1. The model's value is the round's number."""

    backend = "test"

    def key(self, user):
        return user

    def examples(self, user):
        return 1

    def update(self, start, user, recipe, rng):
        if not ray.get_gpu_ids() or "MALLOC_TRIM_THRESHOLD_" not in os.environ:
            raise ValueError("this worker has no GPU, or is not tuned")
        number, tally = int(start[0]), FOLDER / f"trained-{int(start[0])}-{user}"
        with tally.open("a") as file:
            file.write("x")
        if (number, user, tally.read_text()) == (2, 1, "x"):
            die_after_adding_a_childs_sum()
        if (number, user, tally.read_text()) == (3, 0, "x"):
            kill_the_other_machine_once_its_sum_is_ready()
        return np.eye(1, SIZE, user)[0] / 2


def die_after_adding_a_childs_sum():
    merge = ClippedSum.merge
    ClippedSum.merge = lambda *both: (merge(*both), os._exit(1))


def kill_the_other_machine_once_its_sum_is_ready():
    name, machine = json.loads((FOLDER / "other.json").read_text())
    ray.get(ray.get_actor(name).failure.remote())  # which queues behind this worker's own call
    (FOLDER / f"kill-{machine}").touch()
    while not (FOLDER / f"killed-{machine}").exists():
        time.sleep(0.05)


def main():
    ray.init(address=ADDRESS, log_to_driver=False)
    tree.FAN_IN = 1
    sent, exchange = [], ray_grid.exchange
    ray_grid.exchange = lambda *a: sent.append(len(a[0])) or exchange(*a)
    steps = {"client_lr": 1, "batch_size": None, "local_epochs": 1, "single_step": False}
    recipe = Recipe(**steps, clipping=Clipping(1.0), clip_every_batch=False)
    population = HostedUsers(USERS, lambda user: USERS - user, recipe)
    facts = {"counted": [], "trained": []}
    with Workers(None, "cuda") as workers:
        grid = workers.grid(Saboteur())
        facts["workers on each machine"] = list(Counter(grid.machines().values()).values())
        for number in (1, 2, 3):
            if number == 3:  # worker 4 has taken the dead worker's place, and a new one its own
                other = [ray_grid.worker_name(grid._name, 4), grid.machines()[4]]
                (FOLDER / "other.json").write_text(json.dumps(other))
                population = HostedUsers(USERS, [4, 2, 3, 1].__getitem__, recipe)
            start = {"w": np.full(SIZE, number, np.float32)}
            moved = serve_round(population, grid, start, users=USERS).arrays["w"] - number
            tallies = [FOLDER / f"trained-{number}-{user}" for user in range(USERS)]
            facts["counted"].append((2 * USERS * moved[:USERS]).tolist())
            facts["trained"].append([len(tally.read_text()) for tally in tallies])
    facts |= {"most sums for the server": max(sent), "still connected": ray.is_initialized()}
    (FOLDER / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main()
