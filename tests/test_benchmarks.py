"""The configurations of the field's benchmarks, which need no network to be checked."""

from pathlib import Path

import pytest

from fedpriv.runs.config.layers import gather
from fedpriv.runs.tasks.defaults import complete

BENCHMARKS = Path(__file__).parents[1] / "experiments/benchmarks"
# By configuration: the rounds, the cohort, the batch size and the client's rate, as published.
PUBLISHED = {
    "mnist": (100, 10, 10, 0.03),
    "cifar10-iid": (1500, 50, 10, 0.1),
    "cifar10-dirichlet": (3000, 50, 10, 0.1),
    "cifar10-private": (3000, 50, 10, 0.1),
    "femnist": (1500, 10, 20, 0.1),
    "shakespeare": (1200, 10, 4, 0.8),
    "stackoverflow": (2000, 400, 16, 0.3),
}


@pytest.mark.parametrize("path", sorted(BENCHMARKS.glob("*.toml")), ids=lambda path: path.stem)
def test_a_benchmark_is_accepted_and_has_its_published_settings(path):
    training = complete(gather(path, {})).training
    found = (training.rounds, training.users_per_round, training.batch_size, training.client_lr)
    assert found == PUBLISHED[path.stem]


@pytest.mark.parametrize("name", sorted(PUBLISHED.keys() - {"stackoverflow"}))
def test_no_server_setting_of_a_preset_reaches_a_plain_benchmark(name):
    training = complete(gather(BENCHMARKS / f"{name}.toml", {})).training
    found = (training.server_optimizer, training.server_lr, training.server_lr_decay)
    assert found == ("plain", None, 0)
