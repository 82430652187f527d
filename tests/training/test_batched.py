"""The GPU's code path, on CPU tensors, against the one-user path."""

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.training import batched

SETTINGS = {"rounds": 2, "users_per_round": 9, "noise_multiplier": 0, "seed": 0, "workers": 0}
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
@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_the_lstm(tiny, recipe, device):
    assert_same_models(None, tiny | SETTINGS | recipe, device)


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
    assert sizes[-4:] == [5] * 4
    assert sizes.count(20) == 1


def test_a_gpu_that_is_not_there_is_refused(regression, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(fedpriv.InputError, match="no GPU"):
        fedpriv.simulate(regression(), **SETTINGS, device="cuda")


class Counting(nn.Linear):
    calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


@pytest.mark.parametrize(
    "model",
    [
        lambda: nn.Sequential(nn.Dropout(), nn.Linear(2, 1)),
        lambda: Counting(2, 1),
    ],
)
def test_a_model_whose_update_could_depend_on_its_chunk_is_trained_alone(regression, model):
    run = fedpriv.simulate(regression(model=model), **SETTINGS, backend="batched")
    assert run.summary["backend"] == "pytorch"


@pytest.mark.parametrize("backend", ["native", "bfloat16"])
def test_the_kernels_backends_are_refused_for_an_own_model(regression, backend):
    with pytest.raises(fedpriv.InputError, match="only the LSTM"):
        fedpriv.simulate(regression(), **SETTINGS, backend=backend)
