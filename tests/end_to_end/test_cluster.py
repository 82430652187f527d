"""A cluster of two Ray nodes on loopback."""

import json
import socket
import sys

import pytest
import torch
from safetensors.torch import load_file

import fedpriv

CLUSTER = """
import os, pathlib, sys, tempfile, time
from fedpriv.federation.workers.offline import offline_environment

home = tempfile.TemporaryDirectory(dir="/tmp")
os.environ.update(offline_environment(pathlib.Path(home.name)))
os.environ["RAY_TMPDIR"] = home.name  # where Ray leaves the cluster's address
os.chdir(home.name)
from ray.cluster_utils import Cluster

head = {"num_cpus": 1, "include_dashboard": False}
cluster = Cluster(initialize_head=True, head_node_args=head)
second = cluster.add_node(num_cpus=1)
cluster.wait_for_nodes()
print(cluster.address, flush=True)
while not pathlib.Path(sys.argv[1]).exists():
    time.sleep(0.05)
cluster.remove_node(second, allow_graceful=False)
print("killed", flush=True)
time.sleep(600)
"""

# User i moves coordinate i. Part of the way through its first shard, the second node is killed.
TASK = """
import os, pathlib, time, ray, torch, fedpriv

FOLDER = pathlib.Path({folder!r})

def loss(net, batch):
    if ray.is_initialized():
        node = ray.get_runtime_context().get_node_id()
        (FOLDER / f"node-{{node}}").touch()
        (machine,) = (machine for machine in ray.nodes() if machine["NodeID"] == node)
        if "node:__internal_head__" not in machine["Resources"]:
            with (FOLDER / "trained").open("a") as tally:
                tally.write("x")
            if (FOLDER / "trained").read_text() == "xxx":
                (FOLDER / "kill").touch()
                time.sleep(600)
    return -net.weight[0, batch[0]]

def model():
    net = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    return net

task = fedpriv.Task(model, [torch.tensor([user]) for user in range(8)], loss)
"""
SIMULATE = [sys.executable, "-m", "fedpriv", "simulate"]


@pytest.fixture
def address(processes, tmp_path):
    cluster = processes.start(sys.executable, "-c", CLUSTER, tmp_path / "kill")
    line = cluster.stdout.readline().strip()
    assert line.startswith("127.0.0.1:"), cluster.stderr.read()
    return line


def test_a_cluster_needs_none_of_the_servers_files_and_survives_losing_a_node(
    processes, address, tiny, flags, tmp_path
):
    settings = tiny | {"seed": 0, "rounds": 3}
    script = (
        "import shutil, sys, fedpriv.federation.workers.shipping as ship, fedpriv.cli.main as cli\n"
        "pack = ship.pack\n"
        "ship.pack = lambda *a, **k: (pack(*a, **k), shutil.rmtree('cache'))[0]\n"
        "cli.main()"
    )
    on_cluster = flags(settings | {"workers": 2, "ray_address": address, "out": "text"})
    processes.run(sys.executable, "-c", script, "simulate", *on_cluster, FEDPRIV_CACHE="cache")
    expected = fedpriv.simulate(**settings).model.state_dict()
    torch.testing.assert_close(load_file(tmp_path / "text/model.safetensors"), expected)

    (tmp_path / "code").mkdir()
    (tmp_path / "code/fatal.py").write_text(TASK.format(folder=str(tmp_path)))
    own = {"task": "code/fatal.py:task", "rounds": 3, "users_per_round": 8, "client_lr": 0.8}
    own |= {"noise_multiplier": 0, "ray_address": address, "out": "own"}
    facts = json.loads(processes.run(*SIMULATE, *flags(own), "--json"))
    assert (tmp_path / "kill").exists()
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert facts["charged_rounds"] == 3
    weight = load_file(tmp_path / "own/model.safetensors")["weight"]
    assert weight[0].tolist() == pytest.approx([0.3] * 8)


def test_under_uv_run_a_cluster_is_sent_no_folder(processes, address, tiny, flags):
    settings = tiny | {"workers": 1, "ray_address": address}
    assert json.loads(processes.run_under_uv("simulate", *flags(settings), "--json"))["rounds"] == 4


def test_an_address_without_a_cluster_is_refused_at_once(cli, tiny, flags):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        status, _, err = cli("simulate", *flags(tiny | {"workers": 1, "ray_address": address}))
    assert (status, "--ray-address" in err) == (2, True)
