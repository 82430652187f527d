import math

import pytest

from fedpriv.accounting.accountants import account, default_delta, format_delta, format_epsilon
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.accounting.running import running_guarantee
from fedpriv.errors import InputError

# McMahan et al. (2018), Table 2 and text: users, users a round, rounds, epsilon at z = 1.
PAPER = [
    (763_430, 5000, 5000, 4.634),
    (763_430, 1667, 5000, 2.314),
    (763_430, 1250, 5000, 2.038),
    (10**8, 5000, 5000, 1.152),
    (10**8, 1667, 5000, 0.991),
    (10**8, 1250, 5000, 0.987),
    (763_430, 1250, 3000, 1.97),
    (763_430, 5000, 3000, 3.81),
    (763_430, 5000, 20_000, 8.92),
]
# Its Table 1, at delta = users ** -1.1: users, users a round, z, and epsilon by rounds.
PAPER_BY_ROUNDS = [
    (10**5, 100, 1, {1: 0.97, 100: 1.00, 10**4: 1.18, 10**6: 7.50}),
    (10**6, 10, 1, {1: 0.68, 100: 0.69, 10**4: 0.69, 10**6: 0.73}),
    (10**6, 1000, 1, {1: 1.17, 100: 1.20, 10**4: 1.39, 10**6: 8.13}),
    (10**6, 10**4, 1, {1: 1.73, 100: 2.08, 1000: 3.06, 10**4: 8.49, 10**6: 187.01}),
    (10**6, 1000, 3, {1: 0.47, 100: 0.48, 10**4: 0.49, 10**6: 1.95}),
    (10**9, 1000, 1, {1: 0.84, 100: 0.84, 10**4: 0.88, 10**6: 0.88}),
]


@pytest.mark.parametrize(("users", "cohort", "rounds", "published"), PAPER)
def test_the_moments_accountant_gives_the_papers_runs(users, cohort, rounds, published):
    found = account({(cohort / users, 1.0): rounds}, 1e-9, "moments").epsilon
    assert found == pytest.approx(published, abs=0.01)


@pytest.mark.parametrize(("users", "cohort", "noise", "published"), PAPER_BY_ROUNDS)
def test_the_moments_accountant_gives_the_papers_first_table(users, cohort, noise, published):
    step, delta = (cohort / users, noise), default_delta(users)
    found = {rounds: account({step: rounds}, delta, "moments").epsilon for rounds in published}
    assert found == pytest.approx(published, abs=0.01)


@pytest.mark.parametrize(
    ("step", "rounds", "delta", "rdp", "pld"),
    [
        ((5000 / 763_430, 1.0), 5000, 1e-9, 4.18329, 3.89883),
        ((0.01, 1.0), 100, 1e-5, 1.2141, 0.718),
        ((0.2, 1.0), 500, 1e-5, 43.362, 38.17),
        ((1.0, 10.0), 100, 1e-5, 4.72851, 4.37718),
    ],
)
def test_rdp_and_pld_match_dp_accounting_and_auto_takes_the_tighter(step, rounds, delta, rdp, pld):
    assert account({step: rounds}, delta, "rdp").epsilon == pytest.approx(rdp, rel=2e-4)
    best = account({step: rounds}, delta)
    assert (best.accountant, best.epsilon) == ("pld", pytest.approx(pld, rel=1e-3))


@pytest.mark.parametrize(
    ("step", "rounds", "delta"),
    [((0.01, 0.1), 10, 1e-5), ((0.01, 1.0), 100, 1e-16), ((0.01, 1.0), 10**6, 1e-6)],
)
def test_auto_falls_back_to_rdp_where_pld_is_unsafe(step, rounds, delta):
    assert account({step: rounds}, delta) == account({step: rounds}, delta, "rdp")


def test_pld_is_refused_where_it_is_unreliable():
    with pytest.raises(InputError, match="auto or rdp"):
        account({(0.01, 1.0): 100}, 1e-16, "pld")


@pytest.mark.parametrize("accountant", ["auto", "moments", "rdp", "pld"])
def test_no_rounds_cost_nothing_and_no_noise_costs_everything(accountant):
    assert account({(0.1, 1.0): 0}, 1e-5, accountant).epsilon == 0
    assert account({(0.1, 1.0): 5, (0.1, 0.0): 1}, 1e-5, accountant).epsilon == math.inf


@pytest.mark.parametrize("accountant", ["moments", "rdp", "pld"])
def test_different_steps_compose(accountant):
    def spend(schedule):
        return account(schedule, 1e-5, accountant, rough=True).epsilon

    mixed = spend({(0.05, 2.0): 30, (0.05, 2.0001): 70})
    assert mixed == pytest.approx(spend({(0.05, 2.0): 100}), rel=1e-3)


def test_rounding_never_turns_a_tiny_divergence_into_zero_epsilon():
    assert account({(1e-9, 50.0): 10**6}, 1e-12, "rdp").epsilon > 0


def test_the_exact_gaussian_formula_holds_over_a_wide_range():
    assert gaussian_epsilon(1, 1e-5) == pytest.approx(4.37718, abs=1e-5)
    assert gaussian_epsilon(1e-7, 1e-5) == 0
    assert gaussian_epsilon(1000, 1e-5) == pytest.approx(1000 * (500 + 4.2649), rel=1e-5)


def test_the_running_epsilon_is_a_close_rising_bound_that_ends_at_the_exact_one():
    step, rounds = (0.05, 1.5), [1, 2, 128, 129, 131, 299, 300, 301]
    curve = [running_guarantee({step: t}, {step: 301}, 1e-5, "auto").epsilon for t in rounds]
    exact = [account({step: t}, 1e-5).epsilon for t in rounds]
    assert curve == sorted(curve)
    assert all(true <= shown <= 1.015 * true for true, shown in zip(exact, curve, strict=True))
    assert curve[-1] == exact[-1]


def test_a_plan_that_was_overrun_no_longer_caps_the_running_epsilon():
    step = (0.05, 1.5)
    shown = running_guarantee({step: 100}, {step: 10}, 1e-5, "auto").epsilon
    assert shown >= account({step: 100}, 1e-5).epsilon


def test_printed_epsilon_is_rounded_up():
    assert [format_epsilon(x) for x in (4.6331, 8.0, math.inf)] == ["4.634", "8.000", "∞"]


def test_a_small_epsilon_keeps_its_significant_digits():
    small = (1e-6, 9.751e-7, 0.02831, 0.1, 0.0)
    assert list(map(format_epsilon, small)) == ["1e-06", "9.76e-07", "0.0284", "0.100", "0"]


def test_printed_delta_is_rounded_up():
    assert list(map(format_delta, (5.0119e-4, 1e-5, 0.001))) == ["0.000502", "1e-05", "0.001"]
