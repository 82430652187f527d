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
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import Clipping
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


def autograd_update(model, batches, recipe):
    weights = list(model.double().parameters())
    start = [w.detach().clone() for w in weights]
    for number, batch in enumerate(batches, start=1):
        loss = next_word_loss(model, tuple(map(torch.from_numpy, batch)))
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


def assert_matches(library, shape, sizes, recipe=RECIPE, model=None, tolerance=None):
    tolerance = tolerance or (1e-2 if is_bfloat16(library) else 1e-4)  # 8 bits against 24
    model, batches = model or make_model(shape), make_batches(shape, sizes)
    start = shape.layout.flatten(to_arrays(model), np.float32)
    found = shape.layout.split(kernel.Kernel(library, shape).train(start, batches, recipe).copy())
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
