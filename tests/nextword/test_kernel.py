"""The native kernel against float64 autograd."""

import ctypes
import dataclasses
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from fedpriv.errors import InputError
from fedpriv.nextword import kernel
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.sampled_softmax import WordSampler
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.updates import dense
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe

SHAPE = ModelShape(vocabulary=403, embedding=32, state=48, unroll=5, input_scale=3.0)
RECIPE = Recipe(
    client_lr=0.5,
    batch_size=None,
    local_epochs=1,
    single_step=False,
    clipping=Clipping(1e6),
    clip_every_batch=True,
)
COMPILER = shutil.which("c++")
# AVX-512's vector length and tiles, in instructions that any processor has.
EMULATED = pytest.param("emulated-avx512", marks=pytest.mark.slow)
needs_bfloat16 = pytest.mark.skipif(not kernel.runs_bfloat16(), reason="needs AVX-512 BF16")
BFLOAT16 = pytest.param(kernel.BFLOAT16, marks=needs_bfloat16)


@pytest.fixture(scope="module", params=[*kernel.available_builds(), EMULATED, BFLOAT16])
def library(request, tmp_path_factory):
    if request.param != "emulated-avx512":
        return kernel._library(request.param)
    if COMPILER is None:
        pytest.skip("needs a C++ compiler")
    built = tmp_path_factory.mktemp("kernel") / "emulated.so"
    source = Path(kernel.__file__).parent / "native" / "avx512.cpp"
    command = [COMPILER, "-std=c++17", "-O1", "-w", "-shared", "-fPIC", source, "-o", built]
    subprocess.run(command, check=True, capture_output=True)
    return ctypes.CDLL(built)


def make_batches(shape, sizes):
    rng = np.random.default_rng(0)
    batches = [rng.integers(1, shape.vocabulary, (2, n, shape.unroll), np.int32) for n in sizes]
    batches[-1][:, -1, 1:] = 0  # the last sequence is padded
    return [tuple(batch) for batch in batches]


def make_model(shape):
    torch.manual_seed(0)
    model = WordLSTM(shape)
    with torch.no_grad():
        model.embedding *= 0.5 + torch.rand(shape.vocabulary, 1)  # rows drift from unit length
    return model


def reference_loss(model, batch):
    """For a sampled batch, the full model's logits of its words."""
    if len(batch) == 2:
        return next_word_loss(model, tuple(map(torch.from_numpy, batch)))
    inputs, targets, words, offsets = map(torch.from_numpy, batch)
    logits = model(words[inputs])[..., words] + offsets
    return torch.nn.functional.cross_entropy(logits.mT, targets.long(), ignore_index=0)


def autograd_update(model, batches, recipe):
    weights = list(model.double().parameters())
    start = [w.detach().clone() for w in weights]
    for number, batch in enumerate(batches, start=1):
        loss = reference_loss(model, batch)
        steps = zip(weights, start, torch.autograd.grad(loss, weights), strict=True)
        update = [(w - s - recipe.client_lr * g).detach() for w, s, g in steps]
        update = [part / (1 + recipe.client_lr * recipe.l2_penalty) for part in update]
        norms = torch.stack([part.norm() for part in update])
        norms = norms * 7**0.5 if recipe.clipping.mode == "per-layer" else norms.norm().expand(7)
        if recipe.clip_every_batch and number < len(batches):
            factors = (recipe.clipping.clip_norm / norms).clamp(max=1)
            update = [part * factor for part, factor in zip(update, factors, strict=True)]
        for w, s, part in zip(weights, start, update, strict=True):
            w.data = s + part
    return torch.cat([part.flatten() for part in update]).numpy()


def is_bfloat16(library):
    return kernel.runs_bfloat16() and library is kernel._library(kernel.BFLOAT16)


def sampled(shape, batches, words):
    return WordSampler(shape.vocabulary, words).sample_each(batches, np.random.default_rng(0))


def assert_matches(library, shape, sizes, recipe=RECIPE, model=None, tolerance=None, words=None):
    tolerance = tolerance or (1e-2 if is_bfloat16(library) else 1e-4)  # 8 bits against 24
    model, batches = model or make_model(shape), make_batches(shape, sizes)
    start = shape.layout.flatten(to_arrays(model), np.float32)
    train = kernel.Kernel(library, shape).train
    if words is not None:
        train, batches = kernel.Kernel(library, shape).train_sampled, sampled(shape, batches, words)
    found = shape.layout.split(dense(train(start, batches, recipe)))
    for name, expected in shape.layout.split(autograd_update(model, batches, recipe)).items():
        error = np.linalg.norm(found[name] - expected)
        assert error <= tolerance * np.linalg.norm(expected), name


@pytest.mark.skipif(COMPILER is None, reason="needs a C++ compiler")
def test_the_install_built_a_kernel():
    assert "portable" in kernel.available_builds()


@pytest.mark.parametrize("sizes", [[8], [1], [8, 8, 3], [2, 13], [32], [75, 33]])
def test_any_batch_sizes_ragged_ones_included(library, sizes):
    assert_matches(library, SHAPE, sizes)


@pytest.mark.parametrize(
    "dimensions",
    [(4, 2, 1, 2), (192, 16, 16, 1), (193, 5, 7, 3), (384, 17, 33, 12), (10_003, 96, 256, 10)],
)
def test_any_model_size(library, dimensions):
    vocabulary, embedding, state, unroll = dimensions
    shape = ModelShape(
        vocabulary=vocabulary, embedding=embedding, state=state, unroll=unroll, input_scale=1
    )
    assert_matches(library, shape, [8, 5])


