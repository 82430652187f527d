import itertools
import json
import os

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.folder import RunFolder

pytestmark = pytest.mark.usefixtures("blank_figures")

RUN = {"rounds": 4, "users_per_round": 10, "accountant": "rdp", "workers": 0, "eval_every": 2}
NOISY = RUN | {"noise_multiplier": 1}


def logged(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_a_crash_at_any_write_resumes_with_every_released_round_charged(
    regression, tmp_path, crash
):
    for nth in itertools.count(1):
        settings = NOISY | {"out": tmp_path / str(nth)}
        if not crash(os, "fsync", nth, lambda s=settings: fedpriv.simulate(regression(), **s)):
            break
        before = logged(settings["out"])
        run = fedpriv.simulate(regression(), **settings, resume=True)
        after = logged(settings["out"])
        assert after[: len(before)] == before
        assert [line["round"] for line in after] == [1, 2, 3, 4]
        assert run.summary["charged_rounds"] in (4, 5)
        spent = NOISY | {"rounds": run.summary["charged_rounds"], "users": 20}
        del spent["workers"], spent["eval_every"]
        assert after[-1]["epsilon"] == run.epsilon == fedpriv.plan(**spent).epsilon
    assert nth > 25


@pytest.mark.parametrize("optimizer", ["momentum", "adam"])
def test_resuming_between_rounds_gives_the_uninterrupted_model(
    tiny, tmp_path, crash_before_round, optimizer
):
    settings = tiny | {"seed": 0, "server_optimizer": optimizer}
    whole = fedpriv.simulate(**settings)
    assert crash_before_round(3, lambda: fedpriv.simulate(**settings, out=tmp_path))
    resumed = fedpriv.simulate(out=tmp_path, resume=True, workers=0)
    assert resumed.history == whole.history
    assert torch.equal(resumed.model.embedding, whole.model.embedding)


def test_frozen_weights_survive_a_resume(regression, tmp_path, crash_before_round):
    built = []

    def model():
        built.append(nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1)))
        return built[-1]

    task = regression(model=model)
    assert crash_before_round(2, lambda: fedpriv.simulate(task, **NOISY, out=tmp_path))
    resumed = fedpriv.simulate(task, out=tmp_path, resume=True, workers=0)
    assert torch.equal(resumed.model[0].weight, built[0][0].weight)


def test_a_repeated_round_is_charged_again_and_gets_fresh_noise(regression, tmp_path, crash):
    settings = NOISY | {"rounds": 1, "seed": 0, "client_lr": 0}
    whole = fedpriv.simulate(regression(), **settings)
    assert crash(
        Checkpoint, "save", 2, lambda: fedpriv.simulate(regression(), **settings, out=tmp_path)
    )
    resumed = fedpriv.simulate(regression(), **settings, out=tmp_path, resume=True)
    assert resumed.summary["charged_rounds"] == 2
    assert not torch.any(resumed.model.weight == whole.model.weight)


def test_a_resumed_run_stops_at_its_budget_and_says_why(regression, tmp_path, crash):
    settings = RUN | {"epsilon": 3, "out": tmp_path}
    assert crash(Checkpoint, "save", 3, lambda: fedpriv.simulate(regression(), **settings))
    for _ in range(2):  # and a finished run has nothing left to do
        run = fedpriv.simulate(regression(), **settings, resume=True)
        assert (run.summary["rounds"], run.summary["charged_rounds"]) == (3, 4)
        assert 2.99 < run.epsilon <= 3
        assert "exceed the budget" in run.summary["notes"][0]


def test_resuming_on_other_data_is_refused_or_keeps_the_declared_constants(
    regression, tmp_path, crash_before_round
):
    counted = NOISY | {"out": tmp_path / "counted"}
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **counted))
    with pytest.raises(fedpriv.InputError, match="began with 20 training users"):
        fedpriv.simulate(regression(users=23), **counted, resume=True)
    tmp_path /= "declared"
    declared = NOISY | {"out": tmp_path, "users": 20}
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **declared))
    run = fedpriv.simulate(regression(users=23), out=tmp_path, resume=True, workers=0)
    assert run.ledger.costs() == {(0.5, 1.0): 4}


def shorten(path):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("ledger.jsonl", os.remove, "missing"),
        ("ledger.jsonl", shorten, "lists 3 releases"),
        ("checkpoint.safetensors", os.remove, "missing or damaged"),
        ("checkpoint.safetensors", flip_last_byte, "missing or damaged"),
        ("run.json", shorten, "damaged"),
    ],
)
def test_a_damaged_run_is_refused_and_left_as_it_is(regression, tmp_path, name, damage, message):
    fedpriv.simulate(regression(), **NOISY, out=tmp_path)
    damage(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(regression(), out=tmp_path, resume=True, workers=0)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "change", [{"noise_multiplier": 2}, {"epsilon": 9}, {"rounds": 9}, {"seed": 1}]
)
def test_settings_cannot_change_on_resume(regression, tmp_path, change):
    fedpriv.simulate(regression(), **NOISY, out=tmp_path)
    with pytest.raises(fedpriv.InputError, match=next(iter(change))):
        fedpriv.simulate(regression(), out=tmp_path, resume=True, **change)


def test_a_run_is_never_overwritten_or_run_twice_at_once(regression, tmp_path):
    fedpriv.simulate(regression(), **NOISY, out=tmp_path)
    with pytest.raises(fedpriv.InputError, match="already holds"):
        fedpriv.simulate(regression(), **NOISY, out=tmp_path)
    with RunFolder(tmp_path).claimed(), pytest.raises(fedpriv.InputError, match="Another process"):
        fedpriv.simulate(regression(), out=tmp_path, resume=True)
    assert len(logged(tmp_path)) == 4


def test_a_run_started_from_an_interrupted_one_gets_its_latest_model(
    regression, tmp_path, crash_before_round
):
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **NOISY, out=tmp_path))
    child = fedpriv.simulate(regression(), **NOISY, init=tmp_path, server_lr=1e-9)
    latest = Checkpoint.load(tmp_path / "checkpoint.safetensors").arrays["weight"]
    assert child.model.weight.detach().numpy() == pytest.approx(latest, abs=1e-6)
