"""The trial before the first charge, and the limits on settings."""

import itertools
import math
import sys

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.errors import InputWarning
from fedpriv.runs.engine import simulated

pytestmark = [
    pytest.mark.filterwarnings("error::fedpriv.errors.InputWarning"),
    pytest.mark.usefixtures("blank_figures"),
]
RUN = {"rounds": 2, "users_per_round": 5, "noise_multiplier": 1, "accountant": "rdp", "workers": 0}


def users(*sizes):
    return [(torch.ones(size, 2), torch.ones(size, 1)) for size in sizes]


def whole_batches(net, batch):
    return (net(batch[0]).view(32, 1) - batch[1]).square().mean()


@pytest.fixture
def refused(tmp_path):
    """Check that a run is refused with this message, and that it charges and leaves nothing."""

    def check(message, task, **settings):
        files = {"out": tmp_path / "run", "ledger": tmp_path / "ledger"}
        with pytest.raises(fedpriv.InputError, match=message):
            fedpriv.simulate(task, **RUN | settings | files)
        assert not files["out"].exists()
        assert len(fedpriv.Ledger(files["ledger"])) == 0

    return check


def test_a_loss_that_fails_on_short_batches_is_refused(regression, refused):
    task = regression(data=users(*[32] * 4, *[40] * 36), loss=whole_batches)
    refused(r"36 of the 40 users tried, first with RuntimeError \(shape '\[32, 1\]'", task)


def test_examples_of_unequal_length_are_refused_though_the_first_user_has_just_one(refused):
    data = [[(torch.ones(n), 0) for n in range(1, 2 + bool(user))] for user in range(50)]
    task = fedpriv.Task(lambda: nn.Linear(1, 1), data, lambda net, x: net(x[0].mT).sum())
    refused("49 of the 50 users tried.*equal size", task)


def test_the_sample_is_not_the_first_users(regression, refused):
    refused("of the 100 users", regression(data=users(*[32] * 200, *[8] * 800), loss=whole_batches))


def test_a_few_failures_get_a_warning_of_which_nothing_is_stored(regression, tmp_path):
    task = regression(data=users(*[32] * 37, 8, 8, 8), loss=whole_batches)
    with pytest.warns(InputWarning, match="3 of the 40 users tried.*is invalid"):
        fedpriv.simulate(task, **RUN, out=tmp_path)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert (b"is invalid" in stored, b"tried" in stored) == (False, False)


def test_public_users_are_tried_too(regression, refused):
    task = regression(data=users(*[32] * 20), public=users(32, *[8] * 9), loss=whole_batches)
    refused("9 of the 10 public users", task, public_weight=0.5)
    refused("9 of the 10 public users", task, public_rounds=2)


def test_updates_that_are_mostly_not_finite_are_refused(regression, refused):
    data = [(x * (math.nan if user else 1), y) for user, (x, y) in enumerate(users(*[4] * 20))]
    refused("19 of the 20 users.*not finite.*client_lr", regression(data=data))


def test_a_diverging_lstm_is_refused(tiny, refused):
    refused("Training fails for every user", None, **tiny, client_lr=1e39)


@pytest.mark.filterwarnings("ignore:overflow")
def test_no_round_is_charged_for_a_model_that_is_no_longer_finite(regression, tmp_path):
    with pytest.raises(fedpriv.InputError, match=r"not finite after round 1.*server_lr"):
        fedpriv.simulate(regression(), **RUN, server_lr=1e300, out=tmp_path)
    assert len(fedpriv.Ledger(tmp_path / "ledger.jsonl")) == 1


def test_updates_of_zero_get_a_warning_unless_the_rate_is_zero(regression):
    with pytest.warns(InputWarning, match="zero for 20 of the 20"):
        fedpriv.simulate(regression(loss=lambda net, x: net(x[0]).round().sum()), **RUN)
    fedpriv.simulate(regression(), **RUN, client_lr=0)


def test_mostly_empty_users_get_a_warning(regression):
    with pytest.warns(InputWarning, match="18 of the 20 users looked at have no examples"):
        fedpriv.simulate(regression(data=users(4, 4, *[0] * 18)), **RUN)


