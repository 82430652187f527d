"""Ways in which software of this kind has failed its users, each with the right behaviour.

Tests elsewhere cover the rest: unaccounted sampling and declared populations, calibration,
BatchNorm, stock LSTM layers, model seeds, restarted devices and inflated weights.
"""

import json
import math
import os
import tracemalloc

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.federation.workers.launch import usable_cores

RUN = {"delta": 1e-5, "workers": 0, "noise_multiplier": 1}


def pushing(sizes, parameters=1, force=1.0):
    """A task in which each user, with so many examples, pushes the first weight up by `force`."""

    def model():
        net = nn.Linear(parameters, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    data = [torch.ones(size) for size in sizes]
    return fedpriv.Task(model, data, lambda net, x: -force * x.mean() * net.weight[0, 0])


@pytest.mark.parametrize(("accountant", "epsilon"), [("rdp", 1.214), ("pld", 0.718)])
def test_epsilon_is_logged_every_round_with_its_accountant(accountant, epsilon):
    run = fedpriv.simulate(pushing([1] * 1000), **RUN, users_per_round=10, accountant=accountant)
    logged = [line["epsilon"] for line in run.history]
    assert (len(logged), logged) == (100, sorted(logged))
    assert logged[-1] == pytest.approx(epsilon, abs=1e-3)
    assert {line["accountant"] for line in run.history} == {accountant}


@pytest.mark.parametrize(
    ("cohort", "noise", "rounds", "accountant", "epsilon"),
    [
        (200, 1, 500, "rdp", 43.36),
        (1000, 1, 1, "pld", 4.377),
        (1000, 1, 1, "rdp", 4.729),
        (9, 0, 9, "auto", math.inf),
    ],
)
def test_extreme_settings_get_an_answer(cohort, noise, rounds, accountant, epsilon):
    settings = {"users_per_round": cohort, "noise_multiplier": noise, "rounds": rounds}
    found = fedpriv.plan(users=1000, delta=1e-5, accountant=accountant, **settings)
    assert found.epsilon == pytest.approx(epsilon, rel=1e-3)


def test_planning_a_large_run_needs_no_data(cli):
    flags = "--users 1000000 --users-per-round 5000 --rounds 2000 --epsilon 2 --delta 1e-6 --json"
    assert 1.98 < json.loads(cli("plan", *flags.split())[1])["epsilon"] <= 2


def test_a_user_with_a_thousand_times_the_data_counts_no_more():
    settings = RUN | {"users": 9, "users_per_round": 9, "rounds": 1, "seed": 0, "weight_cap": 2}
    settings |= {"total_weight": 9, "batch_size": 500}
    runs = [fedpriv.simulate(pushing([2] * 8 + [n], force=99), **settings) for n in (0, 2, 2000)]
    assert len({run.summary["noise_std"] for run in runs}) == 1
    moves = [9 * (run.model.weight - runs[0].model.weight).item() for run in runs[1:]]
    assert moves == pytest.approx([1, 1], abs=1e-4)


def test_empty_rounds_add_noise_and_count():
    run = fedpriv.simulate(pushing([1] * 5, 5000), **RUN, users_per_round=0.05, rounds=50)
    assert run.epsilon == pytest.approx(0.583, abs=1e-3)
    assert run.model.weight.std().item() == pytest.approx(math.sqrt(50) / 0.05, rel=0.06)


def test_an_empty_user_and_a_zero_learning_rate_add_nothing():
    settings = RUN | {"users_per_round": 2, "rounds": 1, "noise_multiplier": 0}
    assert fedpriv.simulate(pushing([0, 1]), **settings, client_lr=0.5).model.weight.item() == 0.25
    assert fedpriv.simulate(pushing([0, 1]), **settings, client_lr=0).model.weight.item() == 0


def test_adaptive_clipping_explains_an_impossible_split_and_survives_nan():
    settings = RUN | {
        "clipping": "adaptive",
        "noise_multiplier": 1.1,
        "rounds": 2,
        "accountant": "rdp",
    }
    with pytest.raises(fedpriv.InputError, match="clip_count_noise"):
        fedpriv.simulate(pushing([1] * 30), **settings, users_per_round=10)
    task = pushing([1] * 30)
    task.data[5] = torch.tensor([math.nan, 1e6])
    assert fedpriv.simulate(task, **settings, users_per_round=30).model.weight.isfinite().all()


def test_the_servers_memory_follows_neither_the_cohort_nor_the_rounds():
    task, peaks = pushing([1] * 1000, 100_000), []
    for cohort, rounds in ((1, 1), (20, 2), (200, 4)):
        tracemalloc.start()
        fedpriv.simulate(task, **RUN, users_per_round=cohort, rounds=rounds, accountant="moments")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]  # keeping each update would add 80 MB to about 10


def test_workers_keep_to_the_cores_that_the_process_may_use():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
