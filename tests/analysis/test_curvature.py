"""The estimates and the formulas, on quadratic losses whose Hessian is known."""

import json
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.analysis.curvature import findings
from fedpriv.analysis.forecast import Rounds, best_of
from fedpriv.analysis.hessian import Terms, measure
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe

HESSIAN = np.array([[3.0, 1, 0], [1, 2, 0], [0, 0, 0.5]])
MEAN, SPREAD = np.array([1.0, -0.5, 2]), np.array([1.0, 2, 0.5])
RUN = Rounds(users=60, users_per_round=12, rounds=20, noise_multiplier=1.5, sensitivity=1.5)


def quadratic(gradients, scales=None):
    """User k's loss is g_k·θ + scale_k θᵀHθ / 2, and the model is at θ = 0."""
    net, hessian = nn.Linear(3, 1, bias=False), torch.tensor(HESSIAN).float()
    nn.init.zeros_(net.weight)

    def loss(net, batch):
        theta = net.weight[0]
        return (batch[0] @ theta + batch[1] * (theta @ hessian @ theta) / 2).mean()

    scales = np.ones(len(gradients)) if scales is None else scales
    pairs = zip(np.float32(gradients), np.float32(scales), strict=True)
    return fedpriv.Task(lambda: net, [(g[None], scale[None]) for g, scale in pairs], loss)


def measured(task, clip_norm=1e6, seed=0):
    recipe = Recipe(
        client_lr=0.5,
        batch_size=None,
        local_epochs=1,
        single_step=True,
        clipping=Clipping(clip_norm),
        clip_every_batch=False,
    )
    return measure(task, task.model(), recipe, 1000, np.random.default_rng(seed))


def exact_terms(gradients, factor=1.0):
    mean, covariance = gradients.mean(axis=0), np.cov(gradients.T, bias=True)
    return Terms(
        gradient_square=mean @ mean,
        gradient_curvature=mean @ HESSIAN @ mean,
        hessian_trace=np.trace(HESSIAN),
        variance_curvature=np.trace(HESSIAN @ covariance),
        clipping_factor=factor,
        clipped_share=float(factor < 1),
        clipping_cosine=1.0,
    )


@pytest.fixture(scope="module")
def gradients():
    """Sixty of length 3, which a bound of 1.5 halves without turning their mean."""
    drawn = np.random.default_rng(0).normal(MEAN, SPREAD, (60, 3))
    return 3 * drawn / np.linalg.norm(drawn, axis=1, keepdims=True)


def private_averages(gradients, rng, trials=200_000):
    sampled = rng.random((trials, RUN.users)) < RUN.users_per_round / RUN.users
    noise = rng.normal(0, RUN.noise_multiplier * RUN.sensitivity, (trials, 3))
    return (sampled @ (gradients / 2) + noise) / RUN.users_per_round


def best_fall(averages, mean):
    """Return the mean fall of the loss with the best step, and that step."""
    slope, bend = np.mean(averages @ mean), np.mean(np.sum(averages @ HESSIAN * averages, axis=1))
    return slope**2 / (2 * bend), slope / bend


def test_each_estimate_is_within_its_standard_errors_of_the_truth():
    found = measured(quadratic(np.random.default_rng(1).normal(MEAN, SPREAD, (300, 3))))
    truths = {
        "gradient_square": 5.25,
        "gradient_curvature": 4.5,
        "hessian_trace": 5.5,
        "variance_curvature": 11.125,
    }
    for name, truth in truths.items():
        error = found.error(lambda terms, name=name: getattr(terms, name))
        assert abs(getattr(found.terms, name) - truth) < 3 * error < 0.6 * truth, name
    # Each probe gives tr(H) ± 2, and each user gets one.
    assert found.error(lambda terms: terms.hessian_trace) == pytest.approx(2 / 300**0.5, rel=0.5)


def test_a_users_own_hessian_does_not_bias_the_estimates():
    # One user in ten has all of the gradient, and far more than their share of the curvature.
    drawn, signs = np.random.default_rng(2).normal(size=(40, 3)), np.zeros(40)
    signs[0] = 1
    found = measured(quadratic(100 * signs[:, None] * drawn, 1 + 1000 * signs))
    assert found.terms.gradient_square == found.terms.gradient_curvature == 0
    assert found.terms.variance_curvature < 100**2 * np.trace(HESSIAN)


def test_clipping_is_measured_in_units_of_the_gradient():
    short, long = [1.0, 0, 0], [0, 4.0, 0]
    terms = measured(quadratic([short, long] * 100), clip_norm=0.5).terms
    assert (terms.clipping_factor, terms.clipped_share) == pytest.approx((0.625, 0.5))
    assert terms.clipping_cosine == pytest.approx(5 / (17 * 2) ** 0.5, abs=0.01)


