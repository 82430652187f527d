"""One step of the LSTM as an ONNX model, in float32 or with 8-bit weights."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from fedpriv.nextword.shape import ModelShape
from fedpriv.training.layout import Arrays

_OPSET, _IR_VERSION = 17, 8  # old enough for the runtimes on phones
_ZERO = 128  # weights are unsigned, since AVX2's product of unsigned and signed bytes saturates


class _Graph:
    """Collects nodes and constants. Calling it adds a node, and returns its first output's name."""

    def __init__(self, quantized: bool) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self._quantized = quantized

    def __call__(self, operator: str, *inputs: str, to_name: str = "", **attributes: Any) -> str:
        output = to_name or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def several(self, operator: str, source: str, names: str, **attributes: Any) -> list[str]:
        outputs = [f"{name}_{len(self.nodes)}" for name in names.split()]
        self.nodes.append(helper.make_node(operator, [source], outputs, **attributes))
        return outputs

    def constant(self, name: str, value: Any, dtype: type = np.float32) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, name: str, rows: NDArray[Any]) -> str:
        """Store a matrix [outputs, inputs] transposed; quantised, each output has its own scale."""
        if not self._quantized:
            return self.constant(name, rows.T)
        scales = np.maximum(np.abs(rows).max(axis=1), 1e-12) / 127
        self.constant(f"{name}_scale", scales)
        self.constant(f"{name}_zero", _ZERO, np.uint8)
        return self.constant(name, np.round(rows.T / scales) + _ZERO, np.uint8)

    def product(self, source: str, weight: str) -> str:
        if not self._quantized:
            return self("MatMul", source, weight)
        values, scale, zero = self.several("DynamicQuantizeLinear", source, "values scale zero")
        counts = self("MatMulInteger", values, weight, zero, f"{weight}_zero")
        scales = self("Mul", scale, f"{weight}_scale")
        return self("Mul", self("Cast", counts, to=TensorProto.FLOAT), scales)

    def look_up(self, weight: str, ids: str) -> str:
        rows = self("Transpose", self("Gather", weight, ids, axis=1))
        if not self._quantized:
            return rows
        centred = self(
            "Sub", self("Cast", rows, to=TensorProto.FLOAT), self.constant("zero", _ZERO)
        )
        column = self("Unsqueeze", ids, self.constant("axis", [1], np.int64))
        return self("Mul", centred, self("Gather", f"{weight}_scale", column))


def step_model(shape: ModelShape, arrays: Arrays, *, quantized: bool) -> bytes:
    """Return the model from (word, hidden, cell) to (logits, next_hidden, next_cell)."""
    node = _Graph(quantized)
    lengths = np.linalg.norm(arrays["embedding"], axis=1, keepdims=True)
    table = node.weight("embedding", arrays["embedding"] / np.maximum(lengths, 1e-12))
    input_weight = node.weight("input", arrays["lstm.weight_ih_l0"] * shape.input_scale)
    state_weight = node.weight("state", arrays["lstm.weight_hh_l0"])
    bias = node.constant("bias", arrays["lstm.bias_ih_l0"] + arrays["lstm.bias_hh_l0"])

    driven = node("Add", node.product(node.look_up(table, "word"), input_weight), bias)
    gates = node("Add", driven, node.product("hidden", state_weight))
    i, f, g, o = node.several("Split", gates, "i f g o", axis=1)
    kept, added = (
        node("Mul", node("Sigmoid", f), "cell"),
        node("Mul", node("Sigmoid", i), node("Tanh", g)),
    )
    cell = node("Add", kept, added, to_name="next_cell")
    hidden = node("Mul", node("Sigmoid", o), node("Tanh", cell), to_name="next_hidden")
    projected = node.product(hidden, node.weight("projection", arrays["projection.weight"]))
    output = node("Add", projected, node.constant("projection_bias", arrays["projection.bias"]))
    node("Identity", node.product(output, table), to_name="logits")

    def floats(name: str, size: int) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", size])

    word = helper.make_tensor_value_info("word", TensorProto.INT64, ["batch"])
    graph = helper.make_graph(
        node.nodes,
        "next_word",
        [word, *(floats(name, shape.state) for name in ("hidden", "cell"))],
        [
            floats("logits", shape.vocabulary),
            floats(hidden, shape.state),
            floats(cell, shape.state),
        ],
        node.constants,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="fedpriv"
    )
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())
