"""The LSTM's first weights. They decide how much it learns from few, noisy rounds.

None of them uses any data. Each changes, in place, a model that has PyTorch's first weights.
"""

import math
from typing import Protocol

import torch
from torch import nn

from fedpriv.data.vocabulary import FIRST_WORD, UNKNOWN
from fedpriv.nextword.shape import ModelShape

# The bigram start's gains were tuned on validation users of the default corpus.
_PRIOR_GAIN = 8.0  # logits for one unit of a word's prior
_CELL_GAIN, _PROJECTION_GAIN = 6.0, 4.0  # their product turns a word's guess into logits
_GATE_BIASES = (2.0, -1.0, 0.0, 2.0)  # input, forget, cell and output, in torch's order


class Layers(Protocol):
    """The parts of the next-word model."""

    shape: ModelShape
    embedding: nn.Parameter
    lstm: nn.LSTM
    projection: nn.Linear


def keep_pytorchs(model: Layers) -> None:
    """Leave the weights as they are."""


def shorten_memory(model: Layers) -> None:
    """Nearly close the forget gates, so that the state is a code of the last word.

    A larger projection lets that code reach the logits from the first round on.
    """
    state = model.shape.state
    model.lstm.get_parameter("bias_hh_l0")[state : 2 * state] -= 2
    model.projection.weight *= 6


def wire_as_bigram_table(model: Layers) -> None:
    """Make the model an empty table of word pairs, which training then fills in and outgrows.

    A word's embedding is its prior, its code and its guess, side by side. The prior follows Zipf's
    law from the word's rank, the codes are nearly orthogonal, and the guesses are zero. The LSTM
    and the projection pass the last word's guess on, to be compared with every word's code:

        logit(next | last) ≈ prior(next) + gain * guess(last) · code(next)

    The gain is high, so small steps move the logits far, and the noise that comes with them leaves
    the other weights almost as they were. Random weights would have to be unlearnt first, and
    large steps would bury them in noise.
    """
    shape = model.shape
    width = min((shape.embedding - 1) // 2, shape.state)
    prior, code, guess = 0, slice(1, 1 + width), slice(1 + width, 1 + 2 * width)
    for parameter in (model.embedding, *model.lstm.parameters(), *model.projection.parameters()):
        parameter.zero_()

    priors = _zipf_priors(shape.vocabulary)
    model.embedding[:, prior] = priors
    model.embedding[:, code] = _codes(shape.vocabulary, width) * (1 - priors**2).sqrt()[:, None]
    model.projection.bias[prior] = _PRIOR_GAIN

    spread = nn.init.orthogonal_(torch.empty(shape.state, width))  # a guess over all the cells
    cell_inputs = model.lstm.get_parameter("weight_ih_l0")[2 * shape.state : 3 * shape.state]
    cell_inputs[:, guess] = spread * _CELL_GAIN / shape.input_scale
    model.projection.weight[code] = spread.T * _PROJECTION_GAIN
    biases = torch.tensor(_GATE_BIASES).repeat_interleave(shape.state)
    model.lstm.get_parameter("bias_hh_l0").copy_(biases)


def _zipf_priors(vocabulary: int) -> torch.Tensor:
    """Return each id's log-probability, shifted and scaled to fit into a row of unit length."""
    logits = -torch.log(torch.arange(vocabulary).clamp(min=FIRST_WORD).float())
    highest, lowest = float(logits.max()), float(logits.min())
    logits[:FIRST_WORD] = lowest  # the special ids are never targets, except for the unknown word
    logits[UNKNOWN] = highest + 1
    centred = logits - (logits.max() + logits.mean()) / 2
    return (centred / _PRIOR_GAIN).clamp(-0.9, 0.9)


def _codes(vocabulary: int, width: int) -> torch.Tensor:
    """Return rows of unit length. Words of similar rank, which compete most, are orthogonal."""
    bases = torch.linalg.qr(torch.randn(math.ceil(vocabulary / width), width, width)).Q
    codes: torch.Tensor = bases.flatten(0, 1)[:vocabulary]
    return codes


INITIALIZATIONS = {
    "pytorch": keep_pytorchs,
    "short-memory": shorten_memory,
    "bigram": wire_as_bigram_table,
}
