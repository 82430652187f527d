"""The GPU's code path, on CPU tensors, against the one-user path."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

import fedpriv
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.batched import trainer as batched
from fedpriv.training.batched.dropout import SeededDropout, draw_seeds
from fedpriv.training.batched.schedule import shared_steps
from fedpriv.training.batched.seeded_task import SeededTask
from fedpriv.training.batched.substitutes import Substitutes, _confined
from fedpriv.training.recipe import Recipe

SETTINGS = {"rounds": 2, "users_per_round": 9, "noise_multiplier": 0, "seed": 0, "workers": 0}
pytestmark = pytest.mark.usefixtures("blank_figures")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]
RECIPES = [
    {"algorithm": "fedsgd"},
    {"batch_size": 3, "local_epochs": 2, "clip_norm": 0.1},
    {"batch_size": 3, "clipping": "per-layer", "clip_norm": 0.1},
    {"batch_size": 2, "clip_every_batch": False, "clip_norm": 0.1, "weight_cap": 5},
    {"batch_size": 2, "l2_penalty": 3.0},
]
RECIPE = Recipe(
    client_lr=0.1,
    batch_size=2,
    local_epochs=1,
    single_step=False,
    clipping=Clipping(1.0),
    clip_every_batch=True,
)


class Net(nn.Module):
    """Has tied, frozen, unused and scalar weights."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(2, 2) for _ in range(3))
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, inputs):
        return self.gain * self.second(self.first(inputs).tanh()).sum(dim=1, keepdim=True)


def assert_same_models(task, settings, device="cpu"):
    one = fedpriv.simulate(task, **settings, backend="pytorch")
    many = fedpriv.simulate(task, **settings, backend="batched", device=device)
    assert many.summary["backend"] == f"batched-{device}"
    torch.testing.assert_close(many.model.state_dict(), one.model.state_dict(), atol=1e-5, rtol=0)


@pytest.fixture
def uneven(regression):
    return [(x[: user % 9], y[: user % 9]) for user, (x, y) in enumerate(regression().data)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_uneven_users_in_several_chunks(regression, uneven, recipe, device, monkeypatch):
    monkeypatch.setattr(batched, "_MAX_USERS", 4)
    assert_same_models(regression(model=Net, data=uneven), SETTINGS | recipe, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("recipe", [*RECIPES[:2], RECIPES[2] | {"sampled_softmax": 64}])
def test_the_lstm(tiny, recipe, device):
    plain = {"server_optimizer": "plain", "server_lr": 1.0}  # Adam would magnify rounding
    assert_same_models(None, tiny | SETTINGS | plain | recipe, device)


@pytest.mark.filterwarnings("ignore:Training fails for 2 of")
def test_a_user_who_fails_or_diverges_spoils_nobody_in_their_chunk(regression, uneven):
    broken = [
        (torch.ones(3, 7), torch.ones(3, 1)),
        (torch.full((3, 2), torch.nan), torch.ones(3, 1)),
    ]
    task = regression(model=Net, data=uneven + broken)
    assert_same_models(task, SETTINGS | RECIPES[1] | {"users_per_round": 22})


def test_chunks_shrink_when_memory_runs_out(regression, monkeypatch):
    sizes, train = [], batched.BatchedTrainer._train

    def small_device(self, start, jobs, recipe):
        sizes.append(len(jobs))
        if len(jobs) > 5:
            raise torch.OutOfMemoryError
        return train(self, start, jobs, recipe)

    monkeypatch.setattr(batched.BatchedTrainer, "_train", small_device)
    assert_same_models(regression(), SETTINGS | {"users_per_round": 20})
    assert sizes.count(20) == 1


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


class CountingInABuffer(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        return super().forward(inputs) * self.calls.add_(1)


class WarmingUp(nn.Linear):
    """Changes only after more steps than the trial takes."""

    def __init__(self, in_a_buffer):
        super().__init__(2, 1)
        keep = self.register_buffer if in_a_buffer else self.__setattr__
        keep("calls", torch.zeros(()))

    def forward(self, inputs):
        self.calls = self.calls + 1
        return super().forward(inputs) * (1 + (self.calls > 10))


class Drawing(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs) * (random.random() < 0.999)  # which a trial rarely shows


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.Linear(2, 1), nn.AlphaDropout()),
        lambda: Counting(2, 1),
        CountingInABuffer,
        lambda: WarmingUp(True),
        lambda: WarmingUp(False),
        lambda: Drawing(2, 1),
    ],
)
def test_a_model_whose_update_could_depend_on_its_chunk_is_trained_alone(regression, model):
    assert regression(model=model).trainer(model(), "batched").backend == "pytorch"


def chunk_updates(task, model, users):
    """Train these users in one chunk, and return their updates."""
    trainer = task.trainer(model, "batched")
    assert trainer.backend == "batched-cpu"
    start = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    jobs = [(user, np.random.default_rng(user)) for user in users]
    return dict(trainer.updates(start, jobs, RECIPE)), trainer.moved.users_trained_alone


