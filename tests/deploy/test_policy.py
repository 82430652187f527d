"""A device's own limits, and its record of what it has sent."""

import json
import math
import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fedpriv import InputError
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.federation import wire
from fedpriv.federation.client import answer_plain, create_client_app
from fedpriv.federation.messages import to_record
from fedpriv.federation.shards import Shard
from fedpriv.federation.turns import Terms, Turn
from fedpriv.privacy.clipping import Clipping
from fedpriv.training.recipe import Recipe

TURN = Turn(round="1", call="c", clip_norm=1.0, noise_multiplier=1.0, values=9, fingerprint="f")


@pytest.fixture
def limited(cli, tmp_path):
    cli("deploy", "init", "server", "--host=localhost")
    cli("deploy", "join", "device", "server/invitation.json")

    def limit(*flags):
        assert cli("deploy", "policy", "device", *flags)[0] == 0
        return DeviceFolder(tmp_path / "device").journal

    return limit


@pytest.mark.parametrize(
    ("flag", "changes"),
    [
        *(("--largest-clip-norm=1", {"clip_norm": norm}) for norm in (1.01, None, math.nan)),
        *(("--least-noise-multiplier=1", {"noise_multiplier": z}) for z in (0.99, None, math.nan)),
        ("--least-noise-multiplier=1", {"clip_norm": None}),
    ],
)
def test_no_message_passes_a_limit(limited, flag, changes):
    limited(flag).check(TURN)
    with pytest.raises(InputError, match="policy"):
        limited("--most-turns=5").check(replace(TURN, **changes))
    limited("--clear").check(replace(TURN, **changes))


def test_turns_count_by_what_was_sent_and_by_the_devices_own_clock(limited, monkeypatch):
    journal, today = limited("--most-turns-a-day=1", "--most-turns=2"), time.time()
    journal.record(TURN)
    journal.check(TURN)  # the same again reveals nothing more
    journal.check(replace(TURN, fingerprint=""))
    with pytest.raises(InputError, match="24 hours"):  # it would show that the text is unchanged
        journal.check(replace(TURN, call="later"))
    for clock in (today, today - 10**6):
        monkeypatch.setattr(time, "time", lambda clock=clock: clock)
        with pytest.raises(InputError, match="24 hours"):
            journal.check(second := replace(TURN, fingerprint="another, for the same round"))
    monkeypatch.setattr(time, "time", lambda: today + 90_000)
    journal.check(second)
    journal.record(second)
    monkeypatch.setattr(time, "time", lambda: today + 10**6)
    with pytest.raises(InputError, match="in all"):
        journal.check(replace(TURN, fingerprint="third"))


def test_a_forbidden_run_is_told_in_the_greeting_and_a_forbidden_turn_trains_nothing(limited):
    journal, find_trainer = limited("--largest-clip-norm=1", "--most-turns=0"), mock.Mock()
    owner = mock.Mock(**{"sizes.return_value": [2]})
    app = create_client_app(find_trainer, owner, limits=journal)
    for clip_norm, state in ((1.0, "ready"), (2.0, "policy"), (None, "policy")):
        greeting = wire.write_greeting("", [2], {})
        wire.state_terms(greeting, Terms(clip_norm=clip_norm, noise_multiplier=1.0))
        assert answer_plain(app, wire.Plain.of(greeting), "0", "c")["state"] == state

    steps = {"client_lr": 1.0, "batch_size": None, "local_epochs": 1, "single_step": True}
    recipe = Recipe(clipping=Clipping(1.0), clip_every_batch=False, **steps)
    shard = Shard(task="", users=[0], recipe=recipe, weight_cap=None, local_seed=0)
    asked = wire.write_instruction(shard, to_record({"w": np.zeros(2, "f4")}), None, {})
    reply = answer_plain(app, wire.Plain.of(asked), "1", "c")
    assert np.isnan(np.frombuffer(reply["update"], "<f4")).tolist() == [True, True]
    assert "allows 0 turns" in owner.tell.call_args.args[0]
    assert not find_trainer.called


def test_a_damaged_record_stops_the_turns(limited, tmp_path):
    (journal := limited("--most-turns=1")).record(TURN)
    (tmp_path / "device/secrets/sent.json").write_text("{")
    with pytest.raises(InputError, match=r"sent\.json"):
        journal.check(TURN)


def test_the_owner_sees_what_was_sent_and_what_became_of_it(cli, limited):
    journal = limited()
    for call in "abc":
        journal.record(replace(TURN, call=call, fingerprint=call))
    assert journal.settle("a", accepted=True).call == "a"
    assert journal.settle("a", accepted=False) is None
    journal.settle("b", accepted=False)
    sent = json.loads(cli("deploy", "status", "device", "--json")[1])["sent"]
    assert [one["accepted"] for one in sent] == [True, False, None]
    assert "too late" in cli("deploy", "status", "device")[1]