@pytest.mark.parametrize("clip_norm", [0.05, 1e6])
def test_the_l2_penalty(library, clip_norm):
    recipe = dataclasses.replace(RECIPE, l2_penalty=0.8, clipping=Clipping(clip_norm))
    assert_matches(library, SHAPE, [8, 8, 3], recipe)


@pytest.mark.parametrize("every_batch", [True, False])
@pytest.mark.parametrize("mode", ["flat", "per-layer"])
def test_clipping_after_every_batch(library, mode, every_batch):
    recipe = dataclasses.replace(
        RECIPE, clipping=Clipping(0.05, mode), clip_every_batch=every_batch
    )
    assert_matches(library, SHAPE, [8, 8, 8, 3], recipe)


@pytest.mark.parametrize("sizes", [[8], [8, 8, 3], [75, 33]])
@pytest.mark.parametrize("words", [1, 40, 300])
def test_the_sampled_softmax(library, sizes, words):
    assert_matches(library, SHAPE, sizes, words=words)


@pytest.mark.parametrize("mode", ["flat", "per-layer"])
def test_the_sampled_softmax_with_clipping_a_penalty_and_odd_sizes(library, mode):
    shape = dataclasses.replace(SHAPE, embedding=17, state=5)
    recipe = dataclasses.replace(RECIPE, l2_penalty=0.3, clipping=Clipping(0.05, mode))
    assert_matches(library, shape, [4, 4, 4, 3], recipe, words=40)


def test_nothing_carries_over_between_users_of_the_sampled_softmax(library):
    start = SHAPE.layout.flatten(to_arrays(make_model(SHAPE)), np.float32)
    batches, used = sampled(SHAPE, make_batches(SHAPE, [3, 2]), 40), kernel.Kernel(library, SHAPE)
    reckless = dataclasses.replace(RECIPE, client_lr=float("inf"))
    earlier = sampled(SHAPE, make_batches(SHAPE, [50, 7]), 200)
    assert np.isnan(used.train_sampled(start, earlier, reckless).values).any()
    fresh = kernel.Kernel(library, SHAPE).train_sampled(start, batches, RECIPE)
    assert np.array_equal(used.train_sampled(start, batches, RECIPE).values, fresh.values)


@pytest.mark.parametrize("part", ["inputs", "targets", "words"])
def test_ids_outside_a_sample_never_reach_the_kernel(library, part):
    (batch,) = sampled(SHAPE, make_batches(SHAPE, [2]), 40)
    getattr(batch, part)[-1] = SHAPE.vocabulary if part == "words" else len(batch.words)
    start = np.ones(sum(SHAPE.layout.sizes), np.float32)
    with pytest.raises(ValueError, match="vocabulary"):
        kernel.Kernel(library, SHAPE).train_sampled(start, [batch], RECIPE)


def test_large_logits_and_saturated_gates(library):
    if is_bfloat16(library):
        pytest.skip("eight bits cannot tell logits near 300 apart")
    model = make_model(SHAPE)
    with torch.no_grad():
        model.projection.weight *= 3000
        model.lstm.bias_ih_l0[::5] = 200
        model.lstm.bias_ih_l0[1::7] = -200
        assert model(torch.tensor([[5, 6, 7]])).max() > 300
    assert_matches(library, SHAPE, [40], model=model, tolerance=2e-3)


def test_a_worker_without_bfloat16_does_not_fall_back_to_float32(monkeypatch):
    monkeypatch.setattr(kernel, "runs_bfloat16", lambda: False)
    with pytest.raises(InputError, match="AVX-512 BF16"):
        kernel.NativeTrainer(None, SHAPE, kernel.BFLOAT16)


def test_nothing_carries_over_from_a_user_whose_training_blew_up(library):
    start = SHAPE.layout.flatten(to_arrays(make_model(SHAPE)), np.float32)
    batches, used = make_batches(SHAPE, [3, 2]), kernel.Kernel(library, SHAPE)
    reckless = dataclasses.replace(RECIPE, client_lr=float("inf"))
    assert np.isnan(used.train(start, make_batches(SHAPE, [50, 50, 7]), reckless)).any()
    fresh = kernel.Kernel(library, SHAPE).train(start, batches, RECIPE)
    assert np.array_equal(used.train(start, batches, RECIPE), fresh)


def test_nothing_carries_over_from_the_last_rounds_model(library):
    start = SHAPE.layout.flatten(to_arrays(make_model(SHAPE)), np.float32)
    batches, used = make_batches(SHAPE, [3]), kernel.Kernel(library, SHAPE)
    used.train(2 * start, batches, RECIPE)
    fresh = kernel.Kernel(library, SHAPE).train(start, batches, RECIPE)
    assert np.array_equal(used.train(start, batches, RECIPE), fresh)


@pytest.mark.parametrize("word", [-1, SHAPE.vocabulary])
def test_words_outside_the_vocabulary_never_reach_the_kernel(library, word):
    batches = make_batches(SHAPE, [2])
    batches[0][0][0, 0] = word
    start = np.ones(sum(SHAPE.layout.sizes), np.float32)
    with pytest.raises(ValueError, match="vocabulary"):
        kernel.Kernel(library, SHAPE).train(start, batches, RECIPE)
