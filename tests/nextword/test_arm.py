"""The kernel, compiled for 64-bit ARM and run under qemu, trains as it does here."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from fedpriv.nextword import kernel
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe

COMPILER, EMULATOR = shutil.which("aarch64-linux-gnu-g++"), shutil.which("qemu-aarch64")
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-static"]  # the package's, and no libraries


@pytest.mark.slow
@pytest.mark.skipif(not (COMPILER and EMULATOR), reason="needs g++-aarch64-linux-gnu and qemu-user")
def test_the_same_update_up_to_rounding(tmp_path):
    source, native = (
        Path(__file__).with_name("kernel_main.cpp"),
        Path(kernel.__file__).with_name("native"),
    )
    subprocess.run([COMPILER, *FLAGS, f"-I{native}", source, "-o", tmp_path / "arm"], check=True)
    shape = ModelShape(vocabulary=203, embedding=32, state=48, unroll=5, input_scale=4.0)
    rng = np.random.default_rng(0)
    start = rng.normal(0, 0.2, sum(shape.layout.sizes)).astype(np.float32)
    batches = [tuple(rng.integers(1, 203, (2, rows, 5), np.int32)) for rows in (8, 8, 3)]
    steps = {"batch_size": 8, "local_epochs": 1, "single_step": False, "clip_every_batch": True}
    recipe = Recipe(client_lr=0.5, clipping=Clipping(0.25), **steps)
    expected = kernel.Kernel(kernel._library("portable"), shape).train(start, batches, recipe)

    arrays = [np.array([203, 32, 48, 5, 3, len(start)]), np.array([4, 0.5, 0.25], np.float32)]
    arrays += [start, np.zeros_like(start)]
    arrays += [np.concatenate([batch[side].T.ravel() for batch in batches]) for side in range(2)]
    arrays.append(np.array([8, 8, 3], np.int32))
    job = b"".join(np.int64(array.nbytes).tobytes() + array.tobytes() for array in arrays)
    found = np.frombuffer(subprocess.check_output([EMULATOR, tmp_path / "arm"], input=job), "<f4")
    assert np.linalg.norm(found - expected) < 1e-5 * np.linalg.norm(expected)
