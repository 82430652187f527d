"""Running a command while sampling the memory of all its processes."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def memory_samples(process: subprocess.Popen[str], kind: str) -> Iterator[list[float]]:
    """Yield a list that gains the process tree's total, in GB, every two seconds (Linux only).

    `kind` is a line of smaps_rollup: Pss counts shared pages once, and Anonymous is the private
    memory, without mapped files.
    """
    samples, done = [0.0], threading.Event()

    def kilobytes(member: psutil.Process) -> int:
        with suppress(OSError), open(f"/proc/{member.pid}/smaps_rollup") as lines:  # noqa: PTH123
            return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:"))
        return 0

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(process.pid)
            while not done.wait(2):
                samples.append(sum(map(kilobytes, [root, *root.children(True)])) * 1024 / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
