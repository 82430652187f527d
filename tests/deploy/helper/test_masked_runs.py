"""Whole runs with a helper: their result, their statements, and what crashes do to them."""

import itertools
import json
import math
import os
import shutil
import signal
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import fedpriv
from fedpriv.data.origin import ReadOptions
from fedpriv.deploy.device.folder import DeviceFolder
from fedpriv.deploy.device.journal import Policy
from fedpriv.deploy.device.local_data import LocalData
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.deploy.device.service import client_app
from fedpriv.deploy.helper import link
from fedpriv.deploy.helper.records import FolderRecords
from fedpriv.errors import InputWarning
from fedpriv.federation import masked_turns, wire
from fedpriv.federation.link.message_internals import set_message_id, train_message
from fedpriv.federation.shards import Shard
from fedpriv.privacy.secure_aggregation import helper as helper_logic
from fedpriv.privacy.secure_aggregation.ring import mask_of
from fedpriv.privacy.secure_aggregation.sealing import key_bytes, unseal
from fedpriv.privacy.secure_aggregation.server import MaskedRound
from fedpriv.runs.store.records import read_records
from fedpriv.training.hooks.spec import NO_HOOKS
from tests.conftest import Crash

PLAIN_STEP = {"server_optimizer": "plain", "server_lr": 1, "client_lr": 10, "clip_norm": 2}


def steps_of(ledger):
    """Return the number of steps of each mechanism in a ledger."""
    ids = [charge.release.history[0] for charge in ledger]
    return [len(list(steps)) for _, steps in itertools.groupby(ids)]


def test_a_run_gives_the_plain_sum_and_both_ledgers_agree(deployment):
    status, out, err = deployment.run("--json", **PLAIN_STEP, noise_multiplier=0.01, weight_cap=2)
    assert status == 0, err
    # Each device moves its own weight by 2 at the weight 1/2, twice, and the divisor is 3.
    assert load_file("run/model.safetensors")["weight"][0] == pytest.approx([2 / 3] * 3, abs=0.1)
    assert [
        line["noised_updates"] for line in read_records(Path("run/metrics.jsonl"))
    ] == pytest.approx([3, 3], abs=2)
    assert json.loads(out)["epsilon"] == pytest.approx(
        deployment.helper.ledger().epsilon(1e-5, "rdp")
    )
    for reply in deployment.fleet.replies[3:]:
        sizes = {name: len(v) for name, v in reply.content["reply"].items() if name != "version"}
        assert sizes == {"update": 16, "seed": 209}


def test_the_statements_say_who_sees_what(deployment, cli):
    assert deployment.run(accountant="auto")[0] == 0
    own = json.loads(cli("statement", "run", "--json")[1])
    size = {"users": 3, "users_per_round": 3, "rounds": 2, "delta": 1e-5, "mechanism": "ftrl"}
    one, both = (fedpriv.plan(**size, noise_multiplier=z).epsilon for z in (2, 2 * math.sqrt(2)))
    expected = {"server": one, "helper": one, "outsiders": both}
    assert own["epsilon_against"] == pytest.approx(expected, rel=1e-4)
    assert (own["server_sees_updates"], own["caveats"]) == (
        False,
        ["zero_out", "counted", "helper"],
    )
    text = " ".join(cli("statement", "run")[1].split())
    for phrase in ("no outside review", "colluding", deployment.helper.card().fingerprint):
        assert phrase in text
    assert (
        fedpriv.statement("run/ledger.jsonl", delta=1e-5).epsilon_against == own["epsilon_against"]
    )
    for command in (
        ["deploy", "helper", "statement", "helper"],
        ["statement", "helper/ledger.jsonl"],
    ):
        helpers = json.loads(cli(*command, "--json")[1])
        assert helpers["epsilon"] == pytest.approx(one)
        assert helpers["epsilon_against"] == {"server": deployment.helper.card().epsilon}
        assert helpers["shared_ledger"]["cap_holds"]


@pytest.mark.parametrize("host", ["server", "helper"])
def test_browsers_are_excluded_from_the_guarantee_against_the_pages_host(deployment, host):
    deployment.state["page_from"] = host
    deployment.run(rounds=1)
    made = fedpriv.statement("run")
    assert [code for code in made.caveats if "page" in code] == [f"{host}_page"]
    assert f"Browsers had to trust the {host}" in made.summary
    assert f"Browser devices, against the {host}, since" in " ".join(made.not_covered)


