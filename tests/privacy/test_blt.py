import itertools

import numpy as np
import pytest
from scipy.linalg import toeplitz

import fedpriv
from fedpriv.accounting.accountants import account
from fedpriv.privacy.blt import DECAYS, SCALES, DpFtrl, Limits
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.mechanism import Candidates, RunSize, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round import Round

LIMITS = {"min_separation": 3, "max_participations": 2}
PUBLISHED, OWN = {}, {"decays": (0.9, 0.4), "scales": (0.35, 0.25)}


def strategy_matrix(rounds, decays=DECAYS, scales=SCALES):
    column = [1.0, *(np.array(decays) ** i @ scales for i in range(rounds - 1))]
    return np.tril(toeplitz(column))


def steps(rounds, size=1, users=12, secrets=None, buffers=PUBLISHED):
    """Return the finished rounds of cohorts of 4 with noise of size 0.5, and the ledger."""
    parameters = RoundParameters(
        sampling_rate=4 / users,
        noise_multiplier=2.0,
        clipping=Clipping(1.0),
        estimator=FixedDenominator(users),
        randomness=Randomness(0),
    )
    ledger, secrets, mechanism = (
        fedpriv.Ledger(),
        secrets or Secrets(id="a"),
        DpFtrl(**LIMITS, **buffers),
    )
    keys = np.arange(users, dtype=np.uint64)[::-1]
    candidates = Candidates(count=users, users_per_round=4, keys=keys)
    opened = [
        Round(mechanism, parameters, ledger.charge, candidates, [size], secrets)
        for _ in range(rounds)
    ]
    return opened, ledger


def test_published_values():
    rho = DpFtrl(min_separation=50, max_participations=2).sensitivity(100) ** 2 / 2
    assert rho == pytest.approx(3.17226586)
    long = DpFtrl(min_separation=400, max_participations=5)
    costs = long.total_cost(RunSize(10**6, 100, 2000), 7.379)
    assert account(costs, 1e-10).epsilon == pytest.approx(3.9264, abs=1e-4)


def noise_at_equal_privacy(mechanism, rounds):
    return mechanism.summed_noise(rounds) * mechanism.sensitivity(rounds)


@pytest.mark.parametrize(
    ("rounds", "separation", "turns", "fitted", "published"),
    [(100, 9, 12, 10.8809, 14.9032), (5000, 152, 33, 33.333, 42.003)],
)
def test_the_fit_reaches_the_known_optimum(rounds, separation, turns, fitted, published):
    limits = {"min_separation": separation, "max_participations": turns}
    both = DpFtrl.for_run(RunSize(1000, 1, rounds), limits), DpFtrl(**limits)
    found = [noise_at_equal_privacy(mechanism, rounds) for mechanism in both]
    assert found == pytest.approx([fitted, published], rel=2e-5)


@pytest.mark.parametrize("rounds", [1, 2, 37, 1000, 30_000])
@pytest.mark.parametrize("separation", [1, 50, 10**9])
def test_no_fit_is_worse_than_the_published_parameters(rounds, separation):
    fitted = DpFtrl.for_run(RunSize(1000, 1, rounds), {"min_separation": separation})
    published = DpFtrl(**vars(fitted.limits))
    assert noise_at_equal_privacy(fitted, rounds) <= noise_at_equal_privacy(published, rounds)
    assert fitted.sensitivity(rounds) <= published.sensitivity(rounds)


@pytest.mark.parametrize(
    "damage",
    [
        {"decays": (1.01, 0.4)},
        {"decays": (-0.9, 0.4)},
        {"decays": (np.nan, 0.4)},
        {"scales": (0.8, 0.3)},
        {"scales": (0.8, -0.3)},
        {"scales": (0.8,)},
        {"scales": None},
        {"decays": None},
    ],
)
def test_stored_parameters_for_which_the_sensitivity_is_untrue_are_refused(damage):
    with pytest.raises(fedpriv.InputError, match="decays"):
        DpFtrl.from_constants(LIMITS | OWN | damage)


def test_a_step_that_nobody_can_move_any_more_still_has_a_price():
    once = DpFtrl(min_separation=1, max_participations=1, **OWN)
    assert account(once.round_costs(1, 1, 10**5, 1), 1e-6).epsilon == 0


