"""Real servers, proxies and devices, in network namespaces of their own where that is permitted."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file

import fedpriv
from fedpriv.deploy.services import free_port
from fedpriv.runs.store.records import read_records

pytestmark = pytest.mark.skipif(
    not (shutil.which("nginx") or shutil.which("/usr/sbin/nginx")), reason="needs nginx"
)
DEPLOY = [sys.executable, "-m", "fedpriv", "deploy"]

# A device that holds each round open until the test lets it go, and then sends garbage.
VANDAL = """
import pathlib, time, numpy as np, fedpriv.federation.client as client, fedpriv.cli.main as cli
from flwr.app import ConfigRecord, RecordDict

def garbage(find_trainer, message, *_):
    number = message.metadata.group_id
    while not pathlib.Path(f"go-{number}").exists():
        time.sleep(0.1)
    if number == "1":
        return RecordDict({"reply": ConfigRecord({"update": b"odd"})})
    size = sum(array.numpy().size for array in message.content["arrays"].values())
    return RecordDict({"reply": ConfigRecord({"update": np.full(size, np.nan, "f4").tobytes()})})

client._own_update = garbage
cli.main()
"""

# What an enrolled device gets when it asks for more than training.
PROBE = """
import http.client, json, pathlib, socket, ssl, sys, httpx
from flwr.proto import control_pb2 as control, fleet_pb2 as fleet
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
from fedpriv.deploy.certificates import as_pem
from fedpriv.deploy.device.folder import DeviceFolder

def status(call, request):
    try:
        call(request)
    except httpx.HTTPStatusError as error:
        return error.response.status_code
    return 200

def raw(path):
    context = ssl.create_default_context(cadata=server.authority)
    connection = http.client.HTTPSConnection(server.address, context=context)
    connection.request("POST", path)
    return connection.getresponse().status

def signed(kind, name):
    key = DeviceFolder(pathlib.Path(name)).private_key()
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    return kind.from_server_address(server.address, False, server.authority.encode(), [signer])

server, other = DeviceFolder(pathlib.Path("ann")).read(), as_pem(open("stranger/device.pub").read())
operator = signed(ControlHttpClient, "ann")
paths = ["/v1/fleet/../control/list-nodes", "/v1/fleet/%2e%2e/control/list-nodes", "/docs"]
paths += ["/v1/runtime/acquire-task", "/v1/fleet/..%2fcontrol%2flist-nodes"]
print(json.dumps({
    "run": status(operator.StartRun, control.StartRunRequest()),
    "enrol": status(operator.RegisterNode, control.RegisterNodeRequest(public_key=other)),
    "paths": sorted(set(map(raw, paths))),
    "self_enrol": status(
        signed(FleetHttpClient, "stranger").RegisterNode,
        fleet.RegisterNodeFleetRequest(public_key=other),
    ),
}))
"""


# A task whose training waits until the test lets it go.
GATED = """
import pathlib, time, torch, fedpriv

def loss(net, batch):
    pathlib.Path("training").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.1)
    return net(batch).mean()

task = fedpriv.Task(lambda: torch.nn.Linear(2, 1), [torch.ones(1, 2)], loss)
"""


def await_line(process, text):
    assert any(text in line for line in process.stderr), f"it ended before saying {text!r}"


@pytest.fixture
def network(processes):
    """Return the server's address, and the prefixes of commands on the server and on devices."""
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    if not tools or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "127.0.0.1", [], []
    holders = [
        processes.start("unshare", "--net", "sh", "-c", "echo; exec sleep 900") for _ in "ab"
    ]
    for holder in holders:
        holder.stdout.readline()
    sides = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
    pair = f"ip link add wire type veth peer name wire netns {holders[1].pid}"
    if subprocess.run([*sides[0], *pair.split()], capture_output=True).returncode:
        return "127.0.0.1", [], []
    for number, side in enumerate(sides, start=1):
        script = (
            f"ip address add 10.9.0.{number}/24 dev wire; ip link set wire up; ip link set lo up"
        )
        subprocess.run([*side, "sh", "-ec", script], check=True)
    return "10.9.0.1", *sides


