"""Loading the Task that `--task module:name` names."""

import importlib
import sys
from pathlib import Path

from fedpriv.errors import InputError
from fedpriv.training.task import Task


def load_task(reference: str) -> Task:
    """Return the named Task, or what the named function returns. The module may be a .py file."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise InputError(f"`task` is {reference!r}; write module:name or file.py:name.")
    is_file = place.endswith(".py")
    folder, module = (Path(place).parent, Path(place).stem) if is_file else (Path.cwd(), place)
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # and so on the workers' path too
    importlib.invalidate_caches()
    try:
        loaded = importlib.import_module(module)
        if is_file and Path(loaded.__file__ or "").resolve() != Path(place).resolve():
            raise ImportError(f"the name {module!r} belongs to another module; rename the file")
        found = getattr(loaded, name)
        task = found() if callable(found) else found
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"`task` {reference} cannot be loaded: {error!r}. It must name a fedpriv.Task, or a "
            "function without arguments that returns one, in a module that imports from here."
        ) from error
    if not isinstance(task, Task):
        raise InputError(f"`task` {reference} gave a {type(task).__name__}, not a fedpriv.Task.")
    return task
