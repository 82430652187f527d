import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.stats import chi2

import fedpriv
from fedpriv.accounting.accountants import account
from fedpriv.accounting.charge import Charge
from fedpriv.accounting.fitting import Aim, best_options
from fedpriv.accounting.known_cohorts import known_cohorts_epsilon
from fedpriv.privacy.banded import BandedNoise
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.mechanism import Candidates, RunSize, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.round import Round

THREE = BandedNoise(bands=3, coefficients=(0.9, 0.5, 0.3))  # whose norm is not 1
SMALL, HEADLINE = RunSize(1114, 120, 100), RunSize(763_430, 5000, 5000)


def steps(rounds, keys=range(40), size=1, rate=0.1, seed=0, mechanism=THREE, ledger=None):
    """Return rounds whose fresh noise, on the sum, has the standard deviation 2."""
    parameters = RoundParameters(
        sampling_rate=rate,
        noise_multiplier=2.0,
        clipping=Clipping(1.0),
        estimator=FixedDenominator(1 / rate),
        randomness=Randomness(seed),
    )
    keys, secrets = np.array(keys, np.uint64), Secrets(id="a")
    candidates = Candidates(count=len(keys), users_per_round=1, keys=keys)
    charge = (fedpriv.Ledger() if ledger is None else ledger).charge
    return [
        Round(mechanism, parameters, charge, candidates, [size], secrets) for _ in range(rounds)
    ]


def groups(keys, seed=0):
    """Return the group of each key, from rounds that take their whole group."""
    opened = steps(3, keys, rate=1 / 3, seed=seed)
    return {keys[user]: step for step, one in enumerate(opened) for user in one.cohort}


@pytest.mark.parametrize(
    ("bands", "rounds", "summed"), [(1, 100, 7.10634), (10, 200, 3.81229), (16, 5000, 13.0543)]
)
def test_the_fit_reaches_the_known_optimum(bands, rounds, summed):
    fitted = BandedNoise.for_run(RunSize(1000, 1, rounds), {"bands": bands})
    assert fitted.summed_noise(rounds) == pytest.approx(summed, rel=1e-5)


def test_the_best_five_bands_for_a_hundred_rounds():
    expected = [0.66400, 0.44992, 0.38543, 0.34241, 0.30146]
    assert BandedNoise.for_run(SMALL, {"bands": 5}).column == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize(
    ("size", "bands", "noise", "delta", "epsilon", "with_known_cohorts"),
    [(SMALL, 5, 1.3679, 1114**-1.1, 7.9997, 11.15), (HEADLINE, 16, 2.6414, 1e-9, 4.5992, 16.93)],
)
def test_known_epsilons(size, bands, noise, delta, epsilon, with_known_cohorts):
    costs = BandedNoise.for_run(size, {"bands": bands}).total_cost(size, noise)
    assert account(costs, delta).epsilon == pytest.approx(epsilon, abs=2e-4)
    assert known_cohorts_epsilon(costs, delta) == pytest.approx(with_known_cohorts, abs=0.01)


@pytest.mark.parametrize("rounds", [1, 3, 4, 8])
def test_no_turns_of_a_user_move_a_whole_run_further_than_it_is_charged_for(rounds):
    # The real code's map from fresh noise to added noise is C^-1, whatever it believes C to be.
    secrets, inverse = Secrets(id="a"), []
    for secrets.step, unit in enumerate(np.eye(rounds)):
        inverse.append(THREE.correlate(unit, secrets))
    matrix, ledger = np.linalg.inv(inverse), fedpriv.Ledger()
    opened = steps(rounds, rate=1 / 3, ledger=ledger)  # in which everyone takes every turn
    most_turns = 0
    for user in range(40):
        turns = [step for step, one in enumerate(opened) if user in one.cohort]
        most_turns = max(most_turns, len(turns))
        for updates in itertools.product([-1, 0, 1], repeat=len(turns)):
            moved = np.linalg.norm(matrix[:, turns] @ updates)
            assert moved**2 <= np.count_nonzero(updates) + 1e-12
    assert ledger.costs() == {(1.0, 2.0): most_turns}
    assert rounds < 3 or np.linalg.norm(matrix[:, 0]) == pytest.approx(1)


def test_the_released_noise_is_white_noise_of_the_charged_size_behind_the_matrix():
    column = np.array([0.9, 0.5, 0.3, 0, 0, 0]) / np.sqrt(1.15)
    white = np.tril(toeplitz(column)) @ [one.finish() for one in steps(6, size=200_000)]
    assert np.cov(white) == pytest.approx(4 * np.eye(6), abs=0.07)