def test_a_run_survives_restarts_latecomers_and_garbage(processes, network, cli, tiny, tmp_path):
    host, on_server, on_device = network
    (tmp_path / "own.txt").write_text("i want to go home. how are you today\n" * 20)
    settings = tiny | {"rounds": 3, "users_per_round": 2, "seed": 0}
    lines = (f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    (tmp_path / "simulated.toml").write_text("".join(lines))
    cli("deploy", "init", "server", "--host", host, "--listen", host, "--port", free_port())
    for name in ("ann", "vandal", "late", "stranger"):
        cli("deploy", "join", name, "server/invitation.json")
    for name in ("ann", "vandal"):
        cli("deploy", "enrol", "server", name, f"{name}/device.pub")

    def operator(*arguments):
        return json.loads(processes.run(*on_server, *DEPLOY, *arguments, "--json"))

    def device(name, program=DEPLOY[:-1]):
        return processes.start(*on_device, *program, "deploy", "device", name, "--data=own.txt")

    def await_charges(count):
        path = tmp_path / "run/ledger.jsonl"
        processes.wait_until(lambda: path.exists() and len(fedpriv.Ledger(path)) >= count)

    ann, _ = device("ann"), device("vandal", [sys.executable, "-c", VANDAL])
    server = operator("server", "server", "--detach")
    start = [*on_server, *DEPLOY, "run", "server", "--out=run", "--diagnostics", "--json"]
    run = processes.start(*start, "simulated.toml", "--deadline=300", "--close-early")
    stranger = device("stranger")
    answers = json.loads(processes.run(*on_device, sys.executable, "-c", PROBE))
    assert answers.pop("self_enrol") >= 400
    assert answers == {"run": 403, "enrol": 403, "paths": [403]}
    assert (stranger.wait(120), "refuses this device" in stranger.stderr.read()) == (2, True)

    await_line(ann, "Round 1: sending the clipped update")
    processes.kill(ann.pid)
    operator("enrol", "server", "late", "late/device.pub")
    ann, late = device("ann"), device("late")
    (tmp_path / "go-1").touch()

    await_line(late, "Round 2: sending the clipped update")
    processes.kill(server["pid"])
    operator("server", "server", "--detach")
    (tmp_path / "go-2").touch()

    await_charges(3)
    processes.kill(run.pid)
    assert "fedpriv deploy run" in cli("simulate", "--resume", "--out=run", "--workers=0")[2]
    facts = json.loads(processes.run(*start, "--resume", "--deadline=4"))  # the vandal stays silent

    spent = fedpriv.plan(users=2, users_per_round=2, noise_multiplier=1, rounds=4, accountant="rdp")
    assert (facts["rounds"], facts["charged_rounds"], facts["epsilon"]) == (3, 4, spent.epsilon)
    assert (facts["users"], facts["noise_std"], facts["seeded"]) == (2, 0.125, False)
    assert tiny["data"] in facts["scored_on"]
    assert "Floating-point" not in cli("statement", "run")[1]
    assert all("noised_updates" in line for line in read_records(tmp_path / "run/metrics.jsonl"))
    counts = read_records(tmp_path / "run/nonprivate_diagnostics.jsonl")
    assert [line["nonprivate_cohort"] for line in counts] == [2, 3, 3]
    assert [line["nonprivate_usable_updates"] for line in counts[:2]] == [1, 2]
    model = load_file(tmp_path / "run/model.safetensors")
    assert all(tensor.isfinite().all() for tensor in model.values())
    for command in ("report run", "predict run i", "simulate --resume --out=run"):
        assert cli(*command.split())[0] == 0

    processes.wait_until(lambda: operator("status", "server")["devices"]["late"])
    operator("revoke", "server", "late")
    assert (late.wait(120), "refuses this device" in late.stderr.read()) == (2, True)
    for folder in ("ann", "vandal", "server"):
        assert json.loads(cli("deploy", "stop", folder, "--json")[1])["stopped"]
    processes.wait_until(lambda: {process.name() for process in processes.alive()} <= {"sleep"})


def test_nothing_is_charged_until_a_device_can_train_and_no_log_names_a_late_one(
    processes, cli, tiny, tmp_path
):
    (tmp_path / "gated.py").write_text(GATED)
    cli("deploy", "init", "server", "--host", "127.0.0.1", "--port", free_port())
    cli("deploy", "join", "ann", "server/invitation.json")
    cli("deploy", "enrol", "server", "ann", "ann/device.pub")
    (tmp_path / "server/secrets/superlink.log").write_text("an earlier release's cohort")
    processes.run(*DEPLOY, "server", "server", "--detach")

    def logs():
        return {path.name: path.read_text() for path in tmp_path.glob("server/secrets/*.log")}

    start = [*DEPLOY, "run", "server", "--rounds=1", "--users-per-round=1", "--noise-multiplier=1"]
    start += ["--deadline=300", "--close-early", "--delta=1e-5", "--ledger=shared.jsonl"]
    run = processes.start(*start, f"--data={tiny['data']}", "--out=text")
    await_line(run, f"scored on the held-out users of {tiny['data']}")
    await_line(run, "No device is online")
    before = logs()
    device = processes.start(*DEPLOY, "device", "ann", "--task=gated.py:task")
    await_line(run, "have another model than the server")
    await_line(device, "this device's is another, with 3 in 2")
    assert (run.wait(), len(fedpriv.Ledger(tmp_path / "shared.jsonl"))) == (2, 0)

    start += ["--task=gated.py:task", "--out=run", "--diagnostics"]
    run = processes.start(*start)
    processes.wait_until((tmp_path / "training").exists)
    run.terminate()  # which closes the round
    run.wait()
    (tmp_path / "go").touch()
    processes.run(*start, "--resume")  # the device gets to this only after sending its late reply
    (counts,) = read_records(tmp_path / "run/nonprivate_diagnostics.jsonl")
    assert counts["nonprivate_usable_updates"] == 1
    assert logs() == before
    assert "cohort" not in before["superlink.log"]


@pytest.mark.parametrize("flag", ["--mechanism=ftrl", "--helper"])
def test_the_demo_stays_on_loopback_and_leaves_only_its_run(processes, corpus, tmp_path, flag):
    (scratch := tmp_path / "scratch").mkdir()
    arguments = ["--devices=2", "--rounds=2", "--out=run", f"--data={corpus}", flag]
    out, addresses = processes.run_traced(
        "env", f"TMPDIR={scratch}", *DEPLOY, "demo", *arguments, "--json"
    )
    facts = json.loads(out)
    assert (facts["devices"], facts["rounds"], facts["nonprivate_updates_sent"]) == (2, 2, 4)
    assert 7.9 < facts["epsilon"] <= 8
    assert fedpriv.statement(tmp_path / "run")["server_sees_updates"] == (flag != "--helper")
    assert addresses - {"::1"} == {"127.0.0.1"}
    assert not list(scratch.glob("fedpriv*"))
    assert not processes.alive()
