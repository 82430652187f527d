"""Local training in the native kernel, whose source is in native/."""

import ctypes
import dataclasses
import importlib.util
import math
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.errors import InputError
from fedpriv.nextword.sampled_softmax import SampledBatch, TouchedRows, WordSampler
from fedpriv.nextword.sampled_trainer import SampledTrainer
from fedpriv.nextword.sequences import Pair, UserSequences
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.updates import SparseUpdate, Update
from fedpriv.training.recipe import Recipe, Trainer

_LANES = {"avx512": 16, "avx2": 8, "portable": 4}  # floats in a vector; fastest build first
BFLOAT16 = "bfloat16"  # the build that rounds the operands of matrix products; never a default
_LINE = 16  # floats in a cache line; the kernel pads embedding and state sizes to this


class _Shape(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_int64) for name in ("vocabulary", "embedding", "state", "unroll")),
        ("input_scale", ctypes.c_float),
    ]


class _Job(ctypes.Structure):
    _fields_ = [
        *(
            (name, ctypes.c_void_p)
            for name in ("start", "update", "inputs", "targets", "sequences")
        ),
        ("batches", ctypes.c_int64),
        ("learning_rate", ctypes.c_float),
        ("shrinkage", ctypes.c_float),
        ("clip_norm", ctypes.c_float),
        ("per_layer", ctypes.c_bool),
        ("new_start", ctypes.c_bool),
    ]


class _Samples(ctypes.Structure):
    _fields_ = [
        ("row_count", ctypes.c_int64),
        *((name, ctypes.c_void_p) for name in ("rows", "sizes", "positions", "offsets")),
    ]


def available_builds() -> list[str]:
    """Return the float32 builds that are installed and that this processor runs, fastest first."""
    portable = _library("portable")
    widest = portable.fedpriv_widest_lanes() if portable else 0
    return [build for build, lanes in _LANES.items() if lanes <= widest and _library(build)]


def runs_bfloat16() -> bool:
    """Return whether the bfloat16 build is installed and this processor runs it."""
    portable = _library("portable")
    return bool(portable and portable.fedpriv_runs_bfloat16() and _library(BFLOAT16))


@cache
def _library(build: str) -> ctypes.CDLL | None:
    spec = importlib.util.find_spec(f"fedpriv.nextword._{build}")
    try:
        return ctypes.CDLL(spec.origin) if spec else None
    except OSError:  # built for another system
        return None


class Kernel:
    """One instance of the kernel, with its scratch memory."""

    def __init__(self, library: ctypes.CDLL, shape: ModelShape) -> None:
        self._shape = shape
        padded = dataclasses.replace(
            shape,
            embedding=math.ceil(shape.embedding / _LINE) * _LINE,
            state=math.ceil(shape.state / _LINE) * _LINE,
        )
        # Units added with zero weights have zero outputs and gradients, so they change nothing.
        self._positions = None if padded == shape else _positions(shape, padded)
        self._start, self._update = (_aligned_zeros(sum(padded.layout.sizes)) for _ in range(2))
        self._padded_width = padded.embedding
        self._loaded: NDArray[np.float32] | None = None

        library.fedpriv_create.restype = ctypes.c_void_p
        created = library.fedpriv_create(ctypes.byref(_Shape(**dataclasses.asdict(padded))))
        self._library, self._handle = library, ctypes.c_void_p(created)
        weakref.finalize(self, library.fedpriv_destroy, self._handle)

    def train(self, start: NDArray[np.float32], batches: Sequence[Pair], recipe: Recipe) -> Update:
        """Take a step on each (inputs, targets) batch, and return the weights minus `start`.

        The result is overwritten by the next call. `start` is copied once and then recognised by
        identity, so it must not be changed in place.
        """
        _require_below(self._shape.vocabulary, *(side for batch in batches for side in batch))
        self._run(self._library.fedpriv_train, start, batches, recipe)
        return self._result(self._shape.vocabulary, recipe)

    def train_sampled(
        self, start: NDArray[np.float32], batches: list[SampledBatch], recipe: Recipe
    ) -> SparseUpdate:
        """Do the same with each batch's softmax over its own words."""
        for batch in batches:
            _require_below(len(batch.words), batch.inputs, batch.targets)
        _require_below(self._shape.vocabulary, *(batch.words for batch in batches))
        touched = TouchedRows.of(batches)
        sizes = np.array([len(batch.words) for batch in batches], np.int32)
        offsets = np.concatenate([batch.offsets for batch in batches], dtype=np.float32)
        arrays = (touched.rows, sizes, touched.positions, offsets)
        samples = _Samples(len(touched.rows), *(array.ctypes.data for array in arrays))
        pairs = [(batch.inputs, batch.targets) for batch in batches]
        self._run(self._library.fedpriv_train_sampled, start, pairs, recipe, ctypes.byref(samples))
        return SparseUpdate(
            table_shape=(self._shape.vocabulary, self._shape.embedding),
            rows=touched.rows,
            values=self._result(len(touched.rows), recipe),
        )

    def _run(
        self,
        function: Any,
        start: NDArray[np.float32],
        batches: Sequence[Pair],
        recipe: Recipe,
        *arguments: Any,
    ) -> None:
        sequences = np.array([len(inputs) for inputs, _ in batches], dtype=np.int32)
        inputs, targets = (
            np.concatenate([batch[side].T.ravel() for batch in batches], dtype=np.int32)
            for side in range(2)
        )
        if not inputs.size == targets.size == sequences.sum() * self._shape.unroll:
            raise ValueError("a batch does not fit the model's unroll length")
        new_start = start is not self._loaded
        if new_start:
            self._start[slice(None) if self._positions is None else self._positions] = start
            self._loaded = start
        job = _Job(
            *(a.ctypes.data for a in (self._start, self._update, inputs, targets, sequences)),
            len(batches),
            recipe.client_lr,
            recipe.shrinkage,
            recipe.clipping.clip_norm if recipe.clip_every_batch else math.inf,
            recipe.clipping.mode == "per-layer",
            new_start,
        )
        function.restype = ctypes.c_bool
        if not function(self._handle, ctypes.byref(job), *arguments):
            raise MemoryError("the kernel ran out of memory")

    def _result(self, rows: int, recipe: Recipe) -> Update:
        """Return the last job's update, in which the embedding has so many rows."""
        update = self._unpadded_update(rows)
        if recipe.l2_penalty:
            update *= recipe.shrinkage  # the kernel shrinks only between steps
        return update

    def _unpadded_update(self, rows: int) -> Update:
        absent = (self._shape.vocabulary - rows) * self._padded_width
        if self._positions is None:
            return self._update[: len(self._update) - absent]
        width = self._shape.embedding
        rest = self._positions[self._shape.vocabulary * width :] - absent
        return self._update.take(np.concatenate([self._positions[: rows * width], rest]))


