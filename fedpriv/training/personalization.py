"""Scoring each held-out user after they have fine-tuned the model on their own data.

That happens on the user's side and its result stays there, so it costs no privacy.
"""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import nn

from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import load_arrays, to_arrays
from fedpriv.training.per_user import Count, HeldOutUsers
from fedpriv.training.recipe import Recipe, one_by_one
from fedpriv.training.task import Task
from fedpriv.training.user_data import count_examples, take_batch


def personalized_counts(
    task: Task, held_out: HeldOutUsers, model: nn.Module, recipe: Recipe, hooks: Hooks
) -> Iterator[tuple[Count, Count]]:
    """Train on a random half of each user's examples, and yield the other half's two scores.

    They are the shared model's and the user's own. A user with one example is left out, and one
    whose training fails keeps the shared model.
    """
    arrays, own_model = to_arrays(model), copy.deepcopy(model)
    layout = Layout.of(arrays)
    start = layout.flatten(arrays, np.float32)
    # Nothing is sent, so nothing is transformed or clipped.
    local = hooks.without("update_transform")
    recipe = replace(recipe, single_step=False, clip_every_batch=False)
    for user, data in enumerate(held_out.users):
        if (examples := count_examples(data)) < 2:
            continue
        rng = np.random.default_rng(user)  # files are often sorted by class
        first, second = (
            take_batch(data, part) for part in np.array_split(rng.permutation(examples), 2)
        )
        trainer = Task(task.model, [first], task.loss).trainer_with(local, model, "pytorch")
        before = after = held_out.count(model, second)
        with warnings.catch_warnings(action="ignore"):
            for _, update in one_by_one(trainer.update, start, [(0, rng)], recipe):
                load_arrays(own_model, layout.split(start + update))
                after = held_out.count(own_model, second)
        yield before, after
