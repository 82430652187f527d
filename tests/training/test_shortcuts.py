"""The default backend's shortcuts on a CPU, against the `pytorch` backend's plain autograd."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import fedpriv
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe
from fedpriv.training.shortcuts import fused_steps, winograd

RECIPE = Recipe(
    client_lr=0.1,
    batch_size=3,
    local_epochs=1,
    single_step=False,
    clipping=Clipping(0.1),
    clip_every_batch=True,
    l2_penalty=0.5,
)
MARK = 7.0  # in a user's data, and in no generated batch


@pytest.fixture(autouse=True)
def _small_layers_take_every_shortcut(monkeypatch):
    monkeypatch.setattr(fused_steps, "_LARGE", 1)
    monkeypatch.setattr(winograd, "pays", lambda *shapes: True)


def cross_entropy(net, batch):
    return functional.cross_entropy(net(batch[0]), batch[1])


class Training:
    """Trains generated users, of whom the first has a marked pixel in every image."""

    def __init__(self, build, loss=cross_entropy, backend="auto"):
        torch.manual_seed(0)
        model = build()
        data = [(torch.randn(7, 2, 6, 6), torch.randint(3, (7,))) for _ in range(2)]
        data[0][0][:, 0, 0, 0] = MARK
        self.start = np.concatenate([array.ravel() for array in to_arrays(model).values()])
        self.trainer = fedpriv.Task(build, data, loss).trainer(model, backend)
        self.shortcuts = 0  # that ended with a user's update
        if shortcut := getattr(self.trainer, "_shortcut", None):

            def counted(start, batches, recipe):
                update = shortcut(start, batches, recipe)
                self.shortcuts += len(batches) > 1
                return update

            self.trainer._shortcut = counted

    def update(self, user=1, recipe=RECIPE):
        return self.trainer.update(self.start, user, recipe, np.random.default_rng(user))


def check(build, loss=cross_entropy, *, is_shortcut, user=1, recipe=RECIPE):
    training = Training(build, loss)
    expected = Training(build, loss, "pytorch").update(user, recipe)
    assert np.linalg.norm(training.update(user, recipe) - expected) < 1e-4 * np.linalg.norm(
        expected
    )
    assert training.shortcuts == is_shortcut


def perceptron(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 5), *middle, nn.Linear(5, 3))


@pytest.mark.parametrize(
    "build",
    [
        lambda: perceptron(nn.ReLU(inplace=True), nn.Dropout(0.3)),
        lambda: perceptron(*[nn.Tanh()] * 2, nn.Linear(5, 5, bias=False), nn.GELU("tanh")),
        lambda: nn.Sequential(nn.Linear(6, 2), nn.Sigmoid(), nn.Flatten(), nn.Linear(24, 3)),
    ],
)
@pytest.mark.parametrize("mode", ["flat", "per-layer", "none"])
def test_a_perceptron_gets_autograds_update(build, mode):
    recipe = dataclasses.replace(RECIPE, clipping=Clipping(0.02, mode))
    check(build, is_shortcut=True, recipe=recipe)


def tied():
    net = perceptron(nn.Linear(5, 5), nn.Linear(5, 5))
    net[3].weight = net[2].weight
    return net


def hooked():
    net = perceptron()
    net[1].register_forward_hook(lambda layer, inputs, outputs: outputs * 1.001)
    return net


def frozen():
    net = perceptron()
    net[1].requires_grad_(False)
    return net


class Scaled(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs) * 1.001


@pytest.mark.parametrize("build", [tied, hooked, frozen, lambda: Scaled(*perceptron())])
def test_any_other_sequence_of_layers_is_left_to_autograd(build):
    check(build, is_shortcut=False)


def two_calls(net, batch):
    with torch.no_grad():
        teacher = net(batch[0] * 2)
    return cross_entropy(net, batch) + (net(-batch[0]) - teacher).square().mean()


def weight_decay(net, batch):
    return cross_entropy(net, batch) + 1e-3 * sum(w.square().sum() for w in net.parameters())


def optional_weight_decay(net, batch):
    try:
        return weight_decay(net, batch)
    except Exception:
        return cross_entropy(net, batch)


def gradient_penalty(net, batch):
    images = batch[0].requires_grad_()
    loss = cross_entropy(net, batch)
    return loss + torch.autograd.grad(loss, images, create_graph=True)[0].square().sum()


def weight_gradient_penalty(net, batch):
    loss = cross_entropy(net, batch)
    gradients = torch.autograd.grad(loss, list(net.parameters()), create_graph=True)
    return loss + 0.1 * sum(gradient.square().sum() for gradient in gradients)


def in_autocast(net, batch):
    with torch.autocast("cpu"):
        return cross_entropy(net, batch)


@pytest.mark.parametrize(
    "loss", [two_calls, weight_decay, optional_weight_decay, gradient_penalty, in_autocast]
)
def test_a_perceptrons_loss_may_do_anything_with_the_model(loss):
    check(lambda: perceptron(nn.Tanh()), loss, is_shortcut=loss is two_calls)


def test_a_user_whom_the_shortcut_fails_starts_again_and_changes_nothing_for_others():
    def loss(net, batch):
        noisy = (batch[0] + torch.randn(1), batch[1])
        return (weight_decay if batch[0].max() == MARK else cross_entropy)(net, noisy)

    check(perceptron, loss, is_shortcut=False, user=0)
    after_them, alone = Training(perceptron, loss), Training(perceptron, loss)
    after_them.update(0)
    assert np.array_equal(after_them.update(1), alone.update(1))
    assert after_them.shortcuts == 1


def test_a_perceptrons_loss_object_starts_afresh_for_every_user():
    class Loss:
        calls = 0

        def __call__(self, net, batch):
            self.calls += 1
            return self.calls * cross_entropy(net, batch)

    training = Training(perceptron, Loss())
    assert np.array_equal(training.update(), training.update())
    assert training.shortcuts == 2


def test_running_out_of_memory_in_the_trial_is_no_verdict():
    failures = [MemoryError()]

    def loss(net, batch):
        if failures:
            raise failures.pop()
        return cross_entropy(net, batch)

    training = Training(perceptron, loss)
    with pytest.raises(MemoryError):
        training.update()
    training.update()
    assert training.shortcuts == 1


class Convolutional(nn.Module):
    """Has a tied linear layer that it calls twice, and a `middle` step on its feature maps."""

    def __init__(self, middle=lambda net, maps: maps):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 5, padding=2), nn.Conv2d(4, 4, 3, padding=1)
        self.hidden, self.middle = nn.Linear(36, 36), middle

    def forward(self, images):
        maps = self.middle(self, self.second(self.first(images).tanh()).relu_())
        maps = functional.dropout(functional.max_pool2d(maps, 2), 0.2)
        features = self.hidden(self.hidden(maps.view(len(maps), -1)).tanh_())
        return features @ self.hidden.weight[:3].T


@pytest.mark.parametrize(
    "loss", [cross_entropy, two_calls, weight_decay, gradient_penalty, weight_gradient_penalty]
)
def test_a_convolutional_network_gets_autograds_update(loss):
    check(Convolutional, loss, is_shortcut=True)


def hook_on_a_weight(net, maps):
    net.hidden.weight.register_hook(lambda gradient: gradient / 2)
    return maps


def write_through_a_view(net, maps):
    maps = maps.clone()
    maps.view(len(maps), -1)[:, ::2] = 0
    return maps


def recomputed(net, maps):
    return checkpoint(net.second, maps, use_reentrant=False)


@pytest.mark.parametrize(
    ("middle", "is_shortcut"),
    [
        (hook_on_a_weight, True),
        (lambda net, maps: maps * functional.adaptive_avg_pool2d(maps, 1), True),
        (write_through_a_view, False),
        (lambda net, maps: maps + torch.rand_like(maps), False),
        (recomputed, False),
    ],
)
def test_a_network_that_would_notice_the_shortcut_does_not_get_it(middle, is_shortcut):
    training = Training(lambda: Convolutional(middle))
    expected = Training(lambda: Convolutional(middle), backend="pytorch").update()
    assert training.update() == pytest.approx(expected, abs=1e-6)
    (verdict,) = training.trainer._verdicts.values()
    assert verdict == is_shortcut


def clamp_in_place(reshape):
    """Return a step whose write changes nothing on a generated batch."""

    def middle(net, maps):
        maps = maps.clone()
        reshape(maps).clamp_(max=0.5)
        return maps

    return middle


@pytest.mark.parametrize(
    "reshape",
    [
        lambda maps: maps.view(len(maps), -1),
        lambda maps: torch.flatten(maps, 1),
        lambda maps: maps.permute(0, 2, 3, 1).contiguous(),
    ],
)
def test_a_write_to_a_reshaped_map_counts_even_if_the_trial_shows_no_effect(reshape):
    check(lambda: Convolutional(clamp_in_place(reshape)), is_shortcut=False)


def test_checkpointing_is_noticed_in_a_branch_that_starts_at_zero():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.branch, self.scale = nn.Linear(16, 16), nn.Parameter(torch.zeros(1))

        def forward(self, values):
            return values + self.scale * checkpoint(self.branch, values, use_reentrant=False)

    check(lambda: nn.Sequential(nn.Conv2d(2, 1, 3), nn.Flatten(), Residual()), is_shortcut=False)


NORMS = [
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.GroupNorm(2, 4, affine=False),
    lambda: nn.BatchNorm2d(4, track_running_stats=False),
]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_normalised_network_gets_autograds_update(norm, is_frozen):
    def build():
        first = nn.Conv2d(2, 4, 3).requires_grad_(not is_frozen)
        return nn.Sequential(first, norm(), nn.Flatten(), nn.Linear(64, 3))

    check(build, is_shortcut=True)


def test_group_norm_trains_on_frozen_maps_of_one_pixel():
    def build():
        first = nn.Conv2d(2, 4, 6).requires_grad_(False)
        return nn.Sequential(first, nn.GroupNorm(1, 4), nn.Flatten())

    check(build, is_shortcut=True)


def found_on_the_shortcut(compute):
    """Return what a function returns when a user's loss calls it."""

    def loss(net, batch):
        results.append(compute())
        return net(batch[0]).mean()

    results = []
    training = Training(lambda: nn.Conv2d(2, 1, 1), loss)
    training.update()
    assert training.shortcuts == 1
    return results[-1]


