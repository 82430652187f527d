import dataclasses
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedpriv
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.parameters import check_model, to_arrays
from fedpriv.training.recipe import Recipe

RECIPE = Recipe(
    client_lr=1.0,
    batch_size=1,
    local_epochs=1,
    single_step=False,
    clipping=Clipping(100.0),
    clip_every_batch=True,
)


def updates(task, users=(0,), **changes):
    model = task.model()
    start = np.concatenate([array.ravel() for array in to_arrays(model).values()])
    trainer, recipe = task.trainer(model), dataclasses.replace(RECIPE, **changes)
    return [trainer.update(start, user, recipe, np.random.default_rng(0)) for user in users]


def slope(data, loss=lambda net, batch: -net(batch[0]).mean()):
    """A task whose every step adds the batch's mean input to the weight."""
    return fedpriv.Task(lambda: nn.Linear(1, 1, bias=False), [data], loss)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 5),
        ({"local_epochs": 3}, 15),
        ({"batch_size": 2}, 3),
        ({"single_step": True, "local_epochs": 3}, 1),
        ({"client_lr": 0}, 0),
        ({"l2_penalty": 1.0}, 31 / 32),  # halved after every step
        ({"l2_penalty": 4.0, "local_epochs": 5}, 1 / 4),  # the minimum of 2 w^2 - w
        ({"clipping": Clipping(2.0)}, 3),  # back to 2 after every batch; the sum clips the last
        ({"clipping": Clipping(2.0), "clip_every_batch": False}, 5),
    ],
)
def test_the_number_of_steps_and_the_clipping_between_them(changes, expected):
    assert updates(slope((torch.ones(5, 1),)), **changes)[0] == pytest.approx([expected], abs=1e-5)


def test_fedsgd_on_all_data_takes_the_mean_gradient():
    task = slope((torch.tensor([[1.0], [2.0], [6.0]]),))
    assert updates(task, single_step=True, batch_size=None)[0] == pytest.approx([3])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: [x, x],
        lambda x: (x.numpy(), x.numpy()),
        lambda x: TensorDataset(x, x),
        lambda x: Subset(TensorDataset(x, x), range(3)),
        lambda x: [(row, 0) for row in x],
    ],
)
def test_a_users_data_may_come_in_the_usual_forms(wrap):
    assert updates(slope(wrap(torch.tensor([[1.0], [2.0], [4.0]]))))[0] == pytest.approx([7])


class Hoarder(nn.Module):
    """Remembers its inputs in every place that a module has."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("seen", torch.zeros(1))
        self.memory = [0.0]

    def forward(self, inputs):
        self.frozen.data += inputs.sum()
        self.seen += inputs.sum()
        self.memory.append(float(inputs.sum()))
        return self.weight * (self.frozen + self.seen + sum(self.memory))


def test_an_update_does_not_depend_on_who_was_trained_before():
    data = [torch.full((1, 1), 100.0), torch.ones(1, 1)]
    task = fedpriv.Task(Hoarder, data, lambda net, batch: -net(batch).sum())
    assert updates(task, users=[0, 1])[1] == updates(task, users=[1])[0] == 3


def test_a_loss_object_starts_afresh_for_every_user():
    class Loss:
        seen = 0

        def __call__(self, net, batch):
            self.seen += float(batch.sum())
            return -self.seen * net.weight.sum()

    task = fedpriv.Task(Hoarder, [torch.full((1, 1), 100.0), torch.ones(1, 1)], Loss())
    assert updates(task, users=[0, 1])[1] == 1


def test_every_global_generator_follows_the_users_own_seed():
    def loss(net, batch):
        return net.weight.sum() * (torch.rand(()) + np.random.rand() + random.random())  # noqa: NPY002

    first, second = updates(slope((torch.ones(1, 1),), loss), users=[0, 0])
    assert first == second


def test_tied_weights_count_once_and_frozen_ones_do_not_travel():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    assert list(to_arrays(model)) == ["0.weight"]


def test_batch_norm_is_refused_with_its_name_and_a_fix():
    with pytest.raises(fedpriv.InputError, match=r"'1' \(BatchNorm1d\).*GroupNorm"):
        check_model(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))


def test_a_model_that_cannot_be_pickled_is_still_copied_for_every_user():
    def model():
        return nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))

    task = fedpriv.Task(model, [torch.ones(2, 1)], lambda net, batch: net(batch).square().mean())
    first, second = updates(task, users=[0, 0])
    assert first.any()
    assert np.array_equal(first, second)
