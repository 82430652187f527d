"""Where runs are kept whose caller gave no `out`, but whose results are read from a folder."""

import atexit
import shutil
import tempfile
from pathlib import Path


def temporary_folder() -> Path:
    """Return a new folder that only this user can read, and that lasts as long as this process."""
    path = tempfile.mkdtemp(prefix="fedpriv-")
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)
