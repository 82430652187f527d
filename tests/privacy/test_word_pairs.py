import numpy as np
import pytest
from scipy import stats

from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.accounting.ledger import Ledger
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.word_pairs import PairCounter

OTHERS = [np.array([0, 0, 3]), np.array([3, 4, 5, 5])]


def exact(users):
    return PairCounter(noise_multiplier=0).count(users, 8, Ledger().charge)


def test_a_user_adds_the_roots_of_their_counts_at_norm_one():
    totals = exact([np.repeat([2, 5], [9, 16])])
    assert totals == pytest.approx([0, 0, 3 / 5, 0, 0, 4 / 5, 0, 0], rel=1e-5)


@pytest.mark.parametrize(
    ("pairs", "moved"),
    [
        ([3], 1),
        ([3] * 100_000, 1),
        (list(range(8)) * 7, 1),
        ([], 0),
        ([1, 8], 0),  # outside the table
        ([-1, 7], 0),  # which would both be the last cell
    ],
)
def test_one_user_moves_the_table_by_at_most_one(pairs, moved):
    change = np.linalg.norm(exact([*OTHERS, np.array(pairs, dtype=int)]) - exact(OTHERS))
    assert change <= 1
    assert change == pytest.approx(moved, abs=1e-5)


def test_every_cell_gets_the_noise_that_was_charged_even_if_nobody_wrote_its_pair():
    ledger, cells = Ledger(), 200_000
    counter = PairCounter(noise_multiplier=0.7, randomness=Randomness(0))
    first, second = (counter.count(OTHERS, cells, ledger.charge)[8:] for _ in range(2))
    charged = next(iter(ledger)).release
    noise_std = charged.noise_multiplier * charged.clip_norm
    assert np.all(first != 0)
    assert stats.kstest(first / noise_std, "norm").pvalue > 1e-6
    assert stats.kstest(first / (1.05 * noise_std), "norm").pvalue < 1e-6
    assert abs(np.corrcoef(first, second)[0, 1]) < 5 / np.sqrt(cells)


def test_the_charge_is_one_unsampled_gaussian(tmp_path):
    PairCounter(noise_multiplier=2).count(OTHERS, 8, Ledger(tmp_path / "ledger.jsonl").charge)
    ledger = Ledger(tmp_path / "ledger.jsonl")
    assert ledger.epsilon(1e-5) == gaussian_epsilon(mu=1 / 2, delta=1e-5)
    assert ledger.caveats() == {}


def test_nothing_is_read_or_drawn_if_the_charge_is_refused(monkeypatch):
    monkeypatch.setattr(Randomness, "stream", lambda *_: 1 / 0)
    users = iter(OTHERS)
    with pytest.raises(ValueError, match="cap"):
        PairCounter(noise_multiplier=0.1).count(users, 8, Ledger(cap=(1, 1e-5)).charge)
    assert len(list(users)) == 2
