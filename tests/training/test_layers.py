"""Layers with hidden state or constraints: each works, or is refused by name."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver
from torch.nn.utils import parametrizations, parametrize, prune

import fedpriv

pytestmark = pytest.mark.filterwarnings(
    "error::fedpriv.errors.InputWarning", "ignore::FutureWarning", "ignore::DeprecationWarning"
)
SETTINGS = {"rounds": 15, "users_per_round": 10, "client_lr": 0.5, "noise_multiplier": 0.05}
SETTINGS |= {"accountant": "rdp", "workers": 0, "seed": 0, "quiet": True}


def classify(*layers, scale=1.0, shift=0.0):
    """Train the layers and a head to tell the sign of the first of four inputs."""
    points = torch.randn(21, 64, 4, generator=torch.Generator().manual_seed(0))
    *users, (inputs, labels) = [(x * scale + shift, (x[:, 0] > 0).long()) for x in points]
    task = fedpriv.Task(
        lambda: nn.Sequential(*(layer() for layer in layers), nn.Linear(4, 2)),
        users,
        lambda net, batch: nn.functional.cross_entropy(net(batch[0]), batch[1]),
        lambda net: {"accuracy": (net(inputs).argmax(1) == labels).float().mean()},
    )
    return fedpriv.simulate(task, **SETTINGS)


def switched_off():
    layer = nn.BatchNorm1d(4)
    layer.track_running_stats = False
    return layer


def compressed():
    layer = nn.Identity()
    layer.register_buffer("edges", torch.eye(2).to_sparse_csr())
    return layer


class Centring(nn.Module):
    """A hand-written BatchNorm."""

    def __init__(self, trains_on_average=False):
        super().__init__()
        self.trains_on_average = trains_on_average
        self.register_buffer("average", torch.zeros(4))

    def forward(self, inputs):
        if self.training:
            self.average = 0.99 * self.average + 0.01 * inputs.mean(0)
        uses_batch = self.training and not self.trains_on_average
        return inputs - (inputs.mean(0) if uses_batch else self.average)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.BatchNorm1d(4), r"\(BatchNorm1d\) keeps running.*GroupNorm.*constructor"),
        (switched_off, r"\(BatchNorm1d\) would be evaluated on.*constructor"),
        (lambda: nn.InstanceNorm1d(4, track_running_stats=True), "keeps running"),
        (Centring, r"\(Centring\) changes its 'average'.*Only evaluation"),
        (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), "spectral_norm"),
        (lambda: parametrizations.spectral_norm(nn.Linear(4, 4)), "spectral_norm"),
        (lambda: parametrizations.orthogonal(nn.Linear(4, 2)), "cayley"),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), "parametrizations.weight_norm"),
        (lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5), "'weight' is computed"),
        (FakeQuantize, r"\(FakeQuantize\) observes"),
        (MinMaxObserver, r"\(MinMaxObserver\) observes"),
        (lambda: nn.LazyLinear(4), "no shape yet"),
        pytest.param(
            compressed, "to_sparse_coo", marks=pytest.mark.filterwarnings("ignore:Sparse")
        ),
    ],
)
def test_a_layer_that_would_break_is_refused_by_name(layer, message):
    with pytest.raises(fedpriv.InputError, match=f"^Layer '0.*{message}"):
        classify(layer, shift=3.0)


def test_state_that_training_uses_too_gets_a_warning():
    with pytest.warns(UserWarning, match=r"'0' \(Centring\) changes its 'average'"):
        classify(lambda: Centring(trains_on_average=True), shift=3.0)


def test_batch_norm_built_as_advised_gives_a_good_model():
    run = classify(lambda: nn.BatchNorm1d(4, track_running_stats=False), scale=5.0, shift=20.0)
    assert run.metrics["accuracy"] > 0.85


class FrozenNorm(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


def calibrated():
    layer = FakeQuantize()
    layer(torch.tensor([-4.0, 4.0]))
    layer.disable_observer()
    return layer


@pytest.mark.parametrize(
    "layer",
    [
        lambda: FrozenNorm(4),
        calibrated,
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    ],
)
def test_a_layer_that_nothing_breaks_trains(layer):
    assert classify(layer).metrics["accuracy"] > 0.9


class UnitNorm(nn.Module):
    def forward(self, weight):
        return weight / torch.linalg.matrix_norm(weight.flatten(1), 2)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: parametrize.register_parametrization(nn.Linear(4, 4), "weight", UnitNorm()),
        lambda: nn.Sequential(
            parametrizations.orthogonal(nn.Linear(4, 3), orthogonal_map="cayley"), nn.Linear(3, 4)
        ),
    ],
)
def test_the_advised_parametrizations_keep_their_norm_under_noise(layer):
    run = classify(layer)
    weight = next(part.weight for part in run.model.modules() if isinstance(part, nn.Linear))
    assert torch.linalg.matrix_norm(weight, 2).item() == pytest.approx(1, abs=1e-4)
    assert run.metrics["accuracy"] > 0.9


def embed(model, logits=lambda net, words: net(words), **changes):
    """Train a model to give each of four words its own class."""
    words = torch.arange(4)
    task = fedpriv.Task(
        model, [words] * 20, lambda net, x: nn.functional.cross_entropy(logits(net, x), x)
    )
    return fedpriv.simulate(task, **SETTINGS | {"noise_multiplier": 1} | changes).model


def test_noise_leaves_the_padding_row_alone():
    rows = embed(lambda: nn.Embedding(6, 4, padding_idx=0)).weight
    assert rows.any(dim=1).tolist() == [False] + [True] * 5


def test_a_padding_row_that_a_head_shares_is_trained():
    def tied():
        net = nn.Sequential(nn.Embedding(4, 4, padding_idx=0), nn.Linear(4, 4))
        net[1].weight = net[0].weight
        return net

    assert embed(tied)[0].weight.all()
    with pytest.warns(UserWarning, match="padding_idx row of 'weight'"):
        embed(lambda: nn.Embedding(4, 4, padding_idx=0), lambda net, x: net(x) @ net.weight.T)


def test_max_norm_holds_and_takes_none_of_the_clip_norm():
    def model():
        table = nn.Embedding(6, 4, max_norm=1.0)
        nn.init.constant_(table.weight, 50)
        return table

    rows = embed(model, noise_multiplier=0.1).weight
    assert rows.norm(dim=1).max() <= 1 + 1e-6
    assert rows[:4].diagonal().min() > 0.7  # from 0.5; the best is the root of 3/4