@pytest.mark.parametrize("buffers", [PUBLISHED, OWN])
@pytest.mark.parametrize(("separation", "most"), [(1, 11), (1, 3), (3, 2), (4, 9), (20, 1)])
def test_no_allowed_pattern_of_participation_exceeds_the_sensitivity(separation, most, buffers):
    mechanism = DpFtrl(min_separation=separation, max_participations=most, **buffers)
    for rounds in (1, 4, 11):
        matrix = strategy_matrix(rounds, **buffers)
        patterns = itertools.chain(
            *(itertools.combinations(range(rounds), n + 1) for n in range(most))
        )
        allowed = (p for p in patterns if np.all(np.diff(p) >= separation))
        worst = max(np.linalg.norm(matrix[:, pattern].sum(axis=1)) for pattern in allowed)
        assert mechanism.sensitivity(rounds) == pytest.approx(worst, rel=1e-9)


@pytest.mark.parametrize("buffers", [PUBLISHED, OWN])
def test_the_released_noise_is_white_noise_of_the_charged_size_behind_the_matrix(buffers):
    opened, ledger = steps(6, size=200_000, buffers=buffers)
    white = strategy_matrix(6, **buffers) @ np.array([one.finish() for one in opened])
    assert np.cov(white) == pytest.approx(0.25 * np.eye(6), abs=0.004)
    one_gaussian = {"users": 1, "users_per_round": 1, "rounds": 1, "delta": 1e-6}
    sensitivity = DpFtrl(**LIMITS, **buffers).sensitivity(6)
    planned = fedpriv.plan(**one_gaussian, noise_multiplier=2 / sensitivity)
    assert ledger.epsilon(1e-6) == pytest.approx(planned.epsilon, rel=1e-9)


def test_cohorts_keep_to_the_limits_and_then_run_dry():
    cohorts = [one.cohort.tolist() for one in steps(8)[0]]
    assert list(map(len, cohorts)) == [4] * 6 + [0] * 2
    for user in range(12):
        first, second = (step for step, cohort in enumerate(cohorts) if user in cohort)
        assert second - first >= 3
    assert [len(one.cohort) for one in steps(5, users=5)[0]] == [4, 1, 0, 4, 1]


@pytest.mark.parametrize("unknown", ["noise_multiplier", "rounds", "users_per_round"])
def test_plan_solves_for_each_unknown(unknown):
    given = {"users_per_round": 100, "rounds": 300, "noise_multiplier": 6.0, "epsilon": 5}
    found = fedpriv.plan(users=10_000, mechanism="ftrl", **given | {unknown: None})
    assert 4.8 < found.epsilon <= 5
    assert found.min_separation == 10_000 // found.users_per_round
    assert found.max_participations == -(-found.rounds // found.min_separation)


def test_the_secrets_have_the_rounds_turns_as_soon_as_it_is_opened():
    secrets, stored = Secrets(id="a"), []
    for _ in range(2):
        steps(1, secrets=secrets)
        stored.append((secrets.step, secrets.arrays["counts"].sum(), len(secrets.arrays["keys"])))
    assert stored == [(1, 4, 12), (2, 8, 12)]


def test_the_ledger_shows_each_step_unsampled_at_its_own_multiplier():
    first, second = (charge.release for charge in steps(2)[1])
    assert (first.cost, second.cost) == ((1, 2), pytest.approx((1, 2 / SCALES.sum())))


@pytest.mark.parametrize(
    ("given", "chosen"),
    [
        ((RunSize(100, 9.5, 25), {}), (10, 3)),
        ((RunSize(5, 5, 0), {}), (1, 1)),
        ((RunSize(100, 10, 25), {"min_separation": 4, "max_participations": 2}), (4, 2)),
    ],
)
def test_default_limits_are_the_tightest_that_fill_every_cohort(given, chosen):
    assert tuple(vars(DpFtrl.for_run(*given).limits).values()) == chosen


def test_impossible_limits_and_lengths_are_refused():
    for limit in ("min_separation", "max_participations"):
        with pytest.raises(fedpriv.InputError):
            DpFtrl.for_run(RunSize(100, 10, 25), {limit: 0})
    with pytest.raises(fedpriv.InputError):
        Limits(min_separation=0, max_participations=1)
    assert DpFtrl(**LIMITS).influence(10**6 - 1, 1) > 0
    with pytest.raises(fedpriv.InputError, match="rounds"):
        DpFtrl(**LIMITS).influence(10**6, 1)
