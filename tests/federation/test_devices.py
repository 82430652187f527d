"""What devices say and what the server makes of it, without a network."""

import json
import math
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from torch import nn

import fedpriv
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.federation import wire
from fedpriv.federation.client import create_client_app
from fedpriv.federation.messages import instruction, to_record
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.greeting import greet
from fedpriv.federation.workers.grids import OwnGrid
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.banded import BandedNoise
from fedpriv.privacy.blt import DpFtrl, Limits
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config.algorithm import hooks_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.text.lstm_shape import describe_model
from fedpriv.training.hooks.spec import NO_HOOKS, Hooks
from fedpriv.training.recipe import Recipe
from tests.serving import serve_round

# Recorded from the first release, for honest([30, 40], examples=3). It must never change.
RELEASED = json.loads(Path(__file__).with_name("released_messages.json").read_text())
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
        self.sent = messages
        self.asked = sorted(message.metadata.dst_node_id for message in messages)
        self.replies = [r for m in messages for r in self.devices[m.metadata.dst_node_id](m)]
        return iter(self.replies)


class Owner:
    def __init__(self, admit=lambda ftrl, fingerprint: None, sizes=(2,)):
        self.admit, self.sizes, self.log = admit, lambda task: list(sizes), []
        self.tell = self.log.append


def honest(push, examples=1, owner=None, find=None, hooks=NO_HOOKS):
    data = [torch.tensor([push] * examples)]
    task = fedpriv.Task(lambda: nn.Linear(2, 1, bias=False), data, lambda net, x: -net(x).mean())
    app = create_client_app(
        find or (lambda _, hooks: task.trainer_with(hooks, task.model())), owner or Owner(), hooks
    )
    return lambda message: [app(message, Context(0, 1, {}, RecordDict(), {}))]


def says(times=1, **values):
    content = {"reply": ConfigRecord(values)}
    return lambda message: [Message(RecordDict(content), reply_to=message) for _ in range(times)]


def floats(*values):
    return np.array(values, "<f4").tobytes()


def one_round(fleet, recipe=RECIPE, hooks=NO_HOOKS, **changes):
    users, start = len(fleet.devices), {"weight": np.zeros((1, 2), np.float32)}
    population = Devices(lambda: fleet.devices, recipe, "", hooks)
    served = serve_round(population, fleet, start, **{"users": users} | changes)
    return served.arrays["weight"][0] * users, served


@pytest.mark.parametrize(("clipping", "more"), [("flat", {}), ("adaptive", {"within": False})])
def test_a_device_sends_its_clipped_update_its_weight_and_nothing_else(clipping, more):
    fleet = Fleet([honest([30.0, 40.0], examples=3)])
    total, _ = one_round(fleet, clipping=clipping, weight_cap=4)
    (content,) = (reply.content for reply in fleet.replies)
    values = dict(content["reply"])
    assert np.frombuffer(values.pop("update"), "<f4") == pytest.approx([0.6, 0.8], rel=1e-5)
    assert len(values.pop("nonce")) == 16
    assert (list(content), values) == (["reply"], {"version": 1, "weight": 0.75, **more})
    assert total == pytest.approx([0.45, 0.6], rel=1e-5)


def test_a_devices_error_stays_on_the_device():
    def find(description, hooks):
        raise OSError("cannot read my diary")

    fleet = Fleet([honest([1.0, 0.0], owner=(owner := Owner()), find=find), honest([math.nan, 0])])
    assert one_round(fleet)[0].tolist() == [0, 0]
    assert not any(b"diary" in reply.content["reply"].deflate() for reply in fleet.replies)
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
        (says(update=floats(1, 0), weight=1.0, version=2), 0),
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
    _, served = one_round(fleet, clipping="adaptive", clip_count_noise=1e-9)
    assert served.clip_norm == pytest.approx(math.exp(0.1 - 0.2 * within), 1e-5)


def test_the_roster_is_sampled_whoever_is_online():
    fleet = Fleet([says(times=0)] * 5, online=[2])
    one_round(fleet)
    assert fleet.asked == [1, 2, 3, 4, 5]