def lone_updates(task, model, users):
    """Return the same from the pytorch backend."""
    start = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    jobs = [(user, np.random.default_rng(user)) for user in users]
    return dict(task.trainer(model, "pytorch").updates(start, jobs, RECIPE))


@pytest.mark.parametrize("stray", [5, -1])
@pytest.mark.parametrize(
    "look_up",
    [
        lambda net, ids: net(ids),
        lambda net, ids: torch.embedding(net.weight, ids),
        lambda net, ids: torch.ops.aten.embedding.default(net.weight, ids),  # as after an export
        lambda net, ids: net.weight.index_fill(0, ids, 0.0),  # for which -1 is the last row
        lambda net, ids: torch.index_fill(net.weight.T, dim=-1, index=ids, value=0.0),
        lambda net, ids: (net.weight + ids[0]).index_fill_(0, ids, 0.0),  # whose backward mixes
    ],
)
def test_an_id_out_of_range_never_reaches_another_users_table(stray, look_up):
    fine = torch.tensor([0, 1, 2, 3])
    late = fine.clone()
    late[np.random.default_rng(1).permutation(4)[-1]] = stray  # once each has their own weights
    model = nn.Embedding(4, 2)
    task = fedpriv.Task(lambda: model, [fine, late, fine], lambda *both: look_up(*both).sum())
    found, _ = chunk_updates(task, model, [0, 1, 2])
    torch.testing.assert_close(found, lone_updates(task, model, [0, 1, 2]))


def test_a_stray_id_stays_out_of_range_in_a_kernel_with_32_bit_indices():
    joined = _confined(torch.tensor([-1, 4]), 4) + 8  # the third user's
    assert (joined.int() < 0).all()


def test_a_kernel_that_spreads_one_users_nan_erases_nobody_else(regression, monkeypatch):
    data = [(torch.ones(3, 2) * x, torch.ones(3, 1)) for x in (1, math.nan, 2, 3)]
    task, model, train = regression(data=data), nn.Linear(2, 1), batched.BatchedTrainer._train

    def leaky(*arguments):
        updates = train(*arguments)
        updates[:2] += 0 * updates[:2].sum(dim=0)
        return updates

    monkeypatch.setattr(batched.BatchedTrainer, "_train", leaky)
    found, alone = chunk_updates(task, model, range(4))
    torch.testing.assert_close(found, lone_updates(task, model, range(4)), equal_nan=True)
    assert alone == 2


def test_a_user_whose_data_cannot_join_a_chunk_trains_alone():
    data, model = [torch.ones(3, 2), torch.ones(3, 2).to_sparse()], nn.Linear(2, 1)
    task = fedpriv.Task(lambda: model, data, lambda net, x: net(x.to_dense()).sum())
    torch.testing.assert_close(
        chunk_updates(task, model, [0, 1])[0], lone_updates(task, model, [0, 1])
    )


@pytest.mark.parametrize(
    ("first", "mixes", "backend"),
    [(math.nan, False, "batched-cpu"), (0.0, True, "pytorch"), (1.0, True, "pytorch")],
)
def test_the_trial_needs_a_user_who_moves_and_has_a_neighbour(first, mixes, backend, monkeypatch):
    data, model = [torch.eye(4) * x for x in (first, 1)], nn.Linear(4, 1, bias=False)
    train = batched.BatchedTrainer._train
    if mixes:
        monkeypatch.setattr(batched.BatchedTrainer, "_train", lambda *a: train(*a).cumsum(dim=0))
    task = fedpriv.Task(lambda: model, data, lambda net, x: net(x).square().sum())
    assert task.trainer(model, "batched").backend == backend


def test_an_lstm_trains_under_autocast():  # a GPU's autocast is off in the trial on the CPU
    lstm = nn.LSTM(2, 3)
    with Substitutes(torch.tensor(1)), torch.autocast("cpu"):
        outputs = lstm(torch.ones(4, 2, 2).bfloat16())[0]
    assert torch.autograd.grad(outputs.sum(), lstm.weight_hh_l0)[0].any()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 4, 2, batch_first=True, dropout=0.3)
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0.3, batch_first=True)
        self.head = nn.Sequential(nn.Dropout1d(0.3), nn.Dropout(0.3, True), nn.Linear(4, 1))

    def forward(self, inputs):
        self.lstm.flatten_parameters()
        return self.head(self.attention(self.lstm(inputs)[0]))


