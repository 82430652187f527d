"""A new folder for a server or a device."""

from pathlib import Path

from fedpriv.errors import InputError


def create_folder(path: Path) -> Path:
    """Create an empty folder, and return its secrets/ subfolder, which only the owner can read."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{path} already holds files; choose a new folder.")
        (path / "secrets").mkdir(0o700)
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}. Choose another.") from None
    return path / "secrets"
