"""The search for learning rates and a clip norm, on made-up scores."""

import math

import numpy as np
import pytest

from fedpriv.runs.tasks.defaults import complete
from fedpriv.sweeps import tuning
from fedpriv.sweeps.search.axes import axes_for, values_at
from fedpriv.sweeps.search.design import designed_search
from fedpriv.sweeps.search.stepwise import stepwise_search

START = {"client_lr": 1.0, "server_lr": 1.0, "clip_norm": 1.0}
FEDAVG, FEDSGD = (complete({"algorithm": name}) for name in ("fedavg", "fedsgd"))


def run_search(score, trials=7, settings=FEDAVG, search=designed_search):
    tried = []
    found = search(settings, START, trials, lambda point: tried.append(point) or score(point))
    return found, tried


def perplexity(point, best_rate):
    """A bowl along the server's rate, of the depth that the default model's has."""
    return 85 * (1 + 0.07 * math.log2(point["server_lr"] / best_rate) ** 2)


@pytest.mark.parametrize("trials", [1, 2, 4, 7, 30])
def test_it_spends_exactly_its_trials_and_chooses_one_of_them(trials):
    found, tried = run_search(lambda point: -perplexity(point, 4), trials)
    assert len(tried) == trials
    assert found.values in tried
    assert trials < 7 or found.values == START | {"server_lr": 4}


def test_fedsgds_client_rate_is_never_searched_beside_its_clip_norm():
    _, tried = run_search(lambda point: -perplexity(point, 1), 30, FEDSGD)
    assert {point["client_lr"] for point in tried} == {1}


def test_fedavgs_client_rate_moves_with_the_clip_norm_and_only_with_trials_to_spare():
    assert {point["client_lr"] for point in run_search(lambda _: -1, 7)[1]} == {1}
    moved = [point for point in run_search(lambda _: -1, 9)[1] if point["client_lr"] != 1]
    assert [point["clip_norm"] for point in moved] == [3, 0.333] == [p["client_lr"] for p in moved]


@pytest.mark.parametrize(("optimizer", "rate"), [("momentum", 0.333), ("adam", 1)])
def test_a_larger_clip_norm_leaves_the_servers_step_as_it_was(optimizer, rate):
    axes = axes_for(complete({"server_optimizer": optimizer}), START)
    assert values_at([0, 1, 0], axes, START) == START | {"clip_norm": 3, "server_lr": rate}


def test_a_best_value_at_an_edge_is_reported():
    assert run_search(lambda point: -perplexity(point, 1))[0].edges == {}
    assert run_search(lambda point: -1 / point["server_lr"], 5)[0].edges == {
        "server_lr": ["higher"]
    }


def test_it_recovers_from_a_start_that_diverges():
    found, _ = run_search(lambda p: -math.inf if p["server_lr"] > 0.3 else -perplexity(p, 0.25))
    assert found.values["server_lr"] == 0.25


def outcomes(search, best_rates):
    rng = np.random.default_rng(0)
    for best in best_rates:

        def noisy(point, best=best):
            return -perplexity(point, best) * (1 + 0.01 * rng.standard_normal())

        chosen = run_search(noisy, search=search)[0].values
        yield perplexity(chosen, best) / 85 - 1, chosen != START


def test_it_seldom_leaves_the_best_start_for_noise():
    # Taking the best of the trials, as the earlier search does, leaves it four times in five.
    moved = [
        np.mean([m for _, m in outcomes(s, [1] * 100)]) for s in (designed_search, stepwise_search)
    ]
    assert moved[0] < 0.2 < 0.6 < moved[1]


def test_it_gets_near_a_best_rate_that_is_up_to_eight_times_off():
    losses = [loss for loss, _ in outcomes(designed_search, np.geomspace(1 / 8, 8, 60))]
    assert np.mean(losses) < 0.03


def test_lower_losses_win_and_a_diverged_run_loses():
    assert tuning.merit({"val_loss": 1}) > tuning.merit({"val_loss": 2})
    assert tuning.merit({"accuracy": 0.1}) > tuning.merit({"accuracy": float("nan")})
