"""DP-FTRL in simulations, and the simulation of devices that come and go."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import fedpriv
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.errors import InputWarning
from fedpriv.federation.populations.hosted_users import HostedUsers
from fedpriv.runs.store.checkpoint import Checkpoint

pytestmark = pytest.mark.usefixtures("blank_figures")

RUN = {"mechanism": "ftrl", "rounds": 6, "users_per_round": 4, "workers": 0, "delta": 1e-6}
TALLY = {"workers": 0, "noise_multiplier": 0, "client_lr": 1, "clip_norm": 2, "eval_every": 1}


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDPRIV_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


def tally(users=12):
    """A task in which user i adds 1 to weight i; the score counts the users so far."""

    def model():
        net = nn.Linear(users, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    data = [torch.tensor([user]) for user in range(users)]
    return fedpriv.Task(
        model, data, lambda net, i: -net.weight[0, i], lambda net: {"sum": net.weight.sum().item()}
    )


def mechanisms(run):
    return len({charge.release.details["id"] for charge in run.ledger})


def test_a_run_spends_what_plan_says_and_keeps_to_its_limits():
    run = fedpriv.simulate(tally(), **RUN, epsilon=3)
    given = {name: RUN[name] for name in RUN if name != "workers"}
    planned = fedpriv.plan(users=12, epsilon=3, **given)
    assert run.summary["noise_multiplier"] == planned.noise_multiplier
    assert run.epsilon == pytest.approx(planned.epsilon)
    assert run.history[0]["epsilon"] < run.history[3]["epsilon"] < run.epsilon <= 3
    turns = fedpriv.simulate(tally(), **RUN | TALLY | {"max_participations": 1}).model.weight * 4
    assert turns.tolist() == [[1] * 12]


def test_secrets_stay_outside_the_run_folder_and_go_when_it_ends(
    crash_before_round, state, tmp_path
):
    settings = RUN | {"noise_multiplier": 1, "seed": 0}
    whole, settings["out"] = fedpriv.simulate(tally(), **settings), tmp_path / "run"
    assert crash_before_round(4, lambda: fedpriv.simulate(tally(), **settings))
    (secrets,) = state.iterdir()
    assert (secrets.stat().st_mode & 0o777, state.stat().st_mode & 0o777) == (0o600, 0o700)
    assert not any(b"buffers" in path.read_bytes() for path in settings["out"].iterdir())
    resumed = fedpriv.simulate(tally(), **settings, resume=True)
    assert (resumed.metrics, resumed.epsilon, mechanisms(resumed)) == (
        whole.metrics,
        whole.epsilon,
        1,
    )
    assert not list(state.iterdir())


def test_a_round_lost_in_a_crash_keeps_its_charge_and_its_turns(crash, tmp_path):
    settings = RUN | TALLY | {"out": tmp_path / "run", "max_participations": 1}
    assert crash(Checkpoint, "save", 3, lambda: fedpriv.simulate(tally(), **settings))
    run = fedpriv.simulate(tally(), **settings, resume=True)
    assert [charge.release.details["step"] for charge in run.ledger] == list(range(7))
    assert sorted((run.model.weight * 4)[0].tolist()) == [0] * 4 + [1] * 8


@pytest.mark.parametrize("fault", ["lost", "damaged", "older"])
def test_without_its_buffers_a_run_composes_a_new_mechanism_within_budget(
    crash_before_round, state, tmp_path, fault
):
    settings = RUN | {"epsilon": 3, "out": tmp_path / "run", "max_participations": 1}
    assert crash_before_round(3, lambda: fedpriv.simulate(tally(), **settings))
    (secrets,) = state.iterdir()
    shutil.copy(secrets, tmp_path / "copy")
    settings["resume"] = True
    assert crash_before_round(2, lambda: fedpriv.simulate(tally(), **settings))
    secrets.write_bytes(
        (tmp_path / "copy").read_bytes() if fault == "older" else secrets.read_bytes()[:-1] + b"!"
    )
    if fault == "lost":
        secrets.unlink()
    run = fedpriv.simulate(tally(), **settings | {"resume": True})
    assert run.epsilon <= 3
    assert run.summary["rounds"] == 3  # a new mechanism's first step alone would pass the budget


def test_a_new_mechanism_is_charged_from_its_first_step(crash_before_round, state, tmp_path):
    settings = RUN | {"noise_multiplier": 1, "out": tmp_path / "run"}
    assert crash_before_round(3, lambda: fedpriv.simulate(tally(), **settings))
    shutil.rmtree(state)
    run = fedpriv.simulate(tally(), **settings, resume=True)
    assert [charge.release.details["step"] for charge in run.ledger] == [0, 1, 0, 1, 2, 3]
    assert any("2 DP-FTRL mechanisms" in note for note in run.summary["notes"])


@pytest.mark.parametrize(
    "change", [{"clipping": "adaptive"}, {"estimator": "clipped"}, {"schedule": "2:clip_norm=2"}]
)
def test_what_its_analysis_does_not_cover_is_refused(change):
    with pytest.raises(fedpriv.InputError, match="ftrl does not work"):
        fedpriv.simulate(tally(), **RUN, **change)


def arrivals(**settings):
    run = fedpriv.simulate(tally(200), **TALLY, rounds=8, seed=0, **settings)
    sums = torch.tensor([0, *(line["sum"] for line in run.history)]) * settings["users_per_round"]
    return sums.diff().round()


def test_dropouts_are_not_replaced():
    assert arrivals(users_per_round=200, dropout=0.3).mean() == pytest.approx(140, abs=12)


def test_day_and_night_thin_a_sample_but_ftrl_takes_whoever_is_awake():
    night = {"availability": 0.5, "rounds_per_day": 8}
    awake = arrivals(users_per_round=200, **night)
    assert awake.tolist() == pytest.approx([150, 100, 50, 0, 50, 100, 150, 200], abs=2)
    recruited = arrivals(users_per_round=20, mechanism="ftrl", min_separation=1, **night)
    assert recruited.tolist() == awake.clamp(max=20).tolist()


def test_restoring_a_backup_begins_a_new_mechanism_in_the_shared_ledger(
    crash_before_round, state, tmp_path
):
    limits = {"users_per_round": 1, "max_participations": 1, "delta": 1e-5, "noise_multiplier": 2}
    settings = RUN | limits | {"rounds": 10, "out": tmp_path / "run", "ledger": tmp_path / "all"}
    assert crash_before_round(6, lambda: fedpriv.simulate(tally(), **settings))
    for folder in (settings["out"], state):
        shutil.copytree(folder, f"{folder}-backup")
    totals = []
    for restores in range(3):
        run = fedpriv.simulate(tally(), **settings, resume=True)
        assert (mechanisms(run), run.summary["ledger_epsilon"]) == (restores + 1, run.epsilon)
        totals.append(run.epsilon)
        for folder in (settings["out"], state):
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}-backup", folder)
    decays, scales = np.array([run.summary["decays"], run.summary["scales"]])
    column = np.array([1.0, *(scales @ decays**i for i in range(9))])
    squares = [np.sum(column**2) + restores * np.sum(column[:5] ** 2) for restores in range(3)]
    assert totals == pytest.approx([gaussian_epsilon(square**0.5 / 2, 1e-5) for square in squares])


def test_the_secrets_of_another_copy_of_the_run_are_not_continued(
    crash_before_round, state, tmp_path
):
    def simulate(out, **given):
        return fedpriv.simulate(tally(), **RUN, noise_multiplier=2, out=tmp_path / out, **given)

    assert crash_before_round(3, lambda: simulate("first"))
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    shutil.copytree(state, tmp_path / "backup")
    for out in ("first", "second"):
        shutil.copytree(tmp_path / "backup", state, dirs_exist_ok=True)
        assert crash_before_round(3, lambda out=out: simulate(out, resume=True))
    assert mechanisms(simulate("first", resume=True)) == 2


def test_limits_that_leave_cohorts_empty_get_a_warning():
    given = {"mechanism": "ftrl", "rounds": 6, "users_per_round": 4, "max_participations": 1}
    with pytest.warns(InputWarning, match="fill only 50%"):
        fedpriv.plan(users=12, noise_multiplier=1, **given)
    with pytest.warns(InputWarning, match="fill only 50%"):
        fedpriv.simulate(tally(), noise_multiplier=1, workers=0, **given)


@pytest.mark.parametrize("change", [{"dropout": 0.9}, {"availability": 0.2}, {"total_weight": 99}])
def test_settings_under_which_hardly_anyone_counts_get_a_warning(change):
    with pytest.warns(InputWarning, match=f"`{next(iter(change))}`"):
        fedpriv.simulate(tally(), rounds=1, noise_multiplier=1, workers=0, **change)


def test_the_secrets_are_on_disk_before_anyone_is_asked(crash, state, tmp_path):
    settings = RUN | {"noise_multiplier": 1, "out": tmp_path / "run"}
    assert crash(HostedUsers, "instruct", 2, lambda: fedpriv.simulate(tally(), **settings))
    (secrets,) = state.iterdir()
    assert load_file(secrets)["counts"].sum() == 2 * RUN["users_per_round"]
