import numpy as np
import pytest
from scipy import stats

from fedpriv.accounting.gaussian import gaussian_noise_multiplier
from fedpriv.privacy import set_union
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.set_union import SetUnion


def select(users, words, index=0, **changes):
    settings = {"noise_std": 1.0, "extra_delta": 1e-6, "words_per_user": 4} | changes
    union = SetUnion(**settings, randomness=Randomness(0))
    return union.select(map(np.array, users), words, lambda _: index).tolist()


def test_the_noise_and_threshold_for_a_known_budget():
    noise = gaussian_noise_multiplier(1, 5e-7)
    assert noise == pytest.approx(4.3652, abs=1e-4)
    union = SetUnion(noise_std=noise, extra_delta=5e-7, words_per_user=100)
    assert union.threshold == pytest.approx(25.116, abs=1e-3)


def test_shared_words_are_found_in_order_and_repetition_does_not_help():
    users = [[1]] * 50 + [[2]] * 100 + [[3] * 10_000]
    assert select(users, 5) == [2, 1]


@pytest.mark.parametrize(("used", "named"), [([7], [7]), ([9, 8, 7, 6, 5, 4, 4], [4, 7, 8, 9])])
def test_a_user_adds_a_unit_vector_on_their_own_most_frequent_words(used, named, monkeypatch):
    monkeypatch.setattr(set_union, "gaussian_noise", lambda size, *_: np.zeros(size))
    for shift, expected in [(-1e-9, named), (1e-9, [])]:
        monkeypatch.setattr(SetUnion, "threshold", len(named) ** -0.5 + shift)
        assert sorted(select([used], 10)) == expected


def test_one_users_words_escape_as_often_as_delta_allows_and_no_more():
    escapes = sum(bool(select([[0, 1, 2, 3]], 4, index, extra_delta=0.2)) for index in range(3000))
    assert stats.binomtest(escapes, 3000, 0.2).pvalue > 1e-6


def test_the_charge_is_an_unsampled_gaussian_with_the_extra_delta():
    settings = {"noise_std": 3.0, "extra_delta": 1e-6, "words_per_user": 4}
    release = SetUnion(**settings).release
    assert (release.cost, release.clip_norm, release.seeded) == ((1, 3, 1e-6), 1, False)
    for name, value in {"noise_std": 0, "extra_delta": 0.6, "words_per_user": 0}.items():
        with pytest.raises(ValueError, match=name):
            SetUnion(**settings | {name: value})


def test_the_threshold_also_covers_a_user_with_a_single_word():
    union = SetUnion(noise_std=0.01, extra_delta=0.1, words_per_user=4)
    assert union.threshold == pytest.approx(1 + 0.01 * stats.norm.ppf(0.9))
