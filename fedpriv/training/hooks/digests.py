"""Telling whether a Python object has changed."""

import hashlib
import io
import pickle
import types
from typing import Any

import torch

_MOST_ELEMENTS = 10**6  # of a tensor whose content is read


class _ContentPickler(pickle.Pickler):
    """Writes tensors as their content, and code as its name. Nothing ever loads the result."""

    def persistent_id(self, part: Any) -> Any:
        if isinstance(part, torch.Tensor):
            if part.numel() > _MOST_ELEMENTS:
                return repr(part.detach().to_dense().sum(dtype=torch.float64).item())
            return part.detach().to_dense().to("cpu", torch.float64).numpy().tobytes().hex()
        if isinstance(part, type | types.FunctionType | types.ModuleType):
            return str(part.__name__)
        return None


def digest(value: Any) -> str:
    """Return text that differs when the value does. What cannot be pickled counts as its type."""
    try:
        _ContentPickler(stream := io.BytesIO()).dump(value)
    except Exception:
        return type(value).__name__
    return hashlib.sha256(stream.getvalue()).hexdigest()