def test_ftrl_asks_only_enrolled_devices_that_are_online_and_tells_them_the_limits():
    told = []
    owner = Owner(admit=lambda ftrl, fingerprint: told.append(ftrl))
    fleet = Fleet([honest([1.0, 0.0], owner=owner)] * 5, online=[2, 4, 77])
    limits = Limits(min_separation=3, max_participations=2)
    one_round(fleet, mechanism=DpFtrl(**vars(limits), decays=(0.9,), scales=(0.5,)))
    assert fleet.asked == [2, 4]
    assert told[0] == {"id": "m", "step": 0, "noise_multiplier": 0, **vars(limits)}


def test_banded_noise_groups_devices_by_name_and_tells_them_nothing_of_it():
    def asked(names):
        fleet = Fleet([], online=[1])
        fleet.devices = dict.fromkeys(names, says(times=0))
        mechanism = BandedNoise(bands=2, coefficients=(0.8, 0.6))
        one_round(fleet, mechanism=mechanism, users=40, users_per_round=20, seed=0)
        assert set(fleet.sent[0].content) == {"arrays", "shard", "protocol", "noise"}
        return fleet.asked

    group = asked(range(1, 41))
    assert 5 < len(group) < 35
    assert asked(range(2, 41, 3)) == [name for name in group if name % 3 == 2]


def fails(*_):
    raise OSError("no text")


def ask(device, records, start=(0, 0)):
    """Return a device's reply to an instruction with these records."""
    content = {name: ConfigRecord(values) for name, values in records.items()}
    content["arrays"] = to_record({"weight": np.array([start], np.float32)})
    (reply,) = device(instruction(RecordDict(content), 1, "1"))
    return dict(reply.content["reply"])


def is_filler(reply):
    return np.isnan(np.frombuffer(reply["update"], "<f4")).all()


def released_round(mechanism, device, recipe=RECIPE):
    """Run the round that was recorded, and return its messages' fleet and its served."""
    fleet, settings = Fleet([device]), {"noise_multiplier": 1.0, "seed": 0}
    if mechanism == "poisson":
        recipe = replace(recipe, batch_size=2, single_step=False, l2_penalty=0.5)
        settings |= {"clipping": "adaptive", "clip_count_noise": 1.0, "weight_cap": 4}
    else:
        settings["mechanism"] = DpFtrl(min_separation=3, max_participations=2)
    total, served = one_round(fleet, recipe=recipe, **settings)
    return fleet, total, served.clip_norm


@dataclass(frozen=True, kw_only=True)
class LaterRecipe(Recipe):
    warm_up: int = 0


@pytest.mark.parametrize("recipe", [RECIPE, LaterRecipe(**vars(RECIPE))], ids=["now", "later"])
@pytest.mark.parametrize("mechanism", ["poisson", "ftrl"])
def test_a_released_device_gets_the_records_that_it_knows(mechanism, recipe):
    (message,) = released_round(mechanism, says(), recipe)[0].sent
    sent = {name: dict(record) for name, record in message.content.config_records.items()}
    ignored = {"protocol": {"version": 1}, "noise": {"noise_multiplier": 1.0}}
    assert sent == RELEASED[mechanism]["instruction"] | ignored
    assert list(message.content.array_records) == ["arrays"]


def test_a_released_device_gets_the_description_that_it_knows():
    shape = ModelShape(**RELEASED["description"]["shape"])
    assert (
        json.loads(describe_model(shape, Vocabulary(["a", "b"]), 1, 100)) == RELEASED["description"]
    )


def test_a_setting_that_does_not_travel_is_refused():
    with pytest.raises(fedpriv.InputError, match="cannot be told `warm_up`"):
        Devices(list, LaterRecipe(**vars(RECIPE) | {"warm_up": 3}), "")


@pytest.mark.parametrize(("mechanism", "moved"), [("poisson", [0.45, 0.6]), ("ftrl", [0.6, 0.8])])
def test_a_released_devices_reply_counts(mechanism, moved):
    reply = RELEASED[mechanism]["reply"]
    released = says(**reply | {"update": bytes.fromhex(reply["update"])})
    total, without = (released_round(mechanism, device)[1] for device in (released, says()))
    assert total - without == pytest.approx(moved, abs=1e-5)


