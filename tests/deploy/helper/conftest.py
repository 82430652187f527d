"""A real helper on loopback, a server's folder, and devices that answer in this process."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from flwr.app import Context, RecordDict
from torch import nn

import fedpriv
from fedpriv.accounting.cap import Cap
from fedpriv.deploy.addresses import Deployment
from fedpriv.deploy.certificates import read_public_key
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.device.service import client_app
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.deploy.helper.service import listening
from fedpriv.deploy.server import runtime
from fedpriv.deploy.server.folder import ServerFolder, read_invitation
from fedpriv.deploy.services import Service, free_port
from fedpriv.federation import time_limit
from fedpriv.federation.workers.grids import OwnGrid
from fedpriv.training.hooks.spec import NO_HOOKS

# The server's task. Its model has the three weights that the devices push on.
TASK = """
import torch, fedpriv

def model():
    net = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    return net

task = fedpriv.Task(model, [torch.zeros(1, 3)], lambda net, x: -net(x).mean())
"""


class Pushing:
    """A device's data, which push the weights in one direction. `before` runs ahead of training."""

    def __init__(self, push):
        data = [torch.tensor([push])]
        model = lambda: nn.Linear(3, 1, bias=False)  # noqa: E731
        self.task = fedpriv.Task(model, data, lambda net, x: -net(x).mean())
        self.before = lambda: None

    def sizes(self, description):
        return [3]

    def __call__(self, description, hooks):
        self.before()
        return self.task.trainer_with(hooks, self.task.model())


class Fleet(OwnGrid):
    """Stands for the SuperLink. `between` runs after each reply has been taken."""

    def __init__(self):
        self.apps, self.sent, self.replies, self.between = {}, [], [], lambda: None

    def get_node_ids(self):
        return list(self.apps)

    def for_greeting(self, _):
        return self

    def _deliver(self, messages):
        for message in messages:
            app = self.apps[message.metadata.dst_node_id]
            self.sent.append(message)
            self.replies.append(app(message, Context(0, 1, {}, RecordDict(), {})))
            yield self.replies[-1]
            self.between()


@pytest.fixture(scope="session")
def task(tmp_path_factory):
    (path := tmp_path_factory.mktemp("task") / "masked_task.py").write_text(TASK)
    return f"{path}:task"


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Make a server and its helper, and return a function that makes further helpers."""
    monkeypatch.chdir(tmp_path)
    (server := ServerFolder(tmp_path / "server")).create("127.0.0.1", free_port(), None)

    def new_helper(name="helper", epsilon=1e6, of=server):
        helper, place = (
            HelperFolder(tmp_path / name),
            Deployment.as_given("127.0.0.1", free_port(), None),
        )
        helper.create(place, read_invitation(of.invitation), Cap(epsilon, 1e-5))
        return helper

    server.use_helper((helper := new_helper()).card())
    return SimpleNamespace(server=server, helper=helper, new_helper=new_helper)


@pytest.fixture
def running(folders):
    """Start the helper, and return a function that restarts it, or starts another."""
    with ExitStack() as stack:

        def restart(helper=folders.helper):
            stack.close()
            stack.enter_context(listening(helper))

        restart()
        restart.stop = stack.close
        yield restart


@pytest.fixture
def waits(monkeypatch):
    """Collect the moments until which devices would wait, and let none of them wait."""
    moments = []
    monkeypatch.setattr(time_limit, "sleep_until", moments.append)
    return moments


@pytest.fixture
def deployment(task, folders, running, waits, cli, flags, tmp_path, monkeypatch, blank_figures):
    """Enrol three devices, and return the parts with a function for `fedpriv deploy run`."""
    fleet, server, devices, data = Fleet(), folders.server, [], []
    for number, push in enumerate(torch.eye(3).tolist()):
        devices.append(device := DeviceFolder(tmp_path / f"device-{number}"))
        device.create(server.invitation)
        device.use_helper(folders.helper.card())
        with server.changing_roster() as roster:
            roster.enrol(str(number), read_public_key(device.public_key))
        data.append(Pushing(push))

    def start_devices():
        apps = [client_app(*own, NO_HOOKS) for own in zip(devices, data, strict=True)]
        fleet.apps = dict(zip(server.node_keys(), apps, strict=True))

    start_devices()
    state, real_state = {"ready": True, "desk": 0, "page_from": None}, Service.state

    def started():
        return {"helper": server.helper().fingerprint} | state

    monkeypatch.setattr(
        Service, "state", lambda one: started() if one.name == "server" else real_state(one)
    )
    monkeypatch.setattr(runtime, "LinkGrid", lambda **_: fleet)
    monkeypatch.setattr(runtime._DeviceClients, "_check_connections", lambda *_: None)

    def run(*more, **changes):
        settings = {"task": task, "rounds": 2, "users_per_round": 3, "out": "run"}
        settings |= {"noise_multiplier": 2, "delta": 1e-5, "accountant": "rdp", "deadline": 3600}
        given = {name: value for name, value in (settings | changes).items() if value is not None}
        return cli("deploy", "run", "server", *flags(given), *more)

    parts = {"fleet": fleet, "devices": devices, "data": data, "state": state, "restart": running}
    return SimpleNamespace(**vars(folders), **parts, run=run, start_devices=start_devices)
