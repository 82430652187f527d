"""Runs whose clip norm, noise or learning rate change, and the baselines without privacy."""

import json
import math
import re

import dp_accounting
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.records import read_records

RUN = {"rounds": 4, "users_per_round": 10, "accountant": "rdp", "workers": 0, "delta": 1e-5}
LATE = [{"round": 3, "clip_norm": 0.25, "noise_multiplier": 2.0}]


def pushing(users=20, size=1, force=100.0):
    """A task in which every user pushes the first weight up."""

    def model():
        net = nn.Linear(size, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    return fedpriv.Task(
        model,
        [torch.ones(1)] * users,
        lambda net, batch: -force * net.weight[0, 0],
        lambda net: {"first": net.weight[0, 0].item(), "spread": net.weight.std(correction=0)},
    )


def independent_epsilon(*steps, delta=1e-5):
    accountant = dp_accounting.rdp.RdpAccountant()
    for rate, noise, count in steps:
        event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
        accountant.compose(event, count)
    return accountant.get_epsilon(delta)


def releases(run):
    return [(charge.release.clip_norm, charge.release.noise_multiplier) for charge in run.ledger]


def test_a_schedule_is_charged_and_noised_as_it_ran():
    run = fedpriv.simulate(pushing(size=200_000, force=0), **RUN, noise_multiplier=1, schedule=LATE)
    assert releases(run) == [(1, 1), (1, 1), (0.25, 2), (0.25, 2)]
    assert run.epsilon == pytest.approx(independent_epsilon((0.5, 1, 2), (0.5, 2, 2)))
    assert run.metrics["spread"] == pytest.approx(math.sqrt(2 * 0.1**2 + 2 * 0.05**2), rel=0.01)
    assert [line["clip_norm"] for line in run.history] == [1, 1, 0.25, 0.25]


def test_the_nodes_clip_to_the_scheduled_bound():
    everyone = RUN | {"users_per_round": 20, "noise_multiplier": 0}
    run = fedpriv.simulate(pushing(), **everyone, schedule="3:clip-norm=0.25")
    assert run.metrics["first"] == pytest.approx(2.5, rel=1e-5)


def test_a_budget_covers_the_whole_schedule_even_after_a_crash(crash, tmp_path):
    settings = RUN | {"epsilon": 6, "schedule": LATE, "out": tmp_path}
    assert crash(Checkpoint, "save", 3, lambda: fedpriv.simulate(pushing(), **settings))
    run = fedpriv.simulate(pushing(), **settings, resume=True)
    first = releases(run)[0][1]
    assert releases(run) == [(1, first), (1, first), (0.25, 2), (0.25, 2)]
    assert run.summary["rounds"] == 3
    assert 5.95 < independent_epsilon((0.5, first, 2), (0.5, 2, 2)) <= 6


def test_a_run_that_loses_its_last_round_logs_its_final_scores(crash, tmp_path):
    settings = RUN | {"epsilon": 6, "out": tmp_path}
    assert crash(Checkpoint, "save", 5, lambda: fedpriv.simulate(pushing(), **settings))
    run = fedpriv.simulate(pushing(), **settings, resume=True)
    assert read_records(tmp_path / "metrics.jsonl")[-1]["first"] == run.metrics["first"]


def test_a_shared_ledger_may_not_be_a_runs_own(tmp_path):
    with pytest.raises(fedpriv.InputError, match="inside the run"):
        fedpriv.simulate(pushing(), **RUN, out=tmp_path, ledger=tmp_path / "ledger.jsonl")


def test_the_servers_rate_falls_over_the_last_rounds():
    everyone = RUN | {"users_per_round": 20, "noise_multiplier": 0}
    run = fedpriv.simulate(pushing(), **everyone, server_lr_decay=0.75)
    assert run.metrics["first"] == pytest.approx(1 + 1 + 2 / 3 + 1 / 3, rel=1e-5)


def test_an_adaptive_bound_rises_and_survives_a_resume(crash_before_round, tmp_path):
    settings = RUN | {"users_per_round": 90, "noise_multiplier": 1, "seed": 0}
    settings |= {"clipping": "adaptive", "clip_norm": 0.1}
    whole = fedpriv.simulate(pushing(100), **settings)
    bounds = [bound for bound, _ in releases(whole)]
    assert bounds == pytest.approx([0.1 * math.exp(0.1 * n) for n in range(4)], rel=0.1)
    assert whole.epsilon == pytest.approx(independent_epsilon((0.9, 1, 4)))
    settings |= {"out": tmp_path, "snapshot_every": 2}
    assert crash_before_round(3, lambda: fedpriv.simulate(pushing(100), **settings))
    assert releases(fedpriv.simulate(pushing(100), **settings, resume=True)) == releases(whole)
    fork = settings | {"init": tmp_path, "init_round": 2, "out": tmp_path / "fork"}
    assert releases(fedpriv.simulate(pushing(100), **fork))[4] == releases(whole)[2]


def test_the_baseline_of_plain_federated_averaging(tmp_path):
    plain = {"sampling": "fixed", "clipping": "none", "noise_multiplier": 0, "diagnostics": True}
    run = fedpriv.simulate(pushing(), **RUN, **plain, out=tmp_path)
    cohorts = read_records(tmp_path / "nonprivate_diagnostics.jsonl")
    assert [line["nonprivate_cohort"] for line in cohorts] == [10] * 4
    assert (run.metrics["first"], run.epsilon) == (pytest.approx(40), math.inf)
    exact = fedpriv.simulate(pushing(), **RUN, estimator="exact", noise_multiplier=0, seed=0)
    assert exact.metrics["first"] == pytest.approx(4, rel=1e-5)


@pytest.mark.parametrize(
    "choice", [{"sampling": "fixed"}, {"estimator": "exact"}, {"clipping": "none"}]
)
def test_what_no_accountant_covers_gets_no_noise(choice):
    for noise in ({}, {"noise_std": 1}, {"noise_multiplier": 0, "schedule": LATE}):
        with pytest.raises(fedpriv.InputError, match="non-private baselines"):
            fedpriv.simulate(pushing(), **RUN, **choice, **noise)
    with pytest.raises(fedpriv.InputError, match="non-private baselines"):
        fedpriv.DPFedAvg(users=9, users_per_round=3, clip_norm=1, noise_multiplier=1, **choice)


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule": "3"},
        {"schedule": "1:clip_norm=1"},
        {"schedule": "3:clip=1"},
        {"schedule": "5:clip_norm=1"},
        {"schedule": ["3:clip_norm=1", "2:clip_norm=2"]},
        {"schedule": LATE, "clipping": "adaptive"},
        {"clip_every_batch": True, "clipping": "adaptive"},
        {"noise_std": 1, "epsilon": 1},
        {"projected_users_per_round": 5},
        {"projected_users": 5, "noise_multiplier": 0.1},
    ],
)
def test_contradictions_are_refused_and_leave_nothing(changes, tmp_path):
    with pytest.raises(fedpriv.InputError, match=next(iter(changes))):
        fedpriv.simulate(pushing(), **RUN, **changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_projection_is_labelled_and_never_replaces_the_true_epsilon(cli, tiny, flags):
    small = {name: value for name, value in tiny.items() if name != "noise_multiplier"}
    small |= {"clip_norm": 15, "noise_std": 0.003, "projected_users": 763_430, "delta": 1e-9}
    _, out, _ = cli("simulate", *flags(small | {"out": "run"}))
    facts = json.loads(cli("simulate", "--resume", "--out", "run", "--json")[1])
    assert (facts["noise_std"], facts["noise_multiplier"]) == pytest.approx((0.003, 0.003))
    assert facts["epsilon"] > 1e5
    expected = independent_epsilon((5000 / 763_430, 1, 4), delta=1e-9)
    assert facts["projection"]["projected_epsilon"] == pytest.approx(expected)
    true, projected = [line for line in out.splitlines() if "ε = " in line]
    assert "for each training user" in true
    assert "not a guarantee: projected ε" in projected
    assert "5,000 of 763,430 users" in projected


def test_a_repeated_run_has_the_same_projection(tiny, tmp_path):
    run = fedpriv.simulate(**tiny, projected_users=10**6, out=tmp_path)
    again = fedpriv.simulate(config=tmp_path / "config.toml", workers=0)
    assert again.summary["projection"] == run.summary["projection"]
    assert run.summary["projection"]["delta"] == pytest.approx(10**-6.6, rel=0.01)


def test_a_projection_allows_for_a_private_vocabularys_delta(cli, tiny, flags):
    private = {"vocabulary": "private", "vocabulary_epsilon": 20, "projected_users": 10**6}
    out = cli("simulate", *flags(tiny | private))[1]
    assert re.search(r"projected ε = \d.*δ is above 1 / users", out)


def test_a_fork_names_the_settings_that_went_back_to_their_defaults(tmp_path, capsys):
    fedpriv.simulate(pushing(), **RUN, l2_penalty=1, snapshot_every=2, out=tmp_path)
    fork = {"init": tmp_path, "init_round": 2, "epsilon": 20, "workers": 0, "quiet": False}
    fedpriv.simulate(pushing(), **RUN | fork)
    assert "had other values for l2_penalty." in capsys.readouterr().err
    fedpriv.simulate(pushing(), config=tmp_path / "config.toml", **fork, out=tmp_path / "fork")
    assert "had other values" not in capsys.readouterr().err


def test_forks_start_at_the_snapshot_and_all_branches_compose(tmp_path):
    shared = RUN | {"noise_multiplier": 1, "ledger": tmp_path / "all.jsonl", "eval_every": 1}
    parent = fedpriv.simulate(pushing(size=9), **shared, snapshot_every=2, out=tmp_path / "parent")
    fork = shared | {"init": tmp_path / "parent", "init_round": 2, "rounds": 1, "seed": 0}
    first, second = (fedpriv.simulate(pushing(size=9), **fork) for _ in range(2))
    assert first.summary["initial_metrics"]["first"] == parent.history[1]["first"]
    assert first.metrics != second.metrics
    assert second.epsilon == pytest.approx(independent_epsilon((0.5, 1, 5)))
    assert second.summary["ledger_epsilon"] == pytest.approx(independent_epsilon((0.5, 1, 6)))
    with pytest.raises(fedpriv.InputError, match="it has round-2, round-4"):
        fedpriv.simulate(pushing(size=9), **fork | {"init_round": 3})


def test_a_fork_keeps_the_servers_momentum(tmp_path):
    settings = RUN | {"users_per_round": 20, "noise_multiplier": 0, "server_optimizer": "momentum"}
    parent = fedpriv.simulate(pushing(), **settings, snapshot_every=3, out=tmp_path)
    fork = fedpriv.simulate(pushing(), **settings | {"rounds": 1}, init=tmp_path, init_round=3)
    assert fork.metrics == pytest.approx(parent.metrics)


def test_tensorboard_gets_every_round_once_and_no_timing(crash_before_round, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = RUN | {"noise_multiplier": 1, "tensorboard": True, "out": tmp_path}
    assert crash_before_round(3, lambda: fedpriv.simulate(pushing(), **settings))
    run = fedpriv.simulate(pushing(), **settings, resume=True)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("epsilon")
    assert [(event.step, event.wall_time) for event in logged] == [(n, n) for n in (1, 2, 3, 4)]
    assert logged[-1].value == pytest.approx(run.epsilon)


def test_tensorboard_shows_when_the_guarantee_is_lost(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = RUN | {"noise_multiplier": 1, "schedule": "3:noise_multiplier=0"}
    fedpriv.simulate(pushing(), **settings, tensorboard=True, out=tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("epsilon")
    assert [event.value == float("inf") for event in logged] == [False, False, True, True]