@pytest.mark.parametrize("norm", NORMS)
def test_maps_far_from_zero_keep_their_variance(norm):
    maps, layer = torch.randn(8, 4, 32, 32) + 3000, norm()
    found = found_on_the_shortcut(lambda: layer(maps.to(memory_format=torch.channels_last)))
    assert found.equal(layer(maps))


def test_a_fixed_filter_counts_a_masks_pixels_exactly():
    counter = nn.Conv2d(1, 1, 3, bias=False).requires_grad_(False)
    counter.weight.fill_(1)
    mask = torch.ones(1, 1, 8, 8).triu()
    assert found_on_the_shortcut(lambda: counter(mask)).equal(counter(mask))


def test_a_loss_finds_dropout_layers_by_their_class():
    def loss(net, batch):
        for layer in net.modules():
            layer.training = type(layer) is not nn.Dropout
        return cross_entropy(net, batch)

    check(
        lambda: nn.Sequential(nn.Conv2d(2, 3, 6), nn.Dropout(), nn.Flatten()),
        loss,
        is_shortcut=True,
    )


def test_a_convolutional_networks_dropout_keeps_its_share_and_the_mean():
    def loss(net, batch):
        outputs.append(net[1](torch.ones(100_000)))
        return net(batch[0]).mean()

    outputs = []
    Training(lambda: nn.Sequential(nn.Conv2d(2, 1, 1), nn.Dropout(0.2)), loss).update()
    assert outputs[-1].unique().tolist() == [0, 1.25]
    assert outputs[-1].mean() == pytest.approx(1, abs=0.008)  # five standard errors
    assert not outputs[-1].equal(outputs[-2])


@pytest.mark.parametrize(
    ("size", "padding", "has_bias"),
    [((10, 6), (0, 0), True), ((5, 8), (1, 1), False), ((1, 9), (2, 0), True)],
)
def test_winograds_convolution_and_its_gradients_are_torchs(size, padding, has_bias):
    torch.manual_seed(0)
    shapes = [(2, 3, *size), (4, 3, 3, 3), (4,)][: 2 + has_bias]
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    images, filters, bias = [*operands, None][:3]
    expected = functional.conv2d(images, filters, bias, padding=padding)
    found, direction = winograd.convolve(images, filters, bias, padding), torch.randn_like(expected)
    results = [(y, *torch.autograd.grad(y, operands, direction)) for y in (found, expected)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
