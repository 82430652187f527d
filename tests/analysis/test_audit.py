"""The audit on known answers, and on faults planted in the privacy core."""

import json
import statistics

import pytest
from torch import nn

import fedpriv
from fedpriv.analysis.audit import audit
from fedpriv.analysis.bounds import one_run_bound
from fedpriv.privacy import clipping, mechanism
from fedpriv.privacy.randomness import Randomness

RUN = {
    "rounds": 12,
    "users_per_round": 10,
    "delta": 1e-5,
    "workers": 0,
    "seed": 0,
    "accountant": "rdp",
}
PRIVATE = RUN | {"noise_multiplier": 3}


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
        {"server_optimizer": "adam", "estimator": "clipped"},
    ],
)
def test_a_sound_run_passes(task, changes):
    found = audit(PRIVATE | changes, task)
    assert found["verdict"] == "consistent"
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


def test_an_earlier_runs_epsilon_is_no_part_of_the_claim(task, tmp_path):
    fedpriv.simulate(task, **RUN | {"rounds": 1}, noise_multiplier=0, out=tmp_path)
    found = audit(PRIVATE | {"init": str(tmp_path), "rounds": 2}, task)
    assert (found["verdict"], found["epsilon"] < 2) == ("consistent", True)


def too_little_noise(patch):
    draw = mechanism.gaussian_noise
    patch.setattr(mechanism, "gaussian_noise", lambda *given: draw(*given) / 2)


def no_clipping(patch):
    patch.setattr(clipping, "_norm", lambda values: 0.0)


def reused_noise(patch):
    draw = mechanism.gaussian_noise
    patch.setattr(
        mechanism,
        "gaussian_noise",
        lambda size, std, _: draw(size, std, Randomness(0).stream("", 0)),
    )


@pytest.mark.parametrize("plant", [too_little_noise, no_clipping, reused_noise])
def test_planted_faults_are_caught(task, monkeypatch, plant):
    plant(monkeypatch)
    found = audit(PRIVATE | {"client_lr": 1e-4}, task)
    assert found["verdict"] == "refuted"
    assert found["epsilon_estimate"] > found["epsilon"]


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