def test_a_users_dropout_follows_from_their_own_stream_alone(monkeypatch):
    model, same = Dropping(), torch.ones(5, 3, 2)
    monkeypatch.setattr(  # as on a GPU
        nn.LSTM, "flatten_parameters", lambda lstm: [w.data_ptr() for w in lstm._flat_weights]
    )
    data = [same, same, same[:3], same[:4]]
    task = fedpriv.Task(Dropping, data, lambda net, x: (net(x) - 1).square().mean())
    together, alone = chunk_updates(task, model, [2, 0, 3, 1])
    assert alone == 0
    assert not np.allclose(together[0], together[1], atol=1e-3)  # though their data are the same
    start = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    single = batched.BatchedTrainer(task, model)
    expected = {u: single.update(start, u, RECIPE, np.random.default_rng(u)) for u in range(4)}
    torch.testing.assert_close(together, expected, atol=1e-5, rtol=0)


def test_masks_have_the_right_rate_and_are_independent():
    size, p = 200_000, 0.3
    seeds = torch.from_numpy(draw_seeds(np.random.default_rng(0), 2))
    first, second = map(SeededDropout, seeds)
    dropped = torch.stack([dropout(torch.ones(size), p) for dropout in (first, first, second)])
    assert dropped.unique().tolist() == pytest.approx([0, 1 / 0.7])
    masks = (dropped == 0).double()
    limit = 5.5 / math.sqrt(size)  # false alarms near one in a million
    assert (masks.mean(dim=1) - p).abs().max() < limit * math.sqrt(p * (1 - p))
    shifted = torch.cat([masks, masks[:1].roll(1), masks[:1].roll(64)])
    assert (shifted.corrcoef() - torch.eye(5)).abs().max() < limit


@pytest.mark.parametrize(
    ("layer", "shape", "shared"),
    [
        (nn.Dropout1d(), (9, 8, 3), 1),
        (nn.Dropout1d(), (40, 3), 1),
        (nn.Dropout2d(), (9, 8, 2, 3), 2),
        (nn.Dropout3d(), (40, 2, 3, 2), 3),
    ],
)
def test_dropout_of_channels_drops_them_whole(layer, shape, shared):
    with Substitutes(torch.tensor(12345)):
        channels = layer(torch.ones(shape)).flatten(-shared).flatten(0, -2)
    assert (channels == channels[:, :1]).all()
    assert 0.5 < channels.mean() < 1.5


def attention(**options):
    return lambda x: functional.scaled_dot_product_attention(x, x * 2, x + 1, **options)


HIDES_A_ROW = torch.ones(5, 5, dtype=torch.bool).tril(-1)
SELF_ATTENTION = nn.MultiheadAttention(4, 2).double()
LSTM = nn.LSTM(4, 4).double()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3, 2, bidirectional=True, batch_first=True),
        nn.LSTM(4, 3, bias=False),
        nn.LSTM(4, 3, 2, proj_size=2, bidirectional=True),
        lambda x: LSTM(x, (x[:1], x[1:2] * 2)),
        lambda x: LSTM(x[0]),
        nn.GRU(4, 3, 2, bidirectional=True),
        nn.RNN(4, 3, 2, nonlinearity="relu", batch_first=True),
        nn.RNN(4, 3, bias=False),
        nn.Sequential(nn.Flatten(0, 1), nn.LSTMCell(4, 3)),
        nn.Sequential(nn.Flatten(0, 1), nn.GRUCell(4, 3)),
        lambda x: functional.normalize(x, dim=-1, eps=1.5),
        attention(),
        attention(is_causal=True, scale=0.3),
        attention(attn_mask=HIDES_A_ROW),
        attention(attn_mask=causal_lower_right(5, 5)),
        attention(attn_mask=HIDES_A_ROW.double().log()),
        lambda x: SELF_ATTENTION(x, x, x),
    ],
)
def test_a_substitute_computes_what_torch_does(layer):
    inputs = torch.randn(3, 5, 4, dtype=torch.float64, requires_grad=True)
    leaves = [inputs, *(layer.double().parameters() if isinstance(layer, nn.Module) else ())]

    def with_gradients(outputs):
        loss = sum(part.sin().sum() for part in torch.utils._pytree.tree_leaves(outputs))
        return outputs, torch.autograd.grad(loss, leaves)

    with Substitutes(torch.tensor(1)):
        found = layer(inputs)
    torch.testing.assert_close(with_gradients(found), with_gradients(layer(inputs)))


def test_short_last_batches_wait_for_each_other(regression):
    task = SeededTask(regression(data=[torch.ones(size, 2) for size in (9, 7, 5, 3, 2)]))
    plans = [task.plan(user, RECIPE, np.random.default_rng(0)) for user in range(5)]
    shapes = [tuple(step.batch.shape[:2]) for step in shared_steps(plans, "cpu")]
    assert shapes == [(5, 2), (3, 2), (2, 2), (1, 2), (4, 1)]  # of (users, examples)


@pytest.mark.parametrize("backend", ["native", "bfloat16"])
def test_the_kernels_backends_are_refused_for_an_own_model(regression, backend):
    with pytest.raises(fedpriv.InputError, match="only the LSTM"):
        fedpriv.simulate(regression(), **SETTINGS, backend=backend)
