"""Fixtures that tests in several folders use."""

import itertools
import json
import os
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from matplotlib.figure import Figure
from torch import nn

import fedpriv
from fedpriv.cli.main import main
from fedpriv.runs.engine.private_rounds import PrivateRounds

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
hypothesis_settings.load_profile("seeded")

PHRASES = ["what is your name", "i want to go home", "thank you very much", "how are you today"]


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["FEDPRIV_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FEDPRIV_STATE"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("RAY_ADDRESS", None)  # which would send the tests to someone's cluster
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Generated JSON Lines: 60 users of uneven size, who repeat four phrases."""
    rng = np.random.default_rng(0)
    path = tmp_path_factory.mktemp("corpus") / "chat.jsonl"
    rows = [
        {"user": f"user{user}", "text": str(rng.choice(PHRASES))}
        for user in range(60)
        for _ in range(3 + user % 17)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="session")
def tiny(corpus):
    """Settings of a next-word run that takes a moment."""
    return {
        "data": str(corpus),
        "vocabulary_size": 300,
        "embedding_size": 8,
        "state_size": 12,
        "rounds": 4,
        "users_per_round": 15,
        "noise_multiplier": 1.0,
        "accountant": "rdp",
        "workers": 0,
    }


@pytest.fixture(scope="session")
def flags():
    """Spell settings as command-line flags."""
    return lambda settings: [f"--{k.replace('_', '-')}={v}" for k, v in settings.items()]


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command line in this process, and return (status, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedpriv", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def regression():
    """Build a Task that fits y = x1 - 2 x2 from generated users."""

    def build(users=20, examples=8, **changes):
        inputs = torch.randn(users, examples, 2, generator=torch.Generator().manual_seed(0))
        parts = {
            "model": lambda: nn.Linear(2, 1),
            "data": [(x, x @ torch.tensor([[1.0], [-2.0]])) for x in inputs],
            "loss": lambda net, batch: nn.functional.mse_loss(net(batch[0]), batch[1]),
        }
        return fedpriv.Task(**parts | changes)

    return build


@pytest.fixture
def blank_figures(monkeypatch):
    """Draw no figure, which would take most of a small run's time."""
    monkeypatch.setattr("fedpriv.runs.output.plot.plot_run", lambda *_: b"blank")
    monkeypatch.setattr(Figure, "savefig", lambda _, stream, **__: stream.write(b"blank"))


@pytest.fixture
def no_report_figures(monkeypatch):
    """Lay out none of a report's figures either."""
    monkeypatch.setattr("fedpriv.reports.files.render", lambda *_: {})
    monkeypatch.setattr("fedpriv.reports.page.render", lambda *_: {"svg": b""})


class Crash(BaseException):
    """Stands for kill -9: no handler of ordinary exceptions sees it."""


@pytest.fixture
def crash(monkeypatch):
    """Run `action` until just before the nth call of `owner.name`; say whether that came."""

    def run(owner, name, nth, action):
        calls, real = itertools.count(1), getattr(owner, name)

        def fragile(*args):
            if next(calls) == nth:
                raise Crash
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(owner, name, fragile)
            try:
                action()
            except Crash:
                return True
        return False

    return run


@pytest.fixture
def crash_before_round(crash):
    """Run `action` until just before its nth private round is charged; say whether that came."""
    return partial(crash, PrivateRounds, "step")
