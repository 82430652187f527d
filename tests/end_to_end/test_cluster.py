"""Three Ray nodes on loopback. All have a CPU, and all but the head two made-up GPUs."""

import json
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fedpriv
from fedpriv.federation.workers.ray_runtime import find_cluster

PROJECT = str(Path(__file__).parents[2])
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # or a driver looks up its outward address

# A file kill-ID has that node killed, and killed-ID then says so.
CLUSTER = """
import os, pathlib, sys, tempfile, time
from fedpriv.federation.workers.offline import offline_environment

home = tempfile.TemporaryDirectory(dir="/tmp")
os.environ.update(offline_environment(pathlib.Path(home.name)))
os.environ["RAY_TMPDIR"] = home.name  # where Ray leaves the cluster's address
os.chdir(home.name)
from ray.cluster_utils import Cluster

head = {"num_cpus": 1, "num_gpus": 0, "include_dashboard": False}
head["_system_config"] = {"health_check_period_ms": 200}  # to notice a dead node sooner
cluster = Cluster(initialize_head=True, head_node_args=head)
nodes = [cluster.add_node(num_cpus=1, num_gpus=2) for _ in range(2)]
cluster.wait_for_nodes()
print(cluster.address, flush=True)
while nodes:
    time.sleep(0.05)
    for node in list(nodes):
        if pathlib.Path(sys.argv[1], f"kill-{node.node_id}").exists():
            nodes.remove(node)
            cluster.remove_node(node, allow_graceful=False)
            pathlib.Path(sys.argv[1], f"killed-{node.node_id}").touch()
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
                (FOLDER / f"kill-{{node}}").touch()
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
    cluster = processes.start(sys.executable, "-c", CLUSTER, tmp_path)
    line = cluster.stdout.readline().strip()
    assert line.startswith("127.0.0.1:"), cluster.stderr.read()
    return line


def test_a_cluster_counts_everyone_once_as_it_loses_nodes(
    processes, address, tiny, flags, tmp_path
):
    """One test, since each part would otherwise wait for a cluster of its own."""
    check_the_tree_on_the_callers_own_connection(processes, address, tmp_path)
    check_that_no_file_of_the_servers_is_needed_or_zipped(processes, address, tiny, flags, tmp_path)
    check_a_run_on_ray_address_that_loses_a_node(processes, address, flags, tmp_path)


def check_the_tree_on_the_callers_own_connection(processes, address, tmp_path):
    driver = Path(__file__).with_name("cluster_driver.py")
    processes.run(sys.executable, driver, address, tmp_path, PYTHONPATH=PROJECT, **LOOPBACK)
    facts = json.loads((tmp_path / "facts.json").read_text())
    assert facts["workers on each machine"] == [2, 2]
    assert facts["counted"] == [[1, 1, 1, 1]] * 3
    # Users 1 and 3 are on the second machine: its combiner dies, and then the machine.
    assert facts["trained"] == [[1, 1, 1, 1], [1, 2, 1, 2], [1, 2, 1, 2]]
    assert facts["most sums for the server"] == 1
    assert facts["still connected"]


def check_that_no_file_of_the_servers_is_needed_or_zipped(
    processes, address, tiny, flags, tmp_path
):
    settings = tiny | {"seed": 0, "rounds": 3}
    delete_cache = (
        "import shutil, fedpriv.federation.workers.shipping as ship\n"
        "pack = ship.pack\n"
        "ship.pack = lambda *a, **k: (pack(*a, **k), shutil.rmtree('cache'))[0]\n"
    )
    on_cluster = flags(settings | {"workers": 3, "ray_address": address, "out": "text"})
    processes.run_under_uv(
        "simulate", *on_cluster, first=delete_cache, FEDPRIV_CACHE="cache", **LOOPBACK
    )
    expected = fedpriv.simulate(**settings).model.state_dict()
    torch.testing.assert_close(load_file(tmp_path / "text/model.safetensors"), expected)


def check_a_run_on_ray_address_that_loses_a_node(processes, address, flags, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/fatal.py").write_text(TASK.format(folder=str(tmp_path)))
    own = {"task": "code/fatal.py:task", "rounds": 3, "users_per_round": 8, "client_lr": 0.8}
    own |= {"noise_multiplier": 0, "out": "own"}
    out = processes.run(*SIMULATE, *flags(own), "--json", RAY_ADDRESS=address, **LOOPBACK)
    assert len(list(tmp_path.glob("kill-*"))) == 2
    assert len(list(tmp_path.glob("node-*"))) == 2
    assert json.loads(out)["charged_rounds"] == 3
    weight = load_file(tmp_path / "own/model.safetensors")["weight"]
    assert weight[0].tolist() == pytest.approx([0.3] * 8)


@pytest.fixture
def unused_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_an_address_without_a_cluster_is_refused_at_once(cli, tiny, flags, unused_address):
    status, _, err = cli("simulate", *flags(tiny | {"workers": 1, "ray_address": unused_address}))
    assert (status, f"{unused_address}, which --ray-address names" in err) == (2, True)


@pytest.mark.parametrize(
    ("form", "cause"), [("{}", "refused"), ("http://{}", "no host:port"), ("auto", "refused")]
)
def test_ray_address_without_a_cluster_is_refused_before_any_charge(
    tiny, unused_address, monkeypatch, tmp_path, form, cause
):
    found = "ray._private.services.get_ray_address_from_environment"
    monkeypatch.setattr(found, lambda *_: unused_address)  # a cluster that has since stopped
    monkeypatch.setenv("RAY_ADDRESS", form.format(unused_address))
    with pytest.raises(fedpriv.InputError, match=f"the variable RAY_ADDRESS names .*{cause}"):
        fedpriv.simulate(**tiny | {"workers": 1, "ledger": tmp_path / "ledger.jsonl"})
    assert len(fedpriv.Ledger(tmp_path / "ledger.jsonl")) == 0


@pytest.mark.parametrize("value", ["", "local"])
def test_ray_address_can_also_say_that_there_is_no_cluster(monkeypatch, value):
    monkeypatch.setenv("RAY_ADDRESS", value)
    assert find_cluster(None) is None
