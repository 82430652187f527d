"""The audit on known answers, and on faults planted in the privacy core."""

import json
import math
import statistics
from dataclasses import replace

import numpy as np
import pytest
from torch import nn

import fedpriv
from fedpriv.analysis.bounds import one_run_bound
from fedpriv.privacy import adaptive, banded, blt, clipping, estimators, round_noise, sampling
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.updates import SparseUpdate

RUN = {
    "rounds": 12,
    "users_per_round": 10,
    "delta": 1e-5,
    "workers": 0,
    "seed": 0,
    "accountant": "rdp",
}
PRIVATE = RUN | {"noise_multiplier": 3}


def audit(settings, task=None):
    return fedpriv.audit(task, **settings)


@pytest.fixture
def task(regression):
    return regression(model=lambda: nn.Sequential(nn.Linear(2, 2000), nn.Linear(2000, 1)))


def test_the_one_run_bound_has_its_published_values():
    assert one_run_bound(1000, 100, 75, 1e-4) == pytest.approx(0.673, abs=1e-3)
    assert one_run_bound(200, 200, 200, 4.45e-4) == pytest.approx(3.9, abs=0.05)
    assert one_run_bound(200, 200, 100, 1e-5) == one_run_bound(200, 200, 0, 1e-5) == 0


@pytest.mark.parametrize(("noise", "epsilon"), [(1.54, 3), (0.541, 10)])
def test_the_estimate_of_one_unsampled_round_is_the_gaussians_epsilon(task, noise, epsilon):
    one = {"rounds": 1, "users_per_round": 20, "delta": 1e-6, "accountant": "auto"}
    found = audit(RUN | one | {"noise_multiplier": noise}, task)
    assert found["epsilon"] == pytest.approx(epsilon, rel=0.01)
    assert found["epsilon_estimate"] == pytest.approx(epsilon, rel=0.25)
    assert found["verdict"] == "consistent"


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"clipping": "per-layer"},
        {"mechanism": "ftrl"},
        {"mechanism": "ftrl", "min_separation": 5, "max_participations": 2, "availability": 0.7},
        {"mechanism": "banded", "bands": 4, "users_per_round": 3, "dropout": 0.2},
        {"server_optimizer": "adam", "estimator": "clipped"},
        {"server_optimizer": "momentum", "algorithm": "fedsgd", "weight_cap": 10},
        {"clipping": "adaptive", "clip_count_noise": 2},
        {"availability": 0.5, "dropout": 0.3, "users": 30},
        {"schedule": [{"round": 5, "noise_multiplier": 1.5, "clip_norm": 0.3}]},
    ],
)
def test_a_sound_run_passes(task, changes):
    found = audit(PRIVATE | changes, task)
    assert found["verdict"] == "consistent"
    assert found["checks"]["noise"]["measured"] == pytest.approx(1, abs=0.015)
    assert found["checks"]["clipping"]["measured"] == pytest.approx(1, abs=0.01)
    assert found["epsilon_lower_bound"] < found["epsilon"]
    assert changes or 0.5 * found["epsilon"] < found["epsilon_estimate"] < found["epsilon"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rounds": 3},
        {"estimator": "exact"},
        {"mechanism": "ftrl", "rounds": 60},
        {"availability": 0.5, "rounds": 24},
    ],
)
def test_a_run_without_noise_is_flagged(task, changes):
    found = audit(RUN | {"noise_multiplier": 0} | changes, task)
    assert (found["verdict"], found["epsilon_lower_bound"] >= 3) == ("not private", True)


def test_above_an_epsilon_of_100_a_run_is_not_private(task):
    found = audit(RUN | {"noise_multiplier": 0.2}, task)
    assert 100 < found["epsilon"] < math.inf
    assert (found["verdict"], found["faults"]) == ("not private", [])


def test_a_model_of_three_numbers_passes_and_admits_what_it_cannot_show(regression):
    found = audit(PRIVATE | {"rounds": 2}, regression())
    assert found["verdict"] == "consistent"
    assert found["checks"]["reuse_between_rounds"]["smallest_fault"] is None
    assert found["checks"]["noise"]["smallest_fault"] < 0.1


def test_a_model_that_never_moves_counts_its_canaries_once(task):
    frozen = PRIVATE | {"server_lr": 1e-20}
    first, all_ = (audit(frozen | {"rounds": n}, task)["checks"]["clipping"] for n in (1, 4))
    assert first == all_


def test_an_earlier_runs_epsilon_is_no_part_of_the_claim(task, tmp_path):
    fedpriv.simulate(task, **RUN | {"rounds": 1}, noise_multiplier=0, out=tmp_path)
    found = audit(PRIVATE | {"init": str(tmp_path), "rounds": 2}, task)
    assert (found["verdict"], found["epsilon"] < 2) == ("consistent", True)