class NativeTrainer:
    """Trains the LSTM with the native kernel. Its workers never import torch."""

    def __init__(self, users: UserSequences, shape: ModelShape, build: str) -> None:
        # A cluster's worker may lack the server's instruction set. Float32 builds stand in for
        # each other but not for bfloat16: an update would then depend on which worker got it.
        if build != BFLOAT16:
            builds = available_builds()
            library = _library(builds[0] if builds and build not in builds else build)
        elif runs_bfloat16():
            library = _library(build)
        else:
            raise InputError(
                "The bfloat16 backend needs a processor with AVX-512 BF16 on every worker, and a "
                "compiler that knew it at installation. Set `backend` to auto."
            )
        if library is None:
            raise RuntimeError("the native kernel is not built here; reinstall with a compiler")
        self._users, self._shape, self._build = users, shape, build
        self._kernel = Kernel(library, shape)
        self.backend = f"native-{build}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._users, self._shape, self._build)

    def key(self, user: int) -> int:
        """Return the hash of the user's id."""
        return self._users.key(user)

    def examples(self, user: int) -> int:
        """Return the user's number of words."""
        return self._users.tokens(user)

    def update(
        self, start: NDArray[np.float32], user: int, recipe: Recipe, rng: np.random.Generator
    ) -> Update:
        """Run the recipe on the user's words, and return the trained weights minus `start`."""
        return self._kernel.train(start, self._users.batches(user, recipe, rng), recipe)

    def train_sampled(
        self, start: NDArray[np.float32], batches: list[SampledBatch], recipe: Recipe
    ) -> SparseUpdate:
        """Take the steps of a `SampledTrainer`."""
        return self._kernel.train_sampled(start, batches, recipe)


def native_trainer(
    users: UserSequences, shape: ModelShape, build: str, sampler: WordSampler | None
) -> Trainer:
    """Return the trainer for the sampled softmax, or without a sampler for the full one."""
    trainer = NativeTrainer(users, shape, build)
    return trainer if sampler is None else SampledTrainer(users, sampler, trainer)


def _require_below(limit: int, *arrays: NDArray[np.int32]) -> None:
    """Refuse empty arrays and ids out of range: the kernel indexes memory with them, unchecked."""
    ids = np.concatenate(arrays, axis=None)
    if not all(array.size for array in arrays) or ids.min() < 0 or ids.max() >= limit:
        raise ValueError("a batch is empty, or does not fit the model's vocabulary")


def _aligned_zeros(size: int) -> NDArray[np.float32]:
    memory = np.zeros(size + _LINE, dtype=np.float32)
    first = -memory.ctypes.data // memory.itemsize % _LINE
    return memory[first : first + size]


def _positions(shape: ModelShape, padded: ModelShape) -> NDArray[np.intp]:
    """Return where each of the model's coordinates lies in the padded model."""
    everywhere = padded.layout.split(np.arange(sum(padded.layout.sizes)))
    kept = {}
    for name, dimensions in shape.layout.shapes.items():
        positions = everywhere[name]
        if name.startswith("lstm."):  # four gates, each padded by itself
            positions = positions.reshape(4, padded.state, *positions.shape[1:])
            dimensions = (4, shape.state, *dimensions[1:])
        kept[name] = positions[tuple(map(slice, dimensions))]
    return shape.layout.flatten(kept, np.intp)
