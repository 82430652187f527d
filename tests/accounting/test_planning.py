import dp_accounting
import pytest

import fedpriv

RUN = {"users": 1000, "users_per_round": 10, "noise_multiplier": 1.5, "rounds": 1000, "delta": 1e-5}


def recompute(plan):
    library = {"rdp": dp_accounting.rdp.RdpAccountant, "pld": dp_accounting.pld.PLDAccountant}
    noise = dp_accounting.GaussianDpEvent(plan.noise_multiplier)
    event = dp_accounting.PoissonSampledDpEvent(plan.users_per_round / plan.users, noise)
    return library[plan.accountant]().compose(event, plan.rounds).get_epsilon(plan.delta)


@pytest.mark.parametrize(
    ("accountant", "target"),
    [("rdp", 0.5), ("rdp", 50), ("auto", 0.5), ("auto", 2)]
    + [pytest.param("auto", target, marks=pytest.mark.slow) for target in (8, 50)],
)
def test_calibrated_noise_spends_nearly_all_of_the_target_and_never_more(accountant, target):
    plan = fedpriv.plan(**RUN | {"noise_multiplier": None}, epsilon=target, accountant=accountant)
    assert 0.99 * target <= recompute(plan) <= target
    assert plan.epsilon == pytest.approx(recompute(plan), rel=1e-6)


@pytest.mark.parametrize("accountant", ["auto", "moments", "rdp"])
@pytest.mark.parametrize("unknown", ["rounds", "users_per_round"])
def test_a_solved_count_is_the_largest_that_fits(unknown, accountant):
    run = RUN | {"accountant": accountant}
    found = getattr(fedpriv.plan(**run | {unknown: None}, epsilon=2), unknown)
    assert fedpriv.plan(**run | {unknown: found}).epsilon <= 2
    assert fedpriv.plan(**run | {unknown: found + 1}).epsilon > 2


def test_a_generous_budget_admits_everyone():
    plan = fedpriv.plan(users=50, noise_multiplier=5, rounds=2, epsilon=10, accountant="rdp")
    assert plan.users_per_round == 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epsilon": 1}, "exactly three"),
        ({"rounds": None}, "exactly three"),
        ({"users_per_round": 1001}, "users_per_round"),
        ({"delta": 1}, "delta"),
        ({"rounds": 2.5}, "rounds"),
        ({"noise_multiplier": float("nan")}, "noise_multiplier"),
        ({"accountant": "prv"}, "accountant"),
        ({"noise_multiplier": None, "epsilon": 0.1, "accountant": "moments"}, "out of reach"),
        ({"rounds": None, "epsilon": 0.001}, "out of reach"),
    ],
)
def test_bad_questions_are_refused(change, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.plan(**RUN | change)
