"""Banded noise in simulations. It shares its handling of secrets with DP-FTRL."""

import json
import random
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.privacy import banded
from fedpriv.runs.store import secrets
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.training.user_order import order_digest

pytestmark = pytest.mark.usefixtures("blank_figures")

SIZE = {"mechanism": "banded", "rounds": 6, "users_per_round": 3, "accountant": "moments"}
RUN = SIZE | {"bands": 3, "noise_multiplier": 1, "workers": 0}
USERS = {f"user{user}": torch.tensor([user]) for user in range(12)}


@pytest.fixture(autouse=True)
def state(monkeypatch, tmp_path):
    monkeypatch.setenv("FEDPRIV_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


def simulate(data=USERS, **settings):
    """Run a task in which user i raises weight i."""
    task = fedpriv.Task(
        lambda: nn.Linear(12, 1, bias=False), data, lambda net, i: -net.weight[0, i]
    )
    return fedpriv.simulate(task, **settings)


def steps(ledger):
    return [charge.release.details["step"] for charge in ledger]


def cycles(ledger):
    return ledger.costs().total()


def test_a_run_spends_what_plan_says_and_states_its_bands():
    run, planned = simulate(**SIZE, epsilon=8, workers=0), fedpriv.plan(users=12, **SIZE, epsilon=8)
    assert planned.bands > 1
    for name in ("bands", "noise_multiplier", "epsilon"):
        assert run.summary[name] == getattr(planned, name)
    assert run.summary["noise_std"] == pytest.approx(planned.noise_multiplier / 3)
    statement, paying = run.statement(), -(-6 // planned.bands)
    assert (statement.bands, "added or removed" in statement.neighbours) == (planned.bands, True)
    assert f"costs {paying} × sampling rate {planned.bands / 4:g}" in " ".join(
        str(statement).split()
    )


def test_a_resumed_run_has_its_stored_fit_and_its_groups_whatever_the_users_order(
    crash_before_round, monkeypatch, state, tmp_path
):
    everyone = RUN | {"users_per_round": 4, "seed": 0}  # so that no draw depends on the order
    whole, out = simulate(**everyone), tmp_path / "run"
    assert crash_before_round(5, lambda: simulate(**everyone, out=out))
    assert [path.stat().st_mode & 0o777 for path in state.iterdir()] == [0o600] * 3
    assert not any(b"group_key" in path.read_bytes() for path in out.iterdir())
    monkeypatch.delattr(banded, "fit_bands")
    resumed = simulate(dict(reversed(USERS.items())), **everyone, out=out, resume=True)
    assert torch.allclose(resumed.model.weight, whole.model.weight)
    assert (resumed.epsilon, steps(resumed.ledger)) == (whole.epsilon, list(range(6)))
    assert not list(state.iterdir())


@pytest.mark.parametrize("mechanism", ["banded", "ftrl"])
def test_users_without_ids_must_keep_their_places(crash_before_round, tmp_path, mechanism):
    data, settings = list(USERS.values()), SIZE | {"mechanism": mechanism, "out": tmp_path / "run"}
    settings |= {"noise_multiplier": 1, "workers": 0}
    assert crash_before_round(3, lambda: simulate(data, **settings))
    with pytest.raises(fedpriv.InputError, match="have no ids"):
        simulate(data[::-1], **settings, resume=True)
    assert steps(simulate(data, **settings, resume=True).ledger) == list(range(6))


@pytest.mark.parametrize("respell", [float, str, np.int64])
def test_ids_that_are_spelt_anew_do_not_move_users_between_groups(
    crash_before_round, tmp_path, respell
):
    data, settings = dict(enumerate(USERS.values())), RUN | {"users": 12, "out": tmp_path / "run"}
    assert crash_before_round(2, lambda: simulate(data, **settings))
    with pytest.raises(fedpriv.InputError, match="their ids have changed"):
        simulate({respell(user): data[user] for user in data}, **settings, resume=True)
    del data[0]
    assert steps(simulate(data, **settings, resume=True).ledger) == list(range(6))


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_run_that_diverges_leaves_no_secrets(state, tmp_path):
    with pytest.raises(fedpriv.InputError, match="not finite after round 1"):
        simulate(**RUN, server_lr=1e38, clip_norm=1e6, out=tmp_path / "run")
    assert not list(state.iterdir())


@pytest.mark.parametrize("draw", [partial(torch.rand, ()), random.random], ids=["torch", "other"])
def test_examples_that_are_augmented_at_random_keep_their_order(draw):
    class Augmented(torch.utils.data.Dataset):
        def __init__(self, size):
            self.size = size

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            return draw()

    def digest(*sizes):
        return order_digest(fedpriv.Task(nn.Identity, list(map(Augmented, sizes)), print))

    assert digest(1, 2) == digest(1, 2) != digest(2, 1)


def test_a_round_writes_one_vector(monkeypatch, tmp_path):
    written, real = [], secrets.replace_file

    def recorded(path, content, **options):
        written.append(path.name.split(".")[1])
        real(path, content, **options)

    monkeypatch.setattr(secrets, "replace_file", recorded)
    simulate(**RUN, out=tmp_path / "run")
    assert (written[::2], set(written[1::2])) == (list("012345"), {"safetensors"})


@pytest.mark.parametrize("fault", ["lost", "damaged", "swapped"])
def test_without_one_of_its_vectors_a_run_pays_for_a_new_history(
    crash_before_round, state, tmp_path, fault
):
    assert crash_before_round(5, lambda: simulate(**RUN, out=tmp_path / "run"))
    older, newer, _ = sorted(state.iterdir())
    newer.write_bytes(
        older.read_bytes() if fault == "swapped" else newer.read_bytes()[:-1] + b"\x7f"
    )
    if fault == "lost":
        newer.unlink()
    run = simulate(**RUN, out=tmp_path / "run", resume=True)
    assert (steps(run.ledger), cycles(run.ledger)) == ([0, 1, 2, 3, 0, 1], 3)


def test_a_budget_outlasts_lost_secrets_and_lost_rounds(crash, state, tmp_path):
    settings = SIZE | {"bands": 3, "epsilon": 8, "workers": 0, "out": tmp_path / "run"}
    assert crash(Checkpoint, "save", 3, lambda: simulate(**settings))
    shutil.rmtree(state)
    run = simulate(**settings, resume=True)
    assert (steps(run.ledger), run.summary["rounds"]) == ([0, 1, 0, 1, 2], 4)
    assert run.epsilon <= 8


def test_a_restored_backup_never_uses_a_paid_cycle_again(crash_before_round, state, tmp_path):
    settings = RUN | {"out": tmp_path / "run", "ledger": tmp_path / "all"}
    assert crash_before_round(5, lambda: simulate(**settings))
    for folder in (settings["out"], state):
        shutil.copytree(folder, f"{folder}-backup")
    simulate(**settings, resume=True)
    for folder in (settings["out"], state):
        shutil.rmtree(folder)
        shutil.copytree(f"{folder}-backup", folder)
    run = simulate(**settings, resume=True)
    assert (steps(run.ledger), cycles(run.ledger)) == ([0, 1, 2, 3, 4, 5, 0, 1], 3)
    assert run.summary["ledger_epsilon"] == run.epsilon


def test_a_fork_pays_for_its_parents_whole_cycles_and_for_its_own(tmp_path):
    simulate(**RUN | {"rounds": 4}, snapshot_every=2, out=tmp_path / "parent")
    fork = simulate(**RUN | {"rounds": 1}, init=tmp_path / "parent", init_round=2)
    assert (steps(fork.ledger), cycles(fork.ledger)) == ([0, 1, 2, 3, 0], 3)


@pytest.mark.parametrize("edit", [{"coefficients": [1, 0, 0]}, {"total_weight": 1200}])
def test_edited_constants_do_not_continue_a_history(crash_before_round, tmp_path, edit):
    assert crash_before_round(2, lambda: simulate(**RUN, out=tmp_path / "run"))
    manifest = json.loads((path := tmp_path / "run/run.json").read_text())
    manifest["resolved"] |= edit
    path.write_text(json.dumps(manifest))
    with pytest.raises(fedpriv.InputError, match="does not follow"):
        simulate(**RUN, out=tmp_path / "run", resume=True)


def test_a_private_vocabulary_shares_the_budget(tiny):
    settings = tiny | {"noise_multiplier": None, "epsilon": 9, "accountant": "moments"}
    run = fedpriv.simulate(
        **settings, mechanism="banded", bands=2, vocabulary="private", vocabulary_epsilon=5
    )
    assert (8.9 < run.epsilon <= 9, len(run.ledger), cycles(run.ledger)) == (True, 5, 3)


def test_noise_that_would_pass_the_limit_on_memory_is_refused(monkeypatch):
    monkeypatch.setattr(banded, "_MOST_BYTES", 8 * 12)
    with pytest.raises(fedpriv.InputError, match="`bands` to at most 2"):
        simulate(**RUN)


@pytest.mark.parametrize(
    "change", [{"clipping": "adaptive"}, {"estimator": "clipped"}, {"schedule": "2:clip_norm=2"}]
)
def test_what_its_analysis_does_not_cover_is_refused(change):
    with pytest.raises(fedpriv.InputError, match="banded does not work"):
        simulate(**RUN, **change)