@pytest.mark.parametrize(("replies", "sources"), [(4, ["run", "run/ledger.jsonl"]), (7, ["run"])])
def test_a_server_that_takes_over_the_page_within_a_run_is_named_too(deployment, replies, sources):
    def restart_with_own_page():
        is_due = len(deployment.fleet.replies) >= replies  # three a round, after three greetings
        deployment.state["page_from"] = "server" if is_due else "helper"

    restart_with_own_page()
    deployment.fleet.between = restart_with_own_page
    assert deployment.run()[0] == 0
    for source in sources:
        not_covered = " ".join(fedpriv.statement(source).not_covered)
        assert all(f"against the {host}, since" in not_covered for host in ("server", "helper"))


@pytest.mark.parametrize("moment", ["_deliver", "get_node_ids"])
def test_a_page_that_moves_before_the_first_charge_has_both_hosts_in_it(deployment, moment):
    """It moves during the greeting, or while the first round waits for devices."""
    fleet, real = deployment.fleet, getattr(deployment.fleet, moment)

    def restarting(*arguments):
        if fleet.replies or moment == "_deliver":
            deployment.state["page_from"] = "helper"
        return real(*arguments)

    deployment.state["page_from"] = "server"
    setattr(fleet, moment, restarting)
    assert deployment.run(rounds=1)[0] == 0
    assert {"server_page", "helper_page"} <= fedpriv.Ledger("run/ledger.jsonl").caveats().keys()


def test_a_run_that_builds_on_another_does_not_put_both_under_one_cap(deployment):
    deployment.run(rounds=1)
    deployment.run(rounds=1, init="run", out="next")
    texts = [fedpriv.statement(name).who_sees_what[0] for name in ("run", "next")]
    assert ["caps of different helpers add up" in text for text in texts] == [False, True]


def test_no_later_or_earlier_run_borrows_the_guarantee_against_the_server(deployment, cli, task):
    deployment.run(rounds=1)
    simulate = ["simulate", f"--task={task}", "--helper", "--rounds=1", "--workers=0"]
    simulate += ["--noise-multiplier=2", "--delta=1e-5", "--accountant=rdp"]
    assert cli(*simulate, "--init=run", "--out=later")[0] == 0
    assert cli(*simulate, "--out=earlier")[0] == 0
    assert deployment.run(rounds=1, init="earlier", out="masked")[0] == 0
    for source in ("later", "earlier", "masked", "masked/ledger.jsonl"):
        made = fedpriv.statement(source)
        assert (made.server_sees_updates, made.epsilon_against) == (True, None)
        assert "against either" not in repr(made).replace("\n", " ")


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ({"mechanism": "poisson"}, "needs --mechanism ftrl"),
        ({"noise_multiplier": 0}, "Change the model, the noise"),
        ({"noise_multiplier": 0.001}, "cap of ε = 1e+06"),
        ({"training_seconds": 3599.5}, "past the --deadline"),
    ],
)
def test_a_run_that_the_helper_cannot_serve_is_refused_before_it_begins(deployment, change, remedy):
    status, _, err = deployment.run(**change)
    assert (status, remedy in err) == (2, True), err
    assert (Path("run").exists(), deployment.fleet.sent) == (False, [])


def test_the_helpers_policy_and_cap_hold_over_all_runs(deployment, cli):
    deployment.restart(helper := deployment.new_helper("strict", epsilon=5))
    for folder in (deployment.server, *deployment.devices):
        folder.use_helper(helper.card())
    deployment.start_devices()
    cli("deploy", "helper", "policy", "strict", "--largest-epsilon=2", "--most-parameters=2")
    assert "allows models of 2 parameters" in deployment.run()[2]
    cli("deploy", "helper", "policy", "strict", "--most-parameters=3")
    assert "allows ε = 2 for a run" in deployment.run()[2]
    cli("deploy", "helper", "policy", "strict", "--clear")
    assert [deployment.run(out=name)[0] for name in "abc"] == [0, 0, 2]
    facts = json.loads(cli("deploy", "helper", "status", "strict", "--json")[1])
    assert (facts["mechanisms"], facts["releases"]) == (2, 4)
    assert facts["epsilon"] < 5


def test_devices_with_another_helper_or_none_stop_the_run_before_any_charge(deployment, tmp_path):
    deployment.devices[0].use_helper(deployment.new_helper("other").card())
    shutil.copy(deployment.server.invitation, deployment.devices[1].index)
    deployment.start_devices()
    status, _, err = deployment.run()
    assert (status, "the same helper.json" in err) == (2, True)
    assert len(deployment.helper.ledger()) == 0


