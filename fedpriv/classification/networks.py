"""The built-in networks for images and characters.

None has BatchNorm, whose statistics would be neither clipped nor noised.
"""

from collections.abc import Callable

import torch
from torch import nn

ImageShape = tuple[int, int, int]  # channels, height, width


def logistic(shape: ImageShape, classes: int) -> nn.Module:
    """Return multinomial logistic regression on the pixels."""
    channels, height, width = shape
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * height * width, classes))


def small_cnn(shape: ImageShape, classes: int) -> nn.Module:
    """Return a CNN with so few weights that noise on each of them does little harm."""
    features = nn.Sequential(
        nn.Conv2d(shape[0], 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.AvgPool2d(2, ceil_mode=True),
        nn.GroupNorm(4, 16, affine=False),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.GroupNorm(1, 32, affine=False),
        nn.Flatten(),
    )
    return nn.Sequential(*features, nn.Linear(_output_size(features, shape), classes))


def cnn(shape: ImageShape, classes: int) -> nn.Module:
    """Return the CNN of pfl's CIFAR-10 benchmark, with its Glorot initialisation."""
    channels, height, width = shape
    padding = 1 if min(height, width) < 6 else 0  # or nothing would be left of a tiny image
    features = nn.Sequential(
        nn.Conv2d(channels, 32, 3, padding=padding),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3, padding=padding),
        nn.ReLU(),
        nn.MaxPool2d(2, padding=padding),
        nn.Dropout(0.25),
        nn.Flatten(),
    )
    network = nn.Sequential(
        *features,
        nn.Linear(_output_size(features, shape), 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, classes),
    )
    for layer in network:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.xavier_uniform_(layer.weight)
    return network


# Each network maps images [batch, channels, height, width] to logits [batch, classes].
IMAGE_NETWORKS: dict[str, Callable[[ImageShape, int], nn.Module]] = {
    "logistic": logistic,
    "small-cnn": small_cnn,
    "cnn": cnn,
}


class CharacterLSTM(nn.Module):
    """Two LSTM layers that predict each next character."""

    def __init__(self, alphabet_size: int, embedding_size: int, state_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet_size, embedding_size)
        self.lstm = nn.LSTM(embedding_size, state_size, num_layers=2, batch_first=True)
        self.output = nn.Linear(state_size, alphabet_size)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        """Map ids [batch, time] to logits [batch, time, alphabet]."""
        states, _ = self.lstm(self.embedding(ids))
        logits: torch.Tensor = self.output(states)
        return logits


def _output_size(features: nn.Module, shape: ImageShape) -> int:
    """Return how many numbers the layers make of one image."""
    with torch.no_grad():
        return int(features(torch.zeros(1, *shape)).numel())
