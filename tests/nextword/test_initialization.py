"""The bigram start, and the preset that is built on it."""

import pytest
import torch

from fedpriv.data.vocabulary import FIRST_WORD
from fedpriv.errors import InputError
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.shape import ModelShape
from fedpriv.runs.tasks.defaults import complete
from fedpriv.sweeps.plan import read_plan


def bigram_model(vocabulary=200, embedding=96, state=64, input_scale=4.0):
    torch.manual_seed(0)
    shape = ModelShape(
        vocabulary=vocabulary, embedding=embedding, state=state, unroll=1, input_scale=input_scale
    )
    return WordLSTM(shape, "bigram")


def test_it_starts_at_zipfs_law_whatever_came_before():
    logits = bigram_model()(torch.tensor([[5, 9, 150], [70, 3, 2]]))[..., FIRST_WORD:]
    zipf = 1 / torch.arange(FIRST_WORD, 200)
    torch.testing.assert_close(logits.softmax(-1), (zipf / zipf.sum()).expand(2, 3, -1))


@pytest.mark.parametrize("input_scale", [1.0, 4.0])
def test_a_small_step_on_one_row_fills_in_one_pair(input_scale):
    model = bigram_model(input_scale=input_scale)
    last, following, other = 120, 30, 121
    next_word_loss(model, (torch.tensor([[last]]), torch.tensor([[following]]))).backward()
    with torch.no_grad():
        gradient = model.embedding.grad[last]
        model.embedding[last] -= 0.25 * gradient / gradient.norm()
        best = model(torch.tensor([[last], [other]]))[:, 0, FIRST_WORD:].argmax(1) + FIRST_WORD
    assert best.tolist() == [following, FIRST_WORD]


@pytest.mark.parametrize("shape", [(4, 3, 1), (300, 8, 12), (50, 96, 5), (200_000, 4, 2)])
def test_every_shape_gets_rows_of_unit_length(shape):
    lengths = bigram_model(*shape).embedding.detach().norm(dim=1)
    torch.testing.assert_close(lengths, torch.ones(shape[0]))


def test_an_embedding_without_room_is_refused():
    with pytest.raises(InputError, match="at least 3"):
        complete({"preset": "accurate", "embedding_size": 2})


@pytest.mark.parametrize(
    ("given", "preset"),
    [
        ({}, "quick"),
        ({"mechanism": "ftrl"}, "quick"),
        ({"mechanism": "banded"}, "accurate"),
        ({"mechanism": "banded", "preset": "quick"}, "quick"),
        ({"mechanism": "banded", "init": "earlier"}, "quick"),
    ],
)
def test_a_new_model_with_banded_noise_gets_the_accurate_preset(given, preset):
    assert complete(given).architecture.preset == preset


@pytest.mark.parametrize(
    ("given", "rate"),
    [
        ({"epsilon": 2}, 0.36),
        ({"epsilon": 1000}, 1.44),
        ({"noise_multiplier": 0}, 1.44),
        ({"epsilon": 2, "public_start": True}, 0.14),
        ({"epsilon": 2, "public_users": 0.1}, 0.14),
        ({"preset": "quick", "mechanism": "ftrl"}, 4),
        ({"preset": "quick", "mechanism": "ftrl", "public_start": True}, 0.7),
    ],
)
def test_the_server_slows_down_for_a_small_budget_and_after_public_data(given, rate):
    assert complete({"preset": "accurate", **given}).training.server_lr == rate


@pytest.mark.parametrize(
    ("shared", "preset"), [({}, "quick"), ({"mechanism": "banded"}, "accurate")]
)
def test_variants_that_differ_in_their_mechanism_train_the_same_model(tmp_path, shared, preset):
    config = tmp_path / "compare.toml"
    config.write_text("".join(f'{name} = "{value}"\n' for name, value in shared.items()))
    variants = {
        "shared": {},
        "poisson": {"mechanism": "poisson"},
        "banded": {"mechanism": "banded"},
    }
    plan, _ = read_plan(config, {}, variants)
    assert {cell.settings().architecture.preset for cell in plan.cells()} == {preset}
