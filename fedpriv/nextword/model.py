"""The next-word model of McMahan et al. (2018)."""

import torch
from torch import nn
from torch.nn import functional

from fedpriv.data.vocabulary import PADDING
from fedpriv.nextword.initialization import INITIALIZATIONS
from fedpriv.nextword.shape import ModelShape


class WordLSTM(nn.Module):
    """An LSTM between tied input and output embeddings whose rows have unit length."""

    def __init__(self, shape: ModelShape, initialization: str = "pytorch") -> None:
        super().__init__()
        self.shape = shape
        rows = torch.randn(shape.vocabulary, shape.embedding)
        self.embedding = nn.Parameter(functional.normalize(rows, dim=1))
        self.lstm = nn.LSTM(shape.embedding, shape.state, batch_first=True)
        self.projection = nn.Linear(shape.state, shape.embedding)
        with torch.no_grad():
            INITIALIZATIONS[initialization](self)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map word ids [sequences, time] to next-word logits [sequences, time, vocabulary]."""
        table = functional.normalize(self.embedding, dim=1)
        embedded = self.shape.input_scale * functional.embedding(inputs.long(), table)
        states = self.lstm(embedded)[0]
        return functional.linear(self.projection(states), table)


def next_word_loss(model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """Return the mean cross-entropy over the targets that are not padding."""
    inputs, targets = batch
    logits = model(inputs).flatten(0, 1)
    return functional.cross_entropy(logits, targets.long().flatten(), ignore_index=PADDING)