def test_the_predicted_gain_and_step_are_those_of_simulated_rounds(gradients):
    terms = exact_terms(gradients, factor=0.5)
    fall, step = best_fall(private_averages(gradients, np.random.default_rng(0)), gradients.mean(0))
    assert (RUN.improvement(terms), RUN.best_step(terms)) == pytest.approx((fall, step), rel=0.01)
    assert RUN.decelerator(terms) == pytest.approx((1.5 * 1.5 / 0.5) ** 2 * 5.5 / 12)
    assert replace(RUN, noise_multiplier=0).improvement(terms) > 1.1 * fall


def test_the_predicted_weight_is_the_best_in_simulated_rounds(gradients):
    rng, weights = np.random.default_rng(0), np.linspace(0, 1, 51)
    private = private_averages(gradients, rng, 50_000)
    public = gradients[rng.integers(60, size=(len(private), 4))].mean(axis=1) / 2
    falls = [best_fall(w * public + (1 - w) * private, gradients.mean(0))[0] for w in weights]
    predicted = RUN.best_public_weight(exact_terms(gradients, factor=0.5), 4)
    assert predicted == pytest.approx(weights[np.argmax(falls)], abs=0.021)


def test_the_closed_form_cohort_gains_most_for_each_user(gradients):
    terms, large = exact_terms(gradients, 0.5), replace(RUN, users=10**9, noise_multiplier=20)
    runs = [replace(large, users_per_round=size) for size in range(1, 500)]
    best = max(runs, key=lambda run: run.improvement(terms) / run.users_per_round)
    assert best_of(runs, terms) == best
    assert large.best_cohort_at_this_noise(terms) == pytest.approx(best.users_per_round, abs=1)


def test_other_cohorts_have_the_same_epsilon_and_computation():
    def epsilon(run):
        sizes = {name: value for name, value in asdict(run).items() if name != "sensitivity"}
        return fedpriv.plan(**sizes, delta=1e-3, accountant="moments").epsilon

    planned = replace(RUN, users=6, users_per_round=3, noise_multiplier=3)
    others = list(planned.alternatives(1e-3, "moments"))
    assert [(run.users_per_round, run.rounds) for run in others] == [
        (size, 60 // size) for size in (1, 2, 3, 4, 6)
    ]
    assert list(map(epsilon, others)) == pytest.approx([epsilon(planned)] * 5, rel=0.01)


def test_no_advice_rests_on_a_term_that_may_be_zero():
    found = measured(quadratic(np.random.default_rng(3).normal(0, SPREAD, (40, 3))))
    facts = findings(found, RUN, [RUN], 4)
    assert facts["too_noisy"] == ["gradient_square", "gradient_curvature"]
    assert facts["optimal_users_per_round"] is facts["improvement"] is None
    assert facts["optimal_users_per_round_range"] == [RUN.users_per_round, None]
    assert 0 < facts["optimal_public_weight"] < 1


def test_the_command_on_a_task_of_ones_own(cli, tmp_path):
    (tmp_path / "bowl.py").write_text(
        "import torch, fedpriv\n"
        "users = lambda: [torch.tensor([[9.0 + n % 3, 0.0]]) for n in range(30)]\n"
        "loss = lambda net, x: (torch.tensor([1, 2]) * (net.weight - x) ** 2).sum()\n"
        "model = lambda: torch.nn.Linear(2, 1, bias=False)\n"
        "task = fedpriv.Task(model, users(), loss, public=users())\n"
    )
    assert cli("pretrain", "--task=bowl.py:task", "--rounds=1", "--workers=0", "--out=a")[0] == 0
    planned = ("--users=4", "--users-per-round=2", "--noise-multiplier=3", "--clip-norm=100")
    status, out, _ = cli("analyze", "curvature", "a", *planned, "--accountant=moments", "--json")
    facts = json.loads(out)
    assert (status, facts["hessian_trace"]) == (0, pytest.approx(6))
    assert facts["decelerator"] == pytest.approx((3 * 100 / 0.1) ** 2 * 6 / 2)
    assert f"--users-per-round {facts['optimal_users_per_round']} " in " ".join(facts["advice"])


def test_the_command_on_the_lstm_refuses_the_runs_own_users(cli, tiny, tmp_path):
    fedpriv.simulate(**tiny, public_users=0.2, public_rounds=0, out=tmp_path / "run")
    status, _, error = cli("analyze", "curvature", "run", "--data", tiny["data"])
    assert (status, "users whom the run protects" in error) == (2, True)
    status, out, _ = cli("analyze", "curvature", "run", "--sample=8", "--noise-multiplier=0")
    assert (status, "tr(H)" in out, "NOT PRIVATE" in out) == (0, True, False)