def too_little_noise(patch):
    draw = round_noise.gaussian_noise
    patch.setattr(round_noise, "gaussian_noise", lambda *given: draw(*given) / 2)


def no_clipping(patch):
    patch.setattr(SparseUpdate, "norm", lambda update, part: 0.0)


def reused_noise(patch):
    draw = round_noise.gaussian_noise
    patch.setattr(
        round_noise,
        "gaussian_noise",
        lambda size, std, _: draw(size, std, Randomness(0).stream("", 0)),
    )


@pytest.mark.parametrize("plant", [too_little_noise, no_clipping, reused_noise])
def test_planted_faults_are_caught(task, monkeypatch, plant):
    plant(monkeypatch)
    found = audit(PRIVATE | {"client_lr": 1e-4}, task)
    assert (found["verdict"], "attack" in found["faults"]) == ("refuted", True)
    assert found["epsilon_estimate"] > found["epsilon"]


def altered(owner, name, change):
    """Return a fault that passes whatever `owner.name` returns through `change`."""

    def plant(patch):
        real = getattr(owner, name)
        patch.setattr(owner, name, lambda *given: change(real(*given)))

    return plant


def noise_times(factor):
    return altered(round_noise, "gaussian_noise", lambda noise: noise * factor)


def looser_clipping(factor):
    return altered(SparseUpdate, "norm", lambda norm: norm / factor)


def noise_in_round(number, change):
    def plant(patch):
        drawn = []

        def draw(noise):
            drawn.append(noise)
            return change(drawn) if len(drawn) == number else noise

        altered(round_noise, "gaussian_noise", draw)(patch)

    return plant


def sample_often(users, rate, stream):
    return sampling.poisson_sample(users, 1.25 * rate, stream)


def frequent_sampling(patch):
    patch.setitem(sampling.SAMPLERS, "poisson", sample_often)


