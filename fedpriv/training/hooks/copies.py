"""Each user's own copy of the hooks, and the checks on them that need nobody's data."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from fedpriv.errors import InputError, warn
from fedpriv.privacy.clipping import Update
from fedpriv.training.cloning import Cloner, FunctionCloner
from fedpriv.training.failures import HookError, describe_error
from fedpriv.training.hooks.shared_state import refusing_writes
from fedpriv.training.hooks.spec import Hooks, OtherHooksError
from fedpriv.training.local import preserved_generators, seed_generators

Functions = Mapping[str, Callable[..., Any]]  # by setting


class HookCopies:
    """Copies a user's hooks together, so that they may talk to each other.

    The functions that the researcher gave are never called themselves.
    """

    def __init__(self, hooks: Hooks) -> None:
        for setting, function in hooks.functions.items():
            try:
                with preserved_generators():
                    FunctionCloner(function)()
            except Exception as error:
                raise InputError(
                    f"`{setting}` cannot be copied ({describe_error(error)}), and every user needs "
                    "their own. Give plain Python, and keep open files, locks and progress bars "
                    "out of the variables that it uses."
                ) from error
        self._fresh = FunctionCloner(dict(hooks.functions))
        self._on_trial = Cloner(self._fresh()) if hooks.on_trial else None

    @contextmanager
    def for_user(self, rng: np.random.Generator) -> Iterator[Functions]:
        """Yield a copy. After the block, PyTorch's global settings are as they were."""
        dtype, device = torch.get_default_dtype(), torch.get_default_device()
        watch = refusing_writes(self._fresh.shared) if self._on_trial else nullcontext()
        try:
            with preserved_generators(), torch.set_grad_enabled(torch.is_grad_enabled()), watch:
                seed_generators(rng)
                yield (self._on_trial or self._fresh)()
        finally:
            torch.set_default_dtype(dtype)
            if torch.get_default_device() != device:
                torch.set_default_device(device)


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    """Name the hook in any error of the block."""
    try:
        yield
    except Exception as error:
        raise HookError(setting, describe_error(error)) from error


def apply_transform(functions: Functions, update: Update) -> Update:
    """Return the update after any `update_transform`."""
    if "update_transform" not in functions or not np.isfinite(update).all():
        return update
    with blaming("update_transform"):
        # A copy, since a trainer may hold other users' updates in the same memory.
        result = functions["update_transform"](torch.tensor(update, dtype=torch.float32))
        if not isinstance(result, torch.Tensor | np.ndarray):
            raise TypeError(f"it returned a {type(result).__name__}")
        if result.shape != update.shape:
            raise ValueError(
                f"it returned the shape {tuple(result.shape)} for the shape {update.shape}"
            )
        result = torch.as_tensor(result).detach().to_dense().to("cpu", torch.float32)
        if not result.isfinite().all():
            raise ValueError("its result is not finite")
        return result.numpy().copy()


def try_without_data(hooks: Hooks, coordinates: int) -> None:
    """Refuse hooks that cannot be copied, or a transform that fails on a made-up update."""
    try:
        with HookCopies(hooks).for_user(np.random.default_rng(0)) as functions:
            apply_transform(functions, _made_up_update(coordinates))
    except HookError as error:
        raise OtherHooksError(f"A made-up update gives {error.cause}. {error.remedy}") from error
    except InputError as error:
        raise OtherHooksError(str(error)) from error


def warn_of_forgetting(hooks: Hooks, coordinates: int) -> None:
    """Warn of a transform whose result would change if it could remember an earlier call."""
    update, results = _made_up_update(coordinates), []
    with suppress(HookError), HookCopies(hooks).for_user(np.random.default_rng(0)) as functions:
        for _ in range(2):
            seed_generators(np.random.default_rng(0))
            functions = FunctionCloner(functions)()  # it keeps its state, but for its generators
            results.append(apply_transform(functions, update))
        if not np.allclose(results[0], results[1], rtol=1e-4, atol=0):
            warn(
                "`update_transform` remembers its earlier calls, as error feedback does. Every "
                "user gets a fresh copy in every round, so here it will remember nothing."
            )


def _made_up_update(coordinates: int) -> Update:
    return 0.01 * np.random.default_rng(0).standard_normal(coordinates, np.float32)
