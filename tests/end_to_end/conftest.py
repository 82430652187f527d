"""Real processes: starting them, and seeing what they connect to and leave behind."""

import os
import re
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pytest
from uv import find_uv_bin

# Ray's real hook would zip the working folder, and could fill the disk. This one fails instead.
WITHOUT_UPLOADS = """
import sys
from ray._private.runtime_env import uv_runtime_env_hook as uv

assert uv._get_uv_run_cmdline(), "Ray does not see uv run"
uv.hook = lambda _: sys.exit("Ray would zip the working folder")
from fedpriv.cli.main import main
main()
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if "end_to_end" in item.path.parts:
            item.add_marker(pytest.mark.slow)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):  # a zombie's other threads can still hold its files
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    return True


class Processes:
    """Starts commands with a mark in their environment, which their descendants inherit."""

    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex

    def start(self, *command, **variables):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            # Ray's workers overwrite the start of their environment with a title; this stops that.
            env={**os.environ, "SPT_NOENV": "1", "FEDPRIV_TEST_MARK": self.mark, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, **variables):
        process = self.start(*command, **variables)
        out, err = process.communicate(timeout=600)
        assert process.returncode == 0, out + err
        return out

    def run_under_uv(self, *arguments, first="", **variables):
        """Run fedpriv's command line under `uv run`, in a program that has imported Ray already."""
        uv = [find_uv_bin(), "run", "--no-project", "--offline", "--python", sys.executable]
        return self.run(*uv, sys.executable, "-c", first + WITHOUT_UPLOADS, *arguments, **variables)

    def run_traced(self, *command):
        """Return a command's output, and every address that it or a descendant used."""
        if not shutil.which("strace") or subprocess.call(["strace", "-o", os.devnull, "true"]):
            pytest.skip("needs strace")
        calls = "trace=bind,connect,sendto,sendmsg"
        out = self.run("strace", "-f", "--seccomp-bpf", "-e", calls, "-o", "trace", *command)
        trace = (self.folder / "trace").read_text(errors="replace")
        return out, set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace))

    def alive(self):
        found = psutil.process_iter(["environ", "status"])
        marked = (p for p in found if self.mark in (p.info["environ"] or {}).values())
        return [p for p in marked if p.info["status"] != psutil.STATUS_ZOMBIE]

    def kill(self, pid):
        """Kill a process, and wait until it and its descendants have let go of locks and ports."""
        family = [parent := psutil.Process(pid), *parent.children(recursive=True)]
        parent.kill()
        self.wait_until(lambda: all(map(has_ended, family)))

    @staticmethod
    def wait_until(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the awaited condition never held"
            time.sleep(0.05)


@pytest.fixture
def processes(tmp_path):
    started = Processes(tmp_path)
    yield started
    for process in started.alive():
        with suppress(psutil.NoSuchProcess):  # it may have ended with its parent
            process.kill()
