"""Work that depends on a user's data, done so that neither its duration nor its failure shows."""

import math
import mmap
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable


def by_deadline(
    work: Callable[[], bytes | None], fallback: bytes, ends: float
) -> tuple[bytes, bool]:
    """Return the result of `work`, which is as long as `fallback`, and True; or that and False.

    It returns at `ends` on the monotonic clock, and never before. The work runs in a process of its
    own that is killed then, so that it can neither crash the caller nor slow down what follows.
    """
    size = len(fallback)
    with mmap.mmap(-1, 2 * size) as shared:
        shared.write(fallback * 2)  # so that reading either half takes as long

        def in_child() -> None:
            signal.alarm(math.ceil(max(ends - time.monotonic(), 0)) + 1)  # if the caller dies
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(1)  # its pool of threads does not survive a fork
            if (result := work()) is None:
                sys.exit(1)
            shared[size:] = result

        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(max(ends - time.monotonic(), 0))
        is_done = child.exitcode == 0
        child.kill()
        sleep_until(ends)
        first = size if is_done else 0
        return shared[first : first + size], is_done


def sleep_until(moment: float) -> None:
    """Wait for a moment on the monotonic clock."""
    time.sleep(max(moment - time.monotonic(), 0))
