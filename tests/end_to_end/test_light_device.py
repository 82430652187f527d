"""The light distribution, with nothing that its own dependencies do not bring."""

import importlib.metadata
import json
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fedpriv.deploy.services import free_port

PROJECT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("/usr/sbin/nginx")), reason="needs nginx"
)


def needed(requirements, extra=""):
    """Yield the installed distributions that these requirements bring."""
    for one in map(Requirement, requirements):
        if one.marker is None or one.marker.evaluate({"extra": extra}):
            yield (found := importlib.metadata.distribution(one.name))
            for further in one.extras or [""]:
                yield from needed(found.requires or [], further)


def test_a_device_trains_without_torch_ray_or_arrow(processes, cli, tiny, flags, tmp_path):
    light = tomllib.loads((PROJECT / "clients/python/pyproject.toml").read_text())["project"]
    full = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    assert light["version"] == full["version"]
    (site := tmp_path / "site").mkdir()
    for found in {one.name: one for one in needed(light["dependencies"])}.values():
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(found.locate_file(top))
    assert not [name for name in ("torch", "ray", "pyarrow", "scipy") if (site / name).exists()]
    (site / "fedpriv").symlink_to(PROJECT / "fedpriv")
    (about := site / "fedpriv_device-0.dist-info").mkdir()
    (about / "METADATA").write_text(f"Name: {light['name']}\nVersion: {light['version']}\n")
    device = ["env", f"PYTHONPATH={site}", sys.executable, "-S", "-m", "fedpriv", "deploy"]
    deploy = [sys.executable, "-m", "fedpriv", "deploy"]

    cli("deploy", "init", "server", "--host=127.0.0.1", f"--port={free_port()}")
    processes.run(*deploy, "server", "server", "--detach")
    processes.run(*device, "join", "ann", cli("deploy", "invite", "server", "ann")[1].split()[1])
    (tmp_path / "own.txt").write_text("i want to go home. how are you today\n" * 20)
    processes.run(*device, "device", "ann", "--data=own.txt", "--detach")
    settings = tiny | {"rounds": 1, "users_per_round": 1, "delta": 1e-5, "deadline": 300}
    del settings["workers"]
    processes.run(*deploy, "run", "server", *flags(settings), "--out=run", "--close-early")

    def outcomes():
        sent = json.loads(processes.run(*device, "status", "ann", "--json"))["sent"]
        return [one["accepted"] for one in sent]

    assert outcomes() in ([None], [True])
    processes.wait_until(lambda: outcomes() == [True])
