"""Run `flwr run .` so that it stays on this machine, fails loudly and leaves nothing running.

By itself, `flwr run` reports to Flower's telemetry, installs the app's dependencies anew, leaves
a SuperLink behind, and exits with 0 when the app fails.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fedpriv.data.prepare import cache_folder
from fedpriv.deploy.services import free_port
from fedpriv.federation.workers.launch import usable_cores
from fedpriv.federation.workers.offline import offline_environment
from fedpriv.runs.store.folder import RunFolder, new_folder_name

PROJECT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def superlink(variables: dict[str, str]) -> Iterator[None]:
    """Run a simulation SuperLink where `flwr run` looks for one, then stop it and its children."""
    port = variables["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"]
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", port, "--control-api-address", f"127.0.0.1:{free_port()}"]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, env=variables, stdout=quiet, stderr=quiet, start_new_session=True
    )
    try:
        while True:
            if process.poll() is not None:
                sys.exit(f"{' '.join(command)} failed; run it by itself to see why.")
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", int(port))):
                break
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", help="a TOML file of settings")
    parser.add_argument("--out", default=new_folder_name(), help="the run folder")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    out = RunFolder(Path(arguments.out).absolute())
    values = {"out": str(out.path), "resume": arguments.resume}
    if arguments.config:
        values["config"] = str(Path(arguments.config).absolute())
    began = time.time()

    with tempfile.TemporaryDirectory(prefix="fedpriv") as home:
        variables = {**os.environ, **offline_environment(Path(home))}
        variables |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), variables["PATH"]]),
            "FEDPRIV_CACHE": str(cache_folder()),
            "FLWR_HOME": home,
            "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
        }
        run_config = Path(home, "run.toml")
        lines = (f"{name} = {json.dumps(v, ensure_ascii=False)}\n" for name, v in values.items())
        run_config.write_text("".join(lines), "utf-8")
        nodes = f"num-supernodes={usable_cores()} client-resources-num-cpus=1"
        command = ["flwr", "run", str(PROJECT), "--stream", "--run-config", str(run_config)]
        with superlink(variables):
            subprocess.run([*command, "--federation-config", nodes], env=variables, check=False)
    return 0 if out.summary.exists() and out.summary.stat().st_mtime >= began else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
