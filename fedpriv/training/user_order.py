"""Noticing that a task's users would get other keys than they had earlier in a run."""

import hashlib
from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from fedpriv.training.task import Task
from fedpriv.training.user_data import count_examples, take_batch
from fedpriv.training.users import normal_id


def order_digest(task: Task) -> str:
    """Return what must stay the same for each user to keep their key, or "" if they always do.

    For users without ids that is a hash of each one's size and first and last example. It comes
    from private data, so it may be kept only with a mechanism's secrets.
    """
    if isinstance(task.data, Mapping):
        return _spelling(task.data)
    if any(task.user_key(user) != user for user in range(len(task.data))):
        return ""
    digest = _digest(task, with_examples=True)
    if digest != _digest(task, with_examples=True):  # augmented by another generator
        return _digest(task, with_examples=False)
    return digest


def _spelling(ids: Collection[object]) -> str:
    """Return how the ids are written. A key is a hash of that, so 7, 7.0 and "7" have three.

    Plain integers, and plain strings, have one spelling each, so such users may come and go.
    """
    if all(type(user) is int for user in ids):
        return "integers"
    if all(type(user) is str and user == normal_id(user) for user in ids):
        return "strings"
    return hashlib.sha256(ascii(sorted(map(repr, ids))).encode()).hexdigest()


def _digest(task: Task, *, with_examples: bool) -> str:
    digest = hashlib.sha256()
    for user in range(len(task.data)):
        digest.update(f"/{user}:".encode())
        # One user's faulty data must not stop the run.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # for examples that are augmented at random
            data = task.user_data(user)
            examples = count_examples(data)
            digest.update(f"{examples}:".encode())
            for example in (0, examples - 1) if with_examples else ():
                for part in tree_leaves(take_batch(data, np.array([example], np.intp))):
                    digest.update(_content(part))
    return digest.hexdigest()


def _content(part: object) -> bytes:
    if torch.is_tensor(part):
        return part.detach().cpu().double().numpy().tobytes()
    return repr(part).encode() if isinstance(part, str | int | float) else b""