@pytest.mark.parametrize("mechanism", ["poisson", "ftrl"])
def test_a_released_server_gets_the_reply_that_it_knows(mechanism):
    reply = ask(honest([30.0, 40.0], examples=3), RELEASED[mechanism]["instruction"])
    expected = dict(RELEASED[mechanism]["reply"])
    update = np.frombuffer(bytes.fromhex(expected.pop("update")), "<f4")
    assert np.frombuffer(reply["update"], "<f4") == pytest.approx(update)
    assert expected.items() <= reply.items()


def test_a_device_explains_an_instruction_of_a_later_version():
    later = RELEASED["ftrl"]["instruction"] | {"protocol": {"version": 4}}
    assert is_filler(ask(honest([1.0, 0.0], owner=(owner := Owner())), later))
    assert "version 4, and this device reads only up to version 3. Upgrade" in owner.log[0]


@pytest.mark.parametrize("mechanism", ["poisson", "ftrl"])
def test_every_reply_has_full_size_and_none_repeats_another(mechanism):
    devices = [
        honest([30.0, 40.0], examples=9),
        *[honest([0.0, 0.0])] * 2,
        *[honest([1.0, 0.0], find=fails)] * 2,
        honest([1.0, 0.0], examples=0),
        honest([math.nan, 0.0]),
        honest([1.0, 0.0], owner=Owner(admit=fails)),
    ]
    replies = [released_round(mechanism, device)[0].replies[0] for device in devices]
    uploads = [reply.content["reply"].deflate() for reply in replies]
    assert len(set(map(len, uploads))) == 1
    assert len(set(uploads)) == len(uploads)  # Flower uploads equal records only once


def test_filler_moves_neither_the_model_nor_the_clip_norm():
    filler, silent = (
        released_round("poisson", device)[1:] for device in (honest([1.0], find=fails), says(0))
    )
    assert (filler[0].tolist(), filler[1]) == (silent[0].tolist(), silent[1])


@pytest.fixture
def keeper(tmp_path):
    """An owner with a real record of its turns."""
    (server := ServerFolder(tmp_path / "server")).create("localhost", 1, None)
    (folder := DeviceFolder(tmp_path / "device")).create(server.invitation)
    return Owner(admit=folder.admit)


def step(shard=(), **ftrl):
    records = RELEASED["ftrl"]["instruction"]
    return {"shard": records["shard"] | dict(shard), "ftrl": records["ftrl"] | ftrl}


def test_a_step_that_is_asked_again_gets_the_same_update_or_none(keeper):
    device = honest([3.0, 4.0], owner=keeper)
    first = ask(device, step())
    assert not is_filler(first)
    assert is_filler(ask(device, step(), start=(1, 1)))
    assert is_filler(ask(device, step({"clip_norm": 2.0})))
    assert is_filler(ask(device, step({"local_seed": 1})))
    assert is_filler(ask(honest([4.0, 3.0], owner=keeper), step()))  # its text has changed
    assert ask(device, step())["update"] == first["update"]


@pytest.mark.parametrize(
    ("records", "sent", "said"),
    [
        (step(), True, "the clipped update, of norm at most 1. It is for step 0 of the DP-FTRL"),
        ({"shard": step()["shard"]}, True, "The server states no limit on turns"),
        ({"shard": step({"mode": "none"})["shard"]}, True, "the update WITHOUT CLIPPING"),
        (step({"mode": "none"}, noise_multiplier=0.0), True, "the update WITHOUT CLIPPING"),
        (step({"mode": "none"}), False, "hides no unclipped update"),
    ],
)
def test_a_devices_log_says_what_it_sent(keeper, records, sent, said):
    assert is_filler(ask(honest([3.0, 4.0], owner=keeper), records)) != sent
    (line,) = keeper.log
    assert said in line


def released_device(message):
    return [Message(RecordDict(), reply_to=message)]