def test_garbage_from_one_device_leaves_the_model_finite_and_is_reported(deployment):
    user, honest = next(iter(deployment.fleet.apps.items()))

    def vandal(message, context):
        reply = honest(message, context)
        if "update" in (values := reply.content["reply"]):
            flipped = np.frombuffer(values["update"], "<u4") + np.uint32(2**31)
            values["update"] = flipped.tobytes()
        return reply

    deployment.fleet.apps[user] = vandal
    status, out, err = deployment.run(noise_multiplier=0.01, rounds=1)
    assert (status, "SPOILT" in err, "1 of the rounds were SPOILT" in out) == (0, True, True)
    assert np.isfinite(load_file("run/model.safetensors")["weight"]).all()


def test_a_helper_that_restarts_within_a_round_gets_its_seeds_again(deployment, monkeypatch):
    outages = iter([None] * 3 + [deployment.restart, deployment.restart.stop, deployment.restart])
    deployment.fleet.between = lambda: (next(outages, None) or list)()
    monkeypatch.setattr(link, "time", type("Clock", (), {"sleep": lambda _: deployment.restart()}))
    status, _, err = deployment.run(**PLAIN_STEP, noise_multiplier=0.01, rounds=1)
    assert (status, "waits until it is back" in err) == (0, True)
    assert load_file("run/model.safetensors")["weight"][0] == pytest.approx([2 / 3] * 3, abs=0.1)


def test_a_mechanism_that_the_helper_has_lost_is_replaced_on_both_sides(
    deployment, crash_before_round
):
    assert crash_before_round(2, lambda: deployment.run(rounds=3))
    (stored,) = deployment.helper.mechanisms.iterdir()
    stored.write_bytes(stored.read_bytes()[:-1] + b"?")
    deployment.restart()
    status, _, err = deployment.run("--resume", rounds=3)
    assert (status, "both servers begin another" in err) == (0, True)
    ledgers = (fedpriv.Ledger("run/ledger.jsonl"), deployment.helper.ledger())
    assert list(map(steps_of, ledgers)) == [[1, 2], [1, 2]]


@pytest.mark.parametrize("restored", [["run"], ["run", "server"]])
@pytest.mark.parametrize("finishes", [False, True])
def test_a_restored_backup_of_a_run_is_refused(deployment, crash_before_round, restored, finishes):
    assert crash_before_round(2, lambda: deployment.run(rounds=4))
    for name in restored:
        shutil.copytree(name, f"old-{name}")
    resume = partial(deployment.run, "--resume", rounds=4)
    assert resume()[0] == 0 if finishes else crash_before_round(3, resume)
    for name in restored:
        shutil.rmtree(name)
        shutil.copytree(f"old-{name}", name)
    status, _, err = resume()
    assert (status, "older copy" in err) == (2, True)
    assert steps_of(deployment.helper.ledger()) == [4 if finishes else 3]


def test_a_restored_run_that_recovers_its_charges_from_a_shared_ledger_goes_on(
    deployment, crash_before_round
):
    run = partial(deployment.run, rounds=4, ledger="shared.jsonl", ledger_cap=100)
    assert crash_before_round(2, run)
    shutil.copytree("run", "old")
    assert crash_before_round(3, partial(run, "--resume"))
    shutil.rmtree("run")
    shutil.copytree("old", "run")
    assert run("--resume")[0] == 0
    assert steps_of(fedpriv.Ledger("run/ledger.jsonl")) == steps_of(deployment.helper.ledger())


def test_a_helper_that_repeats_its_nonce_gets_no_step_twice_from_a_ledger(deployment, monkeypatch):
    monkeypatch.setattr(helper_logic, "os", type("Stuck", (), {"urandom": bytes}))
    monkeypatch.setattr(FolderRecords, "charge", lambda *_: None)
    assert deployment.run(rounds=1)[0] == 0
    status, _, err = deployment.run(rounds=1, init="run", out="next")
    assert (status, "already holds this step" in err) == (2, True), err
    assert len(deployment.fleet.sent) == 9  # two greetings and one round, to three devices


def test_a_run_stops_after_two_rounds_without_an_upload(deployment):
    nothing = lambda message, _: Message(wire.write_answer(wire.READY), reply_to=message)  # noqa: E731
    deployment.fleet.apps = dict.fromkeys(deployment.fleet.apps, nothing)
    status, _, err = deployment.run(rounds=9)
    assert (status, "admitted no upload" in err, len(deployment.helper.ledger())) == (2, True, 2)


