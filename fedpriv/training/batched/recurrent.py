"""LSTM, GRU and RNN layers in plain operations, since `vmap` cannot run the fused ones.

`run_layers` and `run_cell` take the arguments of `torch.lstm` and `torch.lstm_cell`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from fedpriv.training.batched.derivatives import LstmScan

State = Sequence[Tensor]  # the hidden state, and for an LSTM also the cell's
# From the input's and the hidden state's shares of the gates, and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """Return an LSTM's next state."""
    write, keep, candidate, show = (from_input + from_hidden).chunk(4, dim=-1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * candidate.tanh()
    return show.sigmoid() * cell.tanh(), cell


def gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """Return a GRU's next state."""
    inputs, hidden = from_input.chunk(3, dim=-1), from_hidden.chunk(3, dim=-1)
    reset, keep = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
    candidate = (inputs[2] + reset * hidden[2]).tanh()
    return (candidate + keep * (state[0] - candidate),)


def rnn_tanh(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """Return a plain RNN's next state."""
    return ((from_input + from_hidden).tanh(),)


def rnn_relu(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    """Return the next state of a plain RNN with ReLU."""
    return ((from_input + from_hidden).relu(),)


def run_cell(
    cell: Cell,
    inputs: Tensor,
    state: Tensor | State,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor | State:
    """Take one step, and return the state in the form in which it was given."""
    parts = [state] if isinstance(state, Tensor) else state
    after = cell(linear(inputs, weight_ih, bias_ih), linear(parts[0], weight_hh, bias_hh), parts)
    return after[0] if isinstance(state, Tensor) else after


def run_layers(
    cell: Cell,
    dropout: Callable[[Tensor, float], Tensor],
    inputs: Tensor,
    first_states: Tensor | State,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """Return the last layer's outputs, and then each part of all layers' last states."""
    parts = [first_states] if isinstance(first_states, Tensor) else first_states
    directions, time = 2 if bidirectional else 1, 1 if batch_first else 0
    each = len(weights) // (layers * directions)
    last_states = []
    for layer in range(layers):
        if layer and training:
            inputs = dropout(inputs, p)
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            own, state = weights[place * each : (place + 1) * each], [s[place] for s in parts]
            output, last = _scan(cell, inputs, state, own, has_biases, time, direction == 1)
            outputs.append(output)
            last_states.append(last)
        inputs = torch.cat(outputs, dim=2) if bidirectional else outputs[0]
    return inputs, *(torch.stack(part) for part in zip(*last_states, strict=True))


def _scan(
    cell: Cell,
    inputs: Tensor,
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
    time: int,
    backwards: bool,
) -> tuple[Tensor, State]:
    """Run one layer in one direction along the dimension `time`."""
    weight_ih, weight_hh, *rest = weights
    biases, projection = (rest[:2], rest[2:]) if has_biases else ([], rest)
    if cell is lstm and not projection:
        gates = linear(inputs, weight_ih, biases[0] + biases[1] if biases else None)
        if gates.dtype == weight_hh.dtype:  # not so under autocast, which its backward pass lacks
            return _scan_lstm(gates, state, weight_hh, time, backwards)
    order = slice(None, None, -1 if backwards else 1)
    outputs = []
    for from_input in linear(inputs, weight_ih, *biases[:1]).unbind(time)[order]:
        state = cell(from_input, linear(state[0], weight_hh, *biases[1:]), state)
        if projection:
            state = linear(state[0], *projection), state[1]
        outputs.append(state[0])
    return torch.stack(outputs[order], dim=time), state


def _scan_lstm(
    gates: Tensor, state: State, weight_hh: Tensor, time: int, backwards: bool
) -> tuple[Tensor, State]:
    by_time = gates.movedim(time, 0)
    scan: Callable[..., tuple[Tensor, ...]] = LstmScan.apply
    hiddens, cell, *_ = scan(by_time.flip(0) if backwards else by_time, weight_hh, *state)
    outputs = hiddens.flip(0) if backwards else hiddens
    return outputs.movedim(0, time), (hiddens[-1], cell)
