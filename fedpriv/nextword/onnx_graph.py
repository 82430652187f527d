"""One step of the LSTM as an ONNX model, in float32 or with 8-bit weights."""

import os
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from fedpriv.nextword.shape import ModelShape
from fedpriv.training.layout import Arrays

_OPSET = 17  # old enough for the runtimes on phones
_INPUTS = ["word", "hidden", "cell"]
_OUTPUTS = ["logits", "next_hidden", "next_cell"]


class _Step(nn.Module):
    """WordLSTM for a single word, with its state as explicit inputs and outputs."""

    def __init__(self, shape: ModelShape, arrays: Arrays) -> None:
        super().__init__()
        self.input_scale = shape.input_scale
        self.lstm = nn.LSTMCell(shape.embedding, shape.state, device="meta")
        self.projection = nn.Linear(shape.state, shape.embedding, device="meta")
        weights = {name.removesuffix("_l0"): torch.from_numpy(a) for name, a in arrays.items()}
        embedding = functional.normalize(weights.pop("embedding"), dim=1)
        self.load_state_dict(weights, assign=True)
        # One column a word, as the output layer needs it. If that layer transposed the table, the
        # exporter would store the transpose as a second copy.
        self.embedding = nn.Parameter(embedding.T.contiguous())

    def forward(
        self, word: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        embedded = self.input_scale * self.embedding.index_select(1, word).T
        hidden, cell = self.lstm(embedded, (hidden, cell))
        return self.projection(hidden) @ self.embedding, hidden, cell


def step_model(shape: ModelShape, arrays: Arrays, *, quantized: bool) -> bytes:
    """Return the model from (word, hidden, cell) to (logits, next_hidden, next_cell)."""
    word = torch.zeros(1, dtype=torch.int64)
    hidden, cell = torch.zeros(1, shape.state), torch.zeros(1, shape.state)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "model.onnx")
        torch.onnx.export(
            _Step(shape, arrays),
            (word, hidden, cell),
            str(path),
            input_names=_INPUTS,
            output_names=_OUTPUTS,
            dynamic_axes={name: {0: "batch"} for name in _INPUTS + _OUTPUTS},
            opset_version=_OPSET,
            dynamo=False,  # the newer exporter writes a Split node that is invalid in opset 17
        )
        if quantized:
            _quantize_in_place(path)
        return path.read_bytes()


def _quantize_in_place(path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime is imported
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic

    # onnxruntime's optimiser would add operators that other runtimes lack.
    quant_pre_process(path, path, skip_optimization=True, skip_symbolic_shape=True)
    # Weights are unsigned, since AVX2's product of unsigned and signed bytes saturates.
    quantize_dynamic(path, path, per_channel=True, weight_type=QuantType.QUInt8)