def test_a_simulations_configuration_starts_and_resumes_a_masked_run(
    deployment, crash_before_round
):
    Path("simulated.toml").write_text("helper = false")
    assert crash_before_round(2, lambda: deployment.run("simulated.toml"))
    assert deployment.run("simulated.toml", "--resume")[0] == 0
    assert not fedpriv.statement("run").server_sees_updates


def test_a_server_that_has_not_been_restarted_for_its_helper_begins_no_run(deployment):
    deployment.state["helper"] = None
    status, _, err = deployment.run()
    assert (status, "start it again" in err) == (2, True)


def test_a_run_cannot_be_resumed_with_another_helper(deployment, crash_before_round):
    assert crash_before_round(2, deployment.run)
    deployment.server.use_helper(deployment.new_helper("other").card())
    assert "began with another helper" in deployment.run("--resume")[2]


def test_a_server_killed_at_any_write_releases_no_step_twice(deployment, monkeypatch):
    released, real_finish = [], MaskedRound.finish

    def finish(masked):
        released.append((masked.description.digest, masked.step))
        return real_finish(masked)

    monkeypatch.setattr(MaskedRound, "finish", finish)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed; no power is lost here
    outcomes = set()
    for nth in itertools.count(1):
        writes, out, before = itertools.count(1), f"run-{nth}", len(deployment.helper.ledger())

        def fragile(file, writes=writes, nth=nth, out=out):
            name = Path(f"/proc/self/fd/{file}").readlink()
            is_the_server = threading.current_thread() is threading.main_thread()
            counts = is_the_server and name.is_file() and "device-" not in str(name)
            if counts and Path(out, "checkpoint.safetensors").exists() and next(writes) == nth:
                raise Crash

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "fsync", fragile)
                deployment.run(out=out)
            break
        except Crash:
            status, _, err = deployment.run("--resume", out=out)
        assert status == 0, err
        own, helpers = fedpriv.Ledger(f"{out}/ledger.jsonl"), fedpriv.Ledger()
        helpers.include(list(deployment.helper.ledger())[before:])
        assert helpers.epsilon(1e-5) <= own.epsilon(1e-5) * (1 + 1e-9)
        outcomes.add(tuple(steps_of(own)))
    assert len(set(released)) == len(released)
    assert outcomes == {(2,), (1, 1)}


# What a device does


@pytest.fixture
def asking(deployment):
    """Return a real instruction, and a function that puts any content to the first device."""
    deployment.run(rounds=1, **PLAIN_STEP)
    user, device = next(iter(deployment.fleet.apps)), deployment.devices[0]
    plain = wire.Plain.of(deployment.fleet.sent[-1].content)
    numbers = itertools.count(1)

    def fresh():
        """Return the instruction with another nonce, as for a new mechanism."""
        content = plain.content()
        old = content["masks"]["description"]
        content["masks"]["description"] = f"{old[:136]}{next(numbers):064x}{old[200:]}"
        return content

    def ask(content, app=None):
        message = train_message(content, run=0, sender=0, node=0, group="1")
        set_message_id(message, "id")
        reply = (app or deployment.fleet.apps[user])(message, Context(0, 1, {}, RecordDict(), {}))
        return reply.content["reply"]

    def unmasked(content):
        """Return what is under the mask, in clip norms, or None if nothing is sent."""
        if dict(reply := ask(content)) == {"version": 1}:
            return None
        request, name = (
            wire.read_mask_request(content),
            key_bytes(device.private_key().public_key()),
        )
        seed = unseal(reply["seed"], request.description, 0, deployment.helper.private_key(), name)
        words = np.frombuffer(reply["update"], "<u4") - mask_of(seed, request.description.length)
        return (words.view("<i4") / request.description.scale).tolist()

    ask.fresh, ask.unmasked = fresh, unmasked
    return ask


def test_a_device_with_a_helper_never_sends_an_unmasked_update(asking):
    assert asking.unmasked(asking.fresh()) == pytest.approx([math.sqrt(0.96), 0, 0, 0.2], abs=1e-5)
    plain = asking.fresh()
    del plain["masks"], plain["shard"]["masked"]
    plain["protocol"]["version"] = 1
    assert dict(asking(plain)) == {"version": 1}


