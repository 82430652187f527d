"""What every family checks before it writes an export."""

from importlib.util import find_spec
from pathlib import Path

from fedpriv.errors import InputError


def require_onnx() -> None:
    """Refuse to go on without the packages that write ONNX."""
    if find_spec("onnx") is None or find_spec("onnxruntime") is None:
        raise InputError(
            "Exporting needs an extra. In fedpriv's checkout, run: pip install '.[onnx]'"
        )


def create_folder(out: Path) -> None:
    """Create an export's folder, or say why that fails."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {out}: {error.strerror}. Choose another `out`.") from None