def test_a_group_follows_from_the_users_key_and_the_secret_alone():
    keys = list(range(3000))
    found = groups(keys)
    assert groups(keys[::-7]) == {key: found[key] for key in keys[::-7]}
    other = groups(keys, seed=1)
    pairs = np.bincount([3 * found[key] + other[key] for key in keys])
    assert 0 < np.sum((pairs - 3000 / 9) ** 2 / (3000 / 9)) < chi2.isf(1e-6, 8)


def test_a_step_samples_its_group_independently_at_the_charged_rate():
    keys = list(range(600))
    found, opened = groups(keys), steps(900, keys)
    assert all(found[user] == step % 3 for step, one in enumerate(opened) for user in one.cohort)
    members, sizes = list(found.values()).count(0), [len(one.cohort) for one in opened[::3]]
    assert opened[0].release.sampling_rate == pytest.approx(0.3)
    assert np.mean(sizes) == pytest.approx(0.3 * members, abs=2)
    assert np.var(sizes) == pytest.approx(0.21 * members, rel=0.4)


def test_each_cycle_is_charged_at_its_first_step_and_then_passes_a_full_cap():
    ledger = fedpriv.Ledger(cap=(1.7, 1e-5))
    with pytest.raises(fedpriv.InputError, match="cap"):
        steps(30, ledger=ledger)
    cycles = len(ledger) // 3
    rates = [charge.release.sampling_rate for charge in ledger]
    assert cycles > 0
    assert rates == pytest.approx([0.3, 0, 0] * cycles)
    assert list(ledger.costs().values()) == [cycles]


def test_no_ledger_takes_a_free_step_that_nothing_in_it_has_paid_for():
    first, second, third = (one.release for one in steps(3))
    ledger = fedpriv.Ledger()
    with pytest.raises(fedpriv.InputError, match="does not follow"):
        ledger.include([Charge("id", "", second)])
    with pytest.raises(fedpriv.InputError, match="No accountant here knows"):
        ledger.charge(replace(first, sampling_rate=0.0))
    ledger.charge(first)
    other_column = second.details | {"coefficients": [1.0, 0.0, 0.0]}
    for stray in (third, replace(second, details=other_column), replace(second, clip_norm=9.0)):
        with pytest.raises(fedpriv.InputError, match="does not follow"):
            ledger.charge(stray)
    ledger.charge(second)
    with pytest.raises(fedpriv.InputError, match="already holds this step"):
        ledger.charge(second)


@pytest.mark.parametrize("column", [(1, 0.5), (0, 0, 0), (1, np.nan, 0), (0.1, 0.9, 0), (1, -1, 0)])
def test_damaged_coefficients_are_refused(column):
    with pytest.raises(fedpriv.InputError, match="coefficient"):
        BandedNoise(bands=3, coefficients=column)


@pytest.mark.parametrize(
    ("size", "aim", "bands"),
    [
        (SMALL, Aim(delta=1114**-1.1, epsilon=8), [5]),
        (SMALL, Aim(delta=1114**-1.1, noise_multiplier=1.3679), [5]),
        (HEADLINE, Aim(delta=1e-9, epsilon=4.6), [12, 14, 16, 20]),  # within 0.2% of each other
        (SMALL, Aim(delta=1e-5, noise_multiplier=0), [1]),
        (RunSize(10, 6, 50), Aim(delta=1e-5, epsilon=8), [1]),
    ],
)
def test_the_default_is_the_number_of_bands_that_leaves_the_least_noise(size, aim, bands):
    assert best_options(BandedNoise, size, {}, aim)["bands"] in bands


@pytest.mark.parametrize("unknown", ["noise_multiplier", "rounds", "users_per_round"])
def test_plan_solves_for_each_unknown(unknown):
    given = {"users_per_round": 100, "rounds": 200, "noise_multiplier": 1.2}
    fixed = {"users": 10_000, "mechanism": "banded", "accountant": "moments"}
    found = fedpriv.plan(**fixed, **given | {unknown: None}, epsilon=4)
    assert (found.bands > 1, 3.7 < found.epsilon <= 4) == (True, True)
    solved = given | {unknown: getattr(found, unknown)}
    assert fedpriv.plan(**fixed, **solved, bands=found.bands).epsilon == found.epsilon
    if unknown != "noise_multiplier":
        solved[unknown] += 1
        assert fedpriv.plan(**fixed, **solved, bands=found.bands).epsilon > 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mechanism=banded --bands=10", "only 9 groups"),
        ("--mechanism=banded --bands=0", "--bands"),
        ("--mechanism=banded --bands=999", "the limit is 256"),
        ("--bands=2", "needs --mechanism banded"),
    ],
)
def test_impossible_bands_are_refused(cli, flags, message):
    given = "plan --users=1114 --users-per-round=120 --rounds=100 --epsilon=8"
    status, _, err = cli(*given.split(), *flags.split())
    assert (status, message in err) == (2, True)