def test_an_evaluation_that_raises_is_refused_also_on_resume(
    regression, refused, tmp_path, crash_before_round
):
    broken = regression(evaluate=lambda net: {}["\x1baccuracy"])
    refused("evaluate fails with KeyError", broken)
    settings = RUN | {"out": tmp_path / "resumed"}
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **settings))
    with pytest.raises(fedpriv.InputError, match="evaluate fails"):
        fedpriv.simulate(broken, **settings, resume=True)
    assert len(fedpriv.Ledger(tmp_path / "resumed/ledger.jsonl")) == 1


def test_a_failure_that_spreads_to_other_users_is_refused(regression, refused):
    calls = itertools.count()

    def loss(net, batch):
        if next(calls) > 18:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return net(batch[0]).sum()

    refused("device-side assert.*spreads to others", regression(loss=loss))


def test_state_that_only_other_users_change_is_found(regression, refused):
    seen = set()

    def loss(net, batch):
        seen.add(round(float(batch[0].sum()), 2))
        return net(batch[0]).mean() * len(seen)

    refused("carries over", regression(loss=loss))


@pytest.mark.parametrize(
    "settings", [{"client_lr": 1e-6}, {"client_lr": 1.0, "local_epochs": 20, "batch_size": 4}]
)
def test_a_gpus_jitter_is_not_taken_for_state(regression, settings):
    generator = torch.Generator().manual_seed(0)

    def loss(net, batch):
        for weight in net.parameters():
            weight.data *= 1 + 1e-7 * torch.randn(weight.shape, generator=generator)
        return (5 * net(batch[0])).sin().mean()  # whose descent is chaotic at a high rate

    task = regression(users=5, model=lambda: nn.Linear(2, 50), loss=loss)
    assert len(fedpriv.simulate(task, **RUN | settings, clip_norm=100, seed=0).history) == 2


def test_a_finished_run_opens_without_a_trial(regression, tmp_path, monkeypatch):
    run = fedpriv.simulate(regression(), **RUN, out=tmp_path)
    monkeypatch.delattr(simulated, "try_users")
    assert fedpriv.simulate(regression(), out=tmp_path, resume=True).epsilon == run.epsilon


@pytest.mark.parametrize(
    ("flag", "limit"),
    [
        ("--state-size=100000", "500,000,000"),
        ("--embedding-size=100000000", "500,000,000"),
        ("--local-epochs=100000000000", "10,000"),
        ("--unroll=100000000", "16,384"),
        ("--workers=100000", "10,000"),
        (f"--tokens-per-user={10**20}", "1,000,000,000,000,000"),
    ],
)
def test_settings_past_a_limit_are_refused_before_any_data_are_read(cli, flag, limit):
    status, _, err = cli("simulate", "--data=absent.csv", flag)
    assert (status, f"the limit is {limit}" in err, flag.split("=")[0] in err) == (2, True, True)


def test_the_vocabulary_counts_towards_the_limit_on_parameters(tiny, refused):
    sizes = {"vocabulary_size": 20_000, "embedding_size": 100_000}
    refused("limit is 500,000,000", None, **tiny | sizes)


STEEP = """
import torch, fedpriv

def loss(net, x):
    return 9 * (net(x) - 1).square().mean()  # stable at the rate 0.1, but not at 0.3

model = lambda: torch.nn.Linear(1, 1, bias=False)
evaluate = lambda net: {"loss": loss(net, torch.ones(1))}
task = fedpriv.Task(model, [torch.ones(1, 1)] * 6, loss, evaluate)
"""


def test_the_trials_exact_findings_never_steer_tuning(cli, flags, tmp_path, monkeypatch):
    (tmp_path / "steep.py").write_text(STEEP)
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = RUN | {"task": "steep.py:task", "local_epochs": 80, "seed": 0}
    del settings["noise_multiplier"]
    comparing = ["--no-clip-every-batch", "--trials=2", "--seeds=1", "--epsilons=8", "--out=all"]
    status, _, err = cli("compare", *flags(settings), *comparing)
    assert status == 0, err
    assert "diverged" not in (tmp_path / "all/report.html").read_text()
    charged = [len(fedpriv.Ledger(path)) for path in tmp_path.glob("all/tuning/*/ledger.jsonl")]
    assert charged == [RUN["rounds"]] * 12  # two trials of three algorithms, with and without noise
