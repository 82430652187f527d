"""A run's metrics as TensorBoard events."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from fedpriv.errors import InputError
from fedpriv.runs.store.folder import RunFolder

Record = Mapping[str, Any]


def require_tensorboard(has_folder: bool) -> None:
    """Refuse `tensorboard` where it cannot work."""
    if not has_folder:
        raise InputError("`tensorboard` writes into the run folder; give `out`.")
    if find_spec("tensorboard") is None:
        raise InputError(
            "`tensorboard` needs an extra. In fedpriv's checkout, run: pip install '.[tensorboard]'"
        )


@contextmanager
def event_log(
    folder: RunFolder | None, history: Sequence[Record]
) -> Iterator[Callable[[Record], None]]:
    """Write the rounds so far anew, and yield a function that adds one; or do nothing."""
    if folder is None:
        yield lambda _: None
        return
    from torch.utils.tensorboard import SummaryWriter

    for earlier in folder.tensorboard.glob("events.out.tfevents.*"):
        earlier.unlink()
    with SummaryWriter(str(folder.tensorboard), flush_secs=5) as writer:

        def log(record: Record) -> None:
            step = record["round"]
            spent = math.inf if record["epsilon"] is None else record["epsilon"]
            for name, value in (dict(record) | {"epsilon": spent}).items():
                if name not in ("round", "delta") and isinstance(value, float):
                    # A round's real duration would tell of its cohort.
                    writer.add_scalar(name, value, step, walltime=step)

        for record in history:
            log(record)
        yield log
