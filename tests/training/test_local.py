import dataclasses
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import fedpriv
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.failures import WorkerError
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe
from fedpriv.training.user_data import count_examples, take_batch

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


@pytest.mark.parametrize(
    "write",
    [
        lambda weight, value: weight.add_(value),
        lambda weight, value: weight.data[0].add_(value),
        lambda weight, value: np.add.at(weight.numpy(), 0, value),
        lambda weight, value: torch.from_dlpack(weight).add_(value),
        lambda weight, value: weight.share_memory_().add_(value),
    ],
)
def test_a_frozen_weight_that_one_user_writes_to_is_as_before_for_the_next(write):
    def loss(net, batch):
        write(net.frozen, float(batch))
        return -(net.weight * net.frozen).sum()

    task = fedpriv.Task(Hoarder, [torch.full((1, 1), 100.0), torch.ones(1, 1)], loss)
    assert updates(task, users=[0, 1, 0]) == [100, 1, 100]


def test_a_frozen_weight_in_numpys_memory_is_copied_too():
    def model():
        net = Hoarder()
        net.frozen.data = torch.from_numpy(np.zeros(1, np.float32))
        return net

    data = [torch.full((1, 1), 100.0), torch.ones(1, 1)]
    task = fedpriv.Task(model, data, lambda net, batch: -net(batch).sum())
    assert updates(task, users=[0, 1])[1] == 3


def test_the_callers_array_of_a_frozen_weight_stays_that_weights_memory():
    class Loss(Hoarder):
        def forward(self, net, batch):
            return -net(batch).sum()

    loss = Loss()
    array = loss.frozen.numpy()
    trainer = fedpriv.Task(Hoarder, [torch.ones(1, 1)], loss).trainer(Hoarder())
    loss.frozen.add_(1)  # while the trainer holds its copy
    del trainer
    assert np.shares_memory(array, loss.frozen.numpy())


def test_a_user_who_empties_a_weight_fails_rather_than_send_old_memory():
    def model():
        net = Hoarder()
        net.spare = nn.Parameter(torch.zeros(1))
        return net

    def loss(net, batch):
        net.spare.data = torch.zeros(0)
        return -net(batch).sum()

    with pytest.raises(RuntimeError, match="shape"):
        updates(fedpriv.Task(model, [torch.ones(1, 1)], loss), users=[0])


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


def test_a_model_that_cannot_be_pickled_is_still_copied_for_every_user():
    def model():
        return nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))

    task = fedpriv.Task(model, [torch.ones(2, 1)], lambda net, batch: net(batch).square().mean())
    first, second = updates(task, users=[0, 0])
    assert first.any()
    assert np.array_equal(first, second)


TABLE = pd.DataFrame({"x": [10.0, 11.0, 12.0], "y": [0, 1, 2]}, index=[2, 0, 1])


@pytest.mark.parametrize("table", [TABLE, TABLE.set_axis([7, 7, 9]), TABLE.set_axis(list("abc"))])
@pytest.mark.parametrize(
    "arrange",
    [
        lambda table: {"x": table.x.to_numpy(), "y": table.y},
        lambda table: {"x": table.x, "y": table.y.tolist()},
        lambda table: (table.x.to_numpy(), table.y.astype("category")),
        lambda table: (table[["x"]], table.y),
        lambda table: (table.x.map(lambda x: np.array([x])), table.y),
        lambda table: table,
    ],
)
def test_pandas_rows_are_taken_by_position(table, arrange):
    data = arrange(table)
    batch = take_batch(data, np.array([2, 0]))
    x, y = (batch["x"], batch["y"]) if isinstance(batch, dict) else batch
    assert (count_examples(data), x.flatten().tolist(), y.tolist()) == (3, [12, 10], [2, 0])


def test_a_series_of_users_is_taken_by_position_and_a_table_of_examples_is_refused(regression):
    users = pd.Series([[1], [1, 2], [1, 2, 3]], index=[2, 0, 9])
    assert list(map(regression(data=users).user_size, range(3))) == [1, 2, 3]
    with pytest.raises(fedpriv.InputError, match="groupby"):
        regression(data=TABLE)


@pytest.mark.parametrize("backend", ["pytorch", "batched"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_too_small_for_16_bit_weights_add_up(dtype, backend):
    def model():
        net = nn.Linear(1, 1, bias=False, dtype=dtype)
        nn.init.ones_(net.weight)
        return net

    def loss(net, batch):
        return net(batch).float().square().mean() / 2

    task = fedpriv.Task(model, [torch.ones(1, 1, dtype=dtype)], loss)
    trainer = task.trainer(model(), backend)
    assert trainer.backend.startswith(backend)
    recipe = dataclasses.replace(RECIPE, client_lr=2e-4, local_epochs=200)
    jobs = [(0, np.random.default_rng(0))]
    ((_, update),) = trainer.updates(np.array([1.001], np.float32), jobs, recipe)
    assert update == pytest.approx([1.001 * (0.9998**200 - 1)], rel=2e-3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(1, 3), nn.Linear(3, 1)

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return self.head(self.lstm(inputs)[0])


def test_parameters_that_a_forward_pass_moves_in_memory_are_still_trained(monkeypatch):
    def flatten_as_cudnn_does(lstm):
        weights = list(lstm.parameters())
        with torch.no_grad():
            parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view_as(weight))

    task = fedpriv.Task(Recurrent, [torch.ones(4, 1)], lambda net, x: (net(x) - 1).square().mean())
    (expected,) = updates(task)
    monkeypatch.setattr(nn.LSTM, "flatten_parameters", flatten_as_cudnn_does)
    assert updates(task)[0] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("backend", ["pytorch", "batched"])
def test_any_error_is_the_workers_if_it_leaves_the_gpu_broken(regression, monkeypatch, backend):
    def synchronize():
        raise RuntimeError("an assertion failed")

    trainer = regression().trainer(nn.Linear(2, 1), backend)
    trainer = getattr(trainer, "moved", trainer)
    trainer._device = "cuda"
    monkeypatch.setattr(trainer, "_split_start", lambda start: 1 / 0)
    monkeypatch.setattr(torch, "as_tensor", lambda start, device: start)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    work = np.zeros(3, np.float32), [(0, np.random.default_rng(0))], RECIPE
    assert list(trainer.updates(*work)) == []
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(WorkerError, match="assertion"):
        list(trainer.updates(*work))
