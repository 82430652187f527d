"""Distinguishing a worker's failure, such as lack of memory, from one caused by a user's data.

A user whose training fails is silently left out. Doing the same when the worker itself fails
would drop all later users too, so one user could erase many. A worker's failure therefore fails
its whole shard, and the server trains those users again.
"""

import errno
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from fedpriv.errors import InputError, printable

# PyTorch reports most of these as a plain RuntimeError, so only the text tells them apart.
_WORKER_MESSAGES = re.compile(
    r"cuda.{0,10} error|device-side assert|cu[a-z]+_status_|cudnn error|out ?of ?memory"
    r"|can't allocate memory|not enough memory|bad_alloc|AcceleratorError",
    re.IGNORECASE,
)
_WORKER_ERRNOS = {errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EIO, errno.ESTALE}
_HOOK_DUTIES = {
    "client_optimizer": "take a list of parameters, and return a torch.optim.Optimizer for them",
    "local_update": "take (model, batches, loss), and train the model in place",
    "update_transform": "take one flat tensor, and return a finite one of the same shape",
}


class HookError(Exception):
    """A hook has failed. Its arguments are the hook's setting, and a description of the error."""

    @property
    def cause(self) -> str:
        """The failure, as a part of a sentence."""
        return f"{self.args[1]} in `{self.args[0]}`"

    @property
    def remedy(self) -> str:
        """What the hook must do, as a sentence."""
        return f"That function must {_HOOK_DUTIES[self.args[0]]}."


class NoGpuError(InputError):
    """The process that is to train on a GPU has none."""


class WorkerError(RuntimeError):
    """This process can no longer be trusted to train anyone."""


def is_worker_failure(error: BaseException) -> bool:
    """Say whether an error, or one that led to it, is about memory, the GPU or the machine.

    A false positive costs only time, since the server then isolates the user who caused it.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        if (
            isinstance(cause, MemoryError | WorkerError)
            or (isinstance(cause, OSError) and cause.errno in _WORKER_ERRNOS)
            or (isinstance(cause, RuntimeError) and _WORKER_MESSAGES.search(repr(cause)))
        ):
            return True
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    return False


@contextmanager
def leaving_out_failed_user() -> Iterator[None]:
    """End the block silently if one user's training fails, and raise if the worker does."""
    try:
        yield
    except Exception as error:
        if is_worker_failure(error):
            raise
        # Stopping would reveal that this user was sampled.


def describe_error(error: BaseException) -> str:
    """Return an error of the user's own code as a short, printable part of a sentence."""
    if isinstance(error, HookError):
        return error.cause
    text = textwrap.shorten(str(error)[:1000], 400, placeholder=" ...").rstrip(".")
    text = printable(text).replace("`", "'")  # backticks would turn its words into flags
    return f"{type(error).__name__} ({text})" if text else type(error).__name__