COORDINATE = np.arange(8001)  # of the task's model, whose second tensor has 4000 to 5999
FIXED, CLIPPED = estimators.FixedDenominator, estimators.ClippedDenominator
FTRL = {"mechanism": "ftrl"}
BANDED = {"mechanism": "banded", "bands": 3, "users_per_round": 4}
# Each has the way to plant it, the settings, the check that must fail, and what that measures.
SMALL_FAULTS = {
    "less noise": (noise_times(0.8), {}, "noise", 0.8),
    "5% less noise": (noise_times(0.95), {}, "noise", 0.95),
    "a low sensitivity, in the ledger too": (
        altered(FIXED, "sensitivity", lambda bound: 0.8 * bound), {}, "noise", 0.8
    ),
    "the clipped estimator's 2 forgotten": (
        altered(CLIPPED, "sensitivity", lambda bound: bound / 2),
        {"estimator": "clipped"}, "noise", 0.5,
    ),
    "no room for adaptive clipping's count": (
        altered(adaptive.QuantileTracker, "update_multiplier", lambda _: 3),
        {"clipping": "adaptive", "clip_count_noise": 2.5}, "noise", 0.8,
    ),
    "less noise under DP-FTRL": (
        altered(round_noise, "gaussian_noise", lambda noise: 0.8 * noise), FTRL, "noise", 0.8
    ),
    "DP-FTRL's steps charged too little": (
        altered(blt.DpFtrl, "influence", lambda influence: 0.8 * influence), FTRL, "noise", 0.8
    ),
    "a column of banded noise that is too long": (
        lambda patch: patch.setattr(
            banded.BandedNoise, "column", property(lambda self: 1.25 * np.array(self.coefficients))
        ),
        BANDED, "noise", 0.8,
    ),
    "groups that change": (
        altered(banded, "keyed_hash", np.random.default_rng(0).permutation),
        BANDED, "separation", 1 / 3,
    ),
    "frequent sampling of a group": (
        lambda patch: patch.setattr(banded, "poisson_sample", sample_often),
        BANDED, "sampling", 1.25,
    ),
    "one round": (noise_in_round(7, lambda drawn: 0.9 * drawn[-1]), {}, "noise_in_one_round", 0.9),
    "one tensor": (
        noise_times(np.where(COORDINATE // 2000 == 2, 0.9, 1)), {}, "noise_on_one_tensor", 0.9
    ),
    "one coordinate": (noise_times(COORDINATE != 123), {}, "noise_on_one_coordinate", 0),
    "one round's noise again": (
        noise_in_round(9, lambda drawn: drawn[1]), {}, "reuse_between_rounds", 1
    ),
    "a quarter of the noise twice": (
        altered(round_noise, "gaussian_noise", lambda noise: noise[COORDINATE % 6000]),
        {}, "reuse_within_a_round", 0.25,
    ),
    "a loose bound": (
        altered(clipping.Clipping, "bounds", lambda parts: [(p, 1.25 * b) for p, b in parts]),
        {}, "clipping", 1.25,
    ),
    "each tensor clipped to the whole bound": (
        altered(clipping.Clipping, "bounds", lambda parts: [(p, 2 * b) for p, b in parts]),
        {"clipping": "per-layer"}, "clipping", 2,
    ),
    "a loose bound, with dropouts": (
        looser_clipping(1.1), {"dropout": 0.5}, "clipping", 1.1
    ),
    "a small divisor": (
        altered(FIXED, "denominator", lambda divisor: 0.8 * divisor),
        {"noise_multiplier": 0.6}, "shift", 1.25,
    ),
    "frequent sampling": (frequent_sampling, {}, "sampling", 1.25),
}  # fmt: skip


@pytest.mark.parametrize("fault", SMALL_FAULTS)
def test_small_faults_are_caught_named_and_measured(task, monkeypatch, fault):
    plant, changes, check, size = SMALL_FAULTS[fault]
    plant(monkeypatch)
    found = audit(PRIVATE | changes, task)
    assert (found["verdict"], check in found["faults"]) == ("refuted", True)
    assert found["checks"][check]["measured"] == pytest.approx(size, abs=0.04)


def test_a_ledger_that_books_other_rounds_than_those_that_ran_is_caught(task, monkeypatch):
    charge = fedpriv.Ledger.charge

    def cheaply(ledger, release, **named):
        return charge(ledger, replace(release, noise_multiplier=3.1), **named)

    monkeypatch.setattr(fedpriv.Ledger, "charge", cheaply)
    assert audit(PRIVATE, task)["faults"] == ["charges"]


@pytest.mark.parametrize(
    ("check", "fault"), [("noise", noise_times), ("clipping", looser_clipping)]
)
def test_the_smallest_fault_is_caught_and_a_third_of_it_is_not(task, monkeypatch, check, fault):
    smallest = audit(PRIVATE, task)["checks"][check]["smallest_fault"]
    for size, verdict in [(smallest, "refuted"), (1 + (smallest - 1) / 3, "consistent")]:
        with monkeypatch.context() as patch:
            fault(size)(patch)
            assert audit(PRIVATE | {"seed": 1}, task)["verdict"] == verdict


@pytest.fixture(scope="session")
def task_file(tmp_path_factory):
    """One file for all tests, since a process imports only one module of a name."""
    path = tmp_path_factory.mktemp("audit") / "audited.py"
    path.write_text(
        "import torch, fedpriv\n"
        "data = list(torch.ones(20, 4, 500))\n"
        "task = fedpriv.Task(lambda: torch.nn.Linear(500, 1), data, lambda net, x: net(x).mean())"
    )
    return f"{path}:task"


@pytest.mark.parametrize("more", [{"mechanism": "banded", "bands": 2}, {"mechanism": "ftrl"}])
def test_the_command_shows_the_checks_of_every_mechanism(cli, flags, task_file, more):
    status, out, _ = cli("audit", *flags(PRIVATE | more | {"task": task_file, "out": "audit"}))
    assert status == 0
    assert "Rounds between turns 1 1.000" in " ".join(out.split())


def test_a_refuted_audit_names_the_fault_and_fails(cli, flags, monkeypatch, tmp_path, task_file):
    noise_times(0.8)(monkeypatch)
    status, out, _ = cli("audit", *flags(PRIVATE | {"task": task_file, "out": "audit"}))
    noise = json.loads((tmp_path / "audit/audit.json").read_text())["checks"]["noise"]
    assert (status, "REFUTED: there is too little noise" in out) == (1, True)
    row = f"Noise 1 {noise['measured']:.3f} {noise['smallest_fault']:.3f} FAILED"
    assert row in " ".join(out.split())


@pytest.mark.slow
def test_phrases_leak_without_privacy_and_a_single_holders_not_with_it(cli, tiny, flags, tmp_path):
    settings = tiny | {"rounds": 40, "embedding_size": 16, "state_size": 32, "noise_multiplier": 3}
    status, out, _ = cli("audit", *flags(settings | {"seed": 0, "out": "audit"}), "--json")
    found = json.loads(out)
    assert (status, found["verdict"]) == (0, "consistent")
    medians = {
        (name, kind["holders"], kind["repetitions"]): statistics.median(kind["exposures"])
        for name, kinds in found["exposure"].items()
        for kind in kinds
    }
    assert medians["non-private", 1, 8] > 9
    assert max(medians["non-private", 0, 8], medians["private", 1, 8]) < 4
    assert (tmp_path / "audit/exposure.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "audit/audit.json").read_text())["epsilon"] == found["epsilon"]
    assert cli("audit", *flags(settings | {"out": "audit"}))[0] == 2
