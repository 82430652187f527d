"""The sample of words, and runs that use it. The kernel's own tests are in test_kernel.py."""

import numpy as np
import pytest
import torch

import fedpriv
from fedpriv.errors import InputError
from fedpriv.nextword.sampled_softmax import WordSampler
from fedpriv.privacy.clipping import ClippedSum
from fedpriv.privacy.updates import SparseUpdate
from fedpriv.training.parameters import to_arrays

BATCH = (np.int32([[2, 900, 7], [555, 3, 0]]), np.int32([[900, 7, 900], [3, 0, 0]]))

pytestmark = pytest.mark.usefixtures("blank_figures")


def draw(times, size=50, vocabulary=1003, batch=BATCH):
    return WordSampler(vocabulary, size).sample_each([batch] * times, np.random.default_rng(0))


def test_a_batch_keeps_its_words_and_they_stand_only_for_themselves():
    for batch in draw(100):
        assert np.array_equal(batch.words[np.stack([batch.inputs, batch.targets])], BATCH)
        assert not batch.offsets[np.stack([batch.inputs, batch.targets])].any()


@pytest.mark.parametrize("size", [1, 2, 50, 501, 999, 1000])
def test_the_sample_has_its_size_and_its_weights_cover_the_vocabulary(size):
    (batch,) = draw(1, size, batch=(np.int32([[2]]), np.int32([[1]])))
    assert batch.words[:3].tolist() == [0, 1, 2]
    assert len(set(batch.words)) == len(batch.words) == 3 + size
    assert np.exp(batch.offsets).sum() == pytest.approx(1003)


def test_every_word_has_the_weight_one_on_average():
    """So the denominator is unbiased, whatever the logits. False alarms are below 1e-5."""
    times, weights = 5000, np.zeros(203)
    for batch in draw(times, 40, 203, (np.int32([[2, 150]]), np.int32([[150, 7]]))):
        weights[batch.words] += np.exp(batch.offsets) / times
    widest = max(np.exp(batch.offsets).max() for batch in draw(5, 40, 203, (np.int32([[2]]),) * 2))
    assert np.abs(weights - 1).max() < 6 * np.sqrt(widest / times)
    assert weights[100:].mean() == pytest.approx(1, abs=0.005)


def test_the_most_frequent_words_are_always_there():
    for batch in draw(5, 1024, 10_003):
        assert batch.words[:200].tolist() == list(range(200))


def weights(settings):
    model = fedpriv.simulate(**{"seed": 1, "rounds": 2, "quiet": True} | settings).model
    return np.concatenate([array.ravel() for array in to_arrays(model).values()])


@pytest.fixture
def sampled(tiny):
    return tiny | {"sampled_softmax": 20, "server_optimizer": "plain", "batch_size": 2, "rounds": 2}


def unchanged(update):
    return update


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


def test_every_backend_and_hook_trains_alike_and_not_as_the_full_softmax_does(sampled):
    expected = weights(sampled | {"backend": "pytorch"})
    for other in (
        {},
        {"backend": "batched"},
        {"update_transform": unchanged},
        {"client_optimizer": plain_sgd, "backend": "pytorch"},
    ):
        assert weights(sampled | other) == pytest.approx(expected, abs=2e-6), other
    assert weights(sampled | {"sampled_softmax": None}) != pytest.approx(expected, abs=1e-4)


def test_a_sample_as_large_as_the_vocabulary_is_the_full_softmax(tiny):
    assert np.array_equal(weights(tiny | {"sampled_softmax": 300}), weights(tiny))


@pytest.mark.parametrize("backend", ["auto", "pytorch"])
def test_updates_reach_the_sum_sparse_and_noise_still_covers_every_row(
    sampled, backend, monkeypatch
):
    added, real = [], ClippedSum.add
    monkeypatch.setattr(ClippedSum, "add", lambda *given: (added.append(given[1]), real(*given)))
    settings = sampled | {
        "backend": backend,
        "algorithm": "fedsgd",
        "rounds": 1,
        "users_per_round": 4,
    }
    noised, plain = weights(settings), weights(settings | {"noise_multiplier": 0})
    assert {type(update) for update in added} == {SparseUpdate}
    assert len({row for update in added for row in update.rows}) < 150
    assert (noised != plain).all()


def test_other_models_refuse_it(regression):
    with pytest.raises(InputError, match="sampled_softmax"):
        fedpriv.simulate(regression(), sampled_softmax=20, workers=0)