def greeted(devices, expected=0, online=None):
    """Greet devices, and return the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        greet(Fleet(devices, online), "", [2], expected, print)
    return " ".join(str(warning.message) for warning in caught)


def test_a_greeting_goes_to_all_who_are_online_and_touches_no_data():
    owner = Owner(admit=fails)
    fleet = Fleet([honest([1.0, 0.0], owner=owner, find=fails)] * 4, online=[1, 2, 4])
    greet(fleet, "", [2], 4, print)
    assert fleet.asked == [1, 2, 4]
    assert set(fleet.sent[0].content) == {"protocol", "greeting"}  # the first release needs more
    assert [dict(r.content["reply"]) for r in fleet.replies] == [
        {"version": 3, "state": "ready"}
    ] * 3


def test_released_devices_pass_the_greeting_until_the_version_is_raised(monkeypatch):
    assert greeted([released_device] * 2) == ""
    monkeypatch.setattr(wire, "version_for", lambda hooks, masked=False: 2)
    with pytest.raises(fedpriv.InputError, match=r"Most .* of version 2\. Install"):
        greeted([released_device] * 2)


def test_a_device_explains_a_greeting_of_a_later_version():
    reply = ask(
        honest([1.0], owner=(owner := Owner())), {"protocol": {"version": 4}, "greeting": {}}
    )
    assert reply == {"version": 3, "state": "version"}
    assert "Upgrade fedpriv on this device" in owner.log[0]


def test_another_model_is_warned_of_in_some_devices_and_refused_in_most():
    right, wrong = honest([1.0]), honest([1.0], owner=(owner := Owner(sizes=[2, 1])))
    assert "Some online devices will add nothing. They have another model" in greeted(
        [right, wrong]
    )
    with pytest.raises(fedpriv.InputError, match=r"Most .* another model"):
        greeted([right, wrong, wrong])
    assert "has 2 parameters in 1 tensors, and this device's is another, with 3" in owner.log[0]


@pytest.mark.parametrize(("online", "warned"), [([1], True), ([1, 2], False)])
def test_far_fewer_devices_than_a_round_counts_on_get_a_warning(online, warned):
    assert ("half of the 4 devices" in greeted([released_device] * 4, 4, online)) == warned


def test_devices_that_only_seem_online_are_greeted_until_one_answers():
    answers = iter([says(times=0), says(times=0), released_device])
    greet(Fleet([lambda message: next(answers)(message)]), "", [2], 1, (said := []).append)
    assert len(said) == 2


def hooks(**settings):
    return hooks_of(Settings.from_flat(settings).training)


def test_a_device_runs_its_own_copy_of_the_runs_hooks_and_a_built_in_optimizer():
    fleet = Fleet([honest([0.3, 0.4], hooks=hooks(update_transform="torch:neg"))])
    asked = hooks(update_transform=torch.neg, client_optimizer="adam")
    total, _ = one_round(fleet, hooks=asked, clip_norm=9)
    assert total == pytest.approx([-1, -1], rel=1e-5)  # Adam's first step is the gradient's sign


@pytest.mark.parametrize(
    ("own", "asked"),
    [
        (NO_HOOKS, Hooks(names={"update_transform": "planted_module:neg"})),
        (NO_HOOKS, Hooks(names={"client_optimizer": "planted_module:neg"})),
        (hooks(update_transform=torch.abs), hooks(update_transform=torch.neg)),
        (hooks(update_transform=torch.abs), NO_HOOKS),
    ],
)
def test_a_device_with_other_hooks_imports_nothing_and_is_found_before_any_charge(
    own, asked, tmp_path, monkeypatch
):
    (tmp_path / "planted_module.py").write_text("def neg(update):\n    return -update\n")
    monkeypatch.syspath_prepend(tmp_path)
    fleet = Fleet([honest([0.3, 0.4], hooks=own)])
    with pytest.raises(fedpriv.InputError, match="other hooks than the run"):
        greet(fleet, "", [2], 1, print, asked)
    assert one_round(fleet, hooks=asked)[0].tolist() == [0, 0]
    assert "planted_module" not in sys.modules


def test_a_device_that_knows_no_hooks_cannot_join_a_run_that_has_some():
    with pytest.raises(fedpriv.InputError, match="of version 2"):
        greet(Fleet([says()]), "", [2], 1, print, hooks(client_optimizer="adam"))


def test_a_device_whose_hook_has_the_right_name_and_the_wrong_shape_is_found_by_the_greeting():
    own = Hooks(names={"update_transform": "<neg>"}, functions={"update_transform": torch.sum})
    fleet = Fleet([honest([0.3, 0.4], owner=(owner := Owner()), hooks=own)])
    with pytest.raises(fedpriv.InputError, match="ones that fail"):
        greet(fleet, "", [2], 1, print, hooks(update_transform=torch.neg))
    assert "the same shape" in owner.log[0]
