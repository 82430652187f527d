"""The built-in networks for images and characters."""

import pytest
import torch

from fedpriv.classification.networks import IMAGE_NETWORKS, CharacterLSTM


def count_weights(network):
    return sum(weight.numel() for weight in network.parameters())


@pytest.mark.parametrize("name", IMAGE_NETWORKS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 9), (1, 6, 6), (3, 32, 32)])
def test_an_image_of_any_size_gets_a_logit_for_each_class(name, shape):
    assert IMAGE_NETWORKS[name](shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("name", IMAGE_NETWORKS)
def test_no_network_keeps_statistics_that_would_escape_the_noise(name):
    assert list(IMAGE_NETWORKS[name]((1, 8, 8), 3).buffers()) == []


def test_the_cnn_has_the_layers_of_pfls():
    convolutions = (3 * 9 + 1) * 32 + (32 * 9 + 1) * 64
    dense = (14 * 14 * 64 + 1) * 128 + (128 + 1) * 10
    assert count_weights(IMAGE_NETWORKS["cnn"]((3, 32, 32), 10)) == convolutions + dense


def test_the_character_lstm_cannot_see_later_characters():
    logits = CharacterLSTM(9, 4, 8)(torch.tensor([[1, 2, 3], [1, 2, 8]]))
    differs = [not torch.allclose(a, b, atol=1e-6) for a, b in zip(*logits, strict=True)]
    assert differs == [False, False, True]