def test_a_repeated_request_gets_nothing_even_after_a_restart(asking, deployment):
    content = asking.fresh()
    assert asking.unmasked(content) is not None
    deployment.start_devices()
    assert asking.unmasked(content) is None


def test_a_device_without_a_helper_gives_a_masked_run_no_update(asking, deployment, tmp_path):
    (other := DeviceFolder(tmp_path / "other")).create(deployment.server.invitation)
    reply = asking(asking.fresh(), client_app(other, deployment.data[0], NO_HOOKS))
    assert np.isnan(np.frombuffer(reply["update"], "<f4")).all()
    with pytest.raises(TypeError, match="masked"):  # as the first release reads an instruction
        Shard.from_record(asking.fresh()["shard"])


def test_every_failure_sends_masked_zeros_at_the_same_time(asking, deployment, waits, monkeypatch):
    now, data = time.monotonic(), deployment.data[0]
    monkeypatch.setattr(masked_turns, "time", type("Clock", (), {"monotonic": lambda: now}))

    def outcome(training_seconds=600.0, **recipe):
        content = asking.fresh()
        content["masks"]["training_seconds"] = training_seconds
        content["shard"].update(recipe)
        vector = asking.unmasked(content)
        assert waits[-1] == now + training_seconds + 1
        return vector

    assert outcome(mode="none") == [0] * 4  # the update is then too long
    assert outcome(client_lr="fast") == [0] * 4
    assert outcome(training_seconds=0.01, local_epochs=10**9) == [0] * 4
    for data.before in (lambda: 1 / 0, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        assert outcome() == [0] * 4
    data.before = lambda: None
    assert any(outcome())


def test_a_device_with_a_helper_takes_part_without_any_data(tmp_path):
    (empty := tmp_path / "empty.txt").touch()
    own = OwnData(paths=[empty], options=ReadOptions(), user=None, cache=tmp_path / "cache")
    with pytest.warns(InputWarning, match="masked zeros"):
        LocalData(own, hides_failures=True)
    for data, hides in ((own, False), (replace(own, paths=[tmp_path / "typo"]), True)):
        with pytest.raises(fedpriv.InputError):
            LocalData(data, hides_failures=hides)


def test_a_turn_counts_against_the_policy_whatever_the_data(asking, deployment):
    journal, data = deployment.devices[0].journal, deployment.data[0]
    journal.set_policy(Policy(most_turns=2))
    data.before = lambda: 1 / 0
    asking(asking.fresh())
    data.before = lambda: None
    assert asking.unmasked(asking.fresh()) == [0] * 4
    assert len(journal.sent()) == 2


def test_the_policy_goes_by_the_noise_that_the_helper_adds(asking, deployment):
    deployment.devices[0].journal.set_policy(Policy(least_noise_multiplier=3))
    content = asking.fresh()
    content["noise"]["noise_multiplier"] = content["ftrl"]["noise_multiplier"] = 9.0
    assert asking.unmasked(content) == [0] * 4


VALUES = st.integers(-2, 2**62) | st.floats() | st.text(max_size=4) | st.binary(max_size=4)


@settings(suppress_health_check=list(HealthCheck), max_examples=40)
@given(data=st.data(), value=VALUES | st.booleans() | st.none())
def test_no_fuzzed_instruction_gets_more_than_a_bounded_masked_vector(asking, data, value):
    content = asking.fresh()
    fields = [(name, key) for name, record in content.config_records.items() for key in record]
    name, key = data.draw(st.sampled_from([f for f in fields if f[1] != "local_epochs"]))
    if value is None:
        del content[name][key]
    else:
        content[name][key] = value
    vector = asking.unmasked(content)
    assert vector is None or np.linalg.norm(vector) <= 1


@settings(suppress_health_check=list(HealthCheck), max_examples=8, phases=[Phase.generate])
@given(values=st.dictionaries(st.sampled_from(["update", "seed", "version"]), VALUES))
def test_no_fuzzed_reply_disturbs_a_round(deployment, values):
    user = next(iter(deployment.fleet.apps))
    content = RecordDict({"reply": ConfigRecord(values)})
    deployment.fleet.apps[user] = lambda message, _: Message(content, reply_to=message)
    shutil.rmtree("run", ignore_errors=True)
    assert deployment.run("--diagnostics", rounds=1)[0] == 0
    (counts,) = read_records(Path("run/nonprivate_diagnostics.jsonl"))
    assert counts["nonprivate_uploads"] == 2
