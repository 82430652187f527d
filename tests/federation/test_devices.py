"""What devices say and what the server makes of it, without a network."""

import math

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from torch import nn

import fedpriv
from fedpriv.federation.client import create_client_app
from fedpriv.federation.devices import Devices
from fedpriv.federation.ftrl import DPFTRL
from fedpriv.federation.grids import OwnGrid
from fedpriv.federation.stepping import train_round
from fedpriv.privacy.blt import History, Limits
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe

RECIPE = Recipe(
    client_lr=1.0,
    batch_size=None,
    local_epochs=1,
    single_step=True,
    clipping=Clipping(99.0),
    clip_every_batch=False,
)


class Fleet(OwnGrid):
    def __init__(self, devices, online=None):
        self.devices, self.online, self.replies = dict(enumerate(devices, 1)), online, []

    def get_node_ids(self):
        return list(self.devices) if self.online is None else self.online

    def _deliver(self, messages):
        self.asked = sorted(message.metadata.dst_node_id for message in messages)
        self.replies = [r for m in messages for r in self.devices[m.metadata.dst_node_id](m)]
        return iter(self.replies)


class Owner:
    def __init__(self, admit=lambda ftrl: None):
        self.admit, self.log = admit, []
        self.tell = self.log.append


def honest(push, examples=1, owner=None, find=None):
    data = [torch.tensor([push] * examples)]
    task = fedpriv.Task(lambda: nn.Linear(2, 1, bias=False), data, lambda net, x: -net(x).mean())
    app = create_client_app(find or (lambda _: task.trainer(task.model())), owner or Owner())
    return lambda message: [app(message, Context(0, 1, {}, RecordDict(), {}))]


def says(times=1, **values):
    content = {"reply": ConfigRecord(values)}
    return lambda message: [Message(RecordDict(content), reply_to=message) for _ in range(times)]


def floats(*values):
    return np.array(values, "<f4").tobytes()


def one_round(fleet, kind=fedpriv.DPFedAvg, **changes):
    users = len(fleet.devices)
    settings = {"users": users, "users_per_round": users, "clip_norm": 1.0, "noise_multiplier": 0}
    strategy = kind(**settings | changes, _population=Devices(lambda: fleet.devices, RECIPE, ""))
    arrays, _ = train_round(strategy, fleet, 1, {"weight": np.zeros((1, 2), np.float32)})
    return arrays["weight"][0] * users, strategy


@pytest.mark.parametrize(("clipping", "more"), [("flat", {}), ("adaptive", {"within": False})])
def test_a_device_sends_its_clipped_update_its_weight_and_nothing_else(clipping, more):
    fleet = Fleet([honest([30.0, 40.0], examples=3)])
    total, _ = one_round(fleet, clipping=clipping, weight_cap=4)
    (content,) = (reply.content for reply in fleet.replies)
    values = dict(content["reply"])
    assert np.frombuffer(values.pop("update"), "<f4") == pytest.approx([0.6, 0.8], rel=1e-5)
    assert (list(content), values) == (["reply"], {"weight": 0.75, **more})
    assert total == pytest.approx([0.45, 0.6], rel=1e-5)


def test_a_devices_error_stays_on_the_device():
    def find(description):
        raise OSError("cannot read my diary")

    fleet = Fleet([honest([1.0, 0.0], owner=(owner := Owner()), find=find), honest([math.nan, 0])])
    assert one_round(fleet)[0].tolist() == [0, 0]
    assert [(reply.has_error(), len(reply.content)) for reply in fleet.replies] == [(False, 0)] * 2
    assert "my diary" in owner.log[0]


@pytest.mark.parametrize(
    ("device", "moved"),
    [
        (says(update=floats(3e30, 0), weight=1e9), 1),
        (says(times=3, update=floats(1, 0), weight=1.0), 1),
        (says(update=floats(1, 0), weight=-1.0), 0),
        (says(update=floats(1, 0), weight=math.nan), 0),
        (says(update=floats(1, 0), weight="heavy"), 0),
        (says(update=floats(math.inf, 0), weight=1.0), 0),
        (says(update=floats(1, 0, 0), weight=1.0), 0),
        (says(update=b"odd", weight=1.0), 0),
        (says(update=[1.0, 0.0], weight=1.0), 0),
        (says(), 0),
        (says(times=0), 0),
    ],
)
def test_no_reply_moves_the_model_past_the_bound_or_changes_the_noise(device, moved):
    settings = {"weight_cap": 1, "noise_multiplier": 1, "seed": 0}
    without, _ = one_round(Fleet([honest([0.0, 0.5]), says(times=0)]), **settings)
    total, _ = one_round(Fleet([honest([0.0, 0.5]), device]), **settings)
    assert total - without == pytest.approx([moved, 0], abs=1e-5)


@pytest.mark.parametrize(("bit", "within"), [(True, 1), (False, 0), (7, 0.5), ("yes", 0.5)])
def test_only_a_real_bit_is_a_vote(bit, within):
    fleet = Fleet([says(update=floats(0, 0), within=bit)])
    _, strategy = one_round(fleet, clipping="adaptive", clip_count_noise=1e-9)
    assert strategy.mechanism.clipping.clip_norm == pytest.approx(
        math.exp(0.1 - 0.2 * within), 1e-5
    )


def test_the_roster_is_sampled_whoever_is_online():
    fleet = Fleet([says(times=0)] * 5, online=[2])
    one_round(fleet)
    assert fleet.asked == [1, 2, 3, 4, 5]


def test_ftrl_asks_only_enrolled_devices_that_are_online_and_tells_them_the_limits():
    owner = Owner(admit=(told := []).append)
    fleet = Fleet([honest([1.0, 0.0], owner=owner)] * 5, online=[2, 4, 77])
    limits = Limits(min_separation=3, max_participations=2)
    one_round(fleet, DPFTRL, limits=limits, history=History(id="m"), store=lambda _: None)
    assert fleet.asked == [2, 4]
    assert told[0] == {"id": "m", "step": 0, "noise_multiplier": 0, **vars(limits)}
