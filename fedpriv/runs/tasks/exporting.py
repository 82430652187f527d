"""What the families' exports have in common."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError

if TYPE_CHECKING:
    import torch
    from onnxruntime import InferenceSession
    from torch import nn


@dataclass(frozen=True)
class Example:
    """A fixed, public input for a test vector."""

    described: dict[str, Any]  # as the file shows it
    batch: "torch.Tensor"  # of this one input


@dataclass(frozen=True)
class Exported:
    """What a model has written into an export's folder."""

    description: dict[str, Any]  # for model.json
    # Each file that computes otherwise than the run did, loaded to be called as the run's model is.
    networks: Mapping[str, "nn.Module"] = field(default_factory=dict)
    examples: Sequence[Example] = ()


def require_onnx() -> None:
    """Refuse to go on without the packages that write ONNX."""
    if find_spec("onnx") is None or find_spec("onnxruntime") is None:
        raise InputError(
            "Exporting needs an extra. In fedpriv's checkout, run: pip install '.[onnx]'"
        )


def open_onnx(path: Path) -> "InferenceSession":
    """Load a file as a device would."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before onnxruntime is imported
    from onnxruntime import InferenceSession

    return InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])


def create_folder(out: Path) -> None:
    """Create an export's folder, or say why that fails."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another `out`.") from None
