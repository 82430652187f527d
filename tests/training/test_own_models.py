"""Models as people really write them, from Python and by name."""

import json
import os
import sys

import pytest
import torch
from torch import nn

import fedpriv

SETTINGS = {
    "rounds": 40,
    "users_per_round": 8,
    "client_lr": 0.5,
    "noise_multiplier": 0.02,
    "seed": 0,
}


class Awkward(nn.Module):
    """A stock two-layer LSTM with tied, frozen and unused weights, dropout and a counter."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 8)
        self.lstm = nn.LSTM(8, 8, num_layers=2, dropout=0.1, batch_first=True)
        self.frozen = nn.LayerNorm(8).requires_grad_(False)
        self.head = nn.Linear(8, 5, bias=False)
        self.head.weight = self.embedding.weight
        self.unused = nn.Linear(3, 3)
        nn.init.zeros_(self.unused.weight)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, words):
        self.calls += self.training
        return self.head(self.frozen(self.lstm(self.embedding(words))[0]))


def counting(sequences):
    words = (torch.arange(sequences)[:, None] + torch.arange(4)) % 5
    return words, (words + 1) % 5


def awkward_task():
    inputs, targets = counting(5)
    return fedpriv.Task(
        model=Awkward,
        data=[counting(user % 7) for user in range(20)],  # some have no data
        loss=lambda net, batch: nn.functional.cross_entropy(net(batch[0]).mT, batch[1]),
        evaluate=lambda net: {"accuracy": (net(inputs).argmax(2) == targets).float().mean()},
    )


def test_an_awkward_model_trains_unmodified():
    run = fedpriv.simulate(awkward_task(), **SETTINGS, workers=0)
    assert run.metrics["accuracy"] > 0.9 > run.summary["initial_metrics"]["accuracy"]
    assert run.summary["parameters"] == 40 + 2 * 576 + 12
    assert run.model.head.weight is run.model.embedding.weight
    assert run.model.unused.weight.all()  # noised, though it has no gradient
    assert (run.model.calls, run.model.frozen.weight.tolist()) == (0, [1] * 8)


@pytest.mark.slow
def test_it_trains_the_same_on_ray_though_no_worker_can_import_this_module():
    here, there = (
        fedpriv.simulate(awkward_task(), **SETTINGS | {"rounds": 3}, workers=n) for n in (0, 2)
    )
    torch.testing.assert_close(here.model.state_dict(), there.model.state_dict())


MODULE = """
import torch, fedpriv

def make():
    data = [(torch.ones(2, 1), torch.ones(2, 1))] * 10
    loss = lambda net, batch: (net(batch[0]) - batch[1]).square().mean()
    return fedpriv.Task(lambda: torch.nn.Linear(1, 1), data, loss, lambda net: {"my score": 0.25})

task = make()
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "my_tasks.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_tasks", None)


@pytest.mark.usefixtures("module")
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("my_tasks:task", 0),
        ("my_tasks.py:make", 0),
        pytest.param("my_tasks:make", 1, marks=pytest.mark.slow),
    ],
)
def test_a_task_runs_by_name_and_its_metrics_show_everywhere(cli, tmp_path, name, workers):
    flags = ["--rounds=2", "--noise-multiplier=1", "--accountant=rdp", f"--workers={workers}"]
    status, out, progress = cli("simulate", "--task", name, *flags, "--out=run")
    assert status == 0
    assert "my score 0.25" in out
    assert "my score 0.25" in progress
    assert '"my score": 0.25' in (tmp_path / "run/metrics.jsonl").read_text()
    assert json.loads(cli("simulate", "--resume", "--out=run", "--json")[1])["metrics"] == {
        "my score": 0.25
    }


@pytest.mark.usefixtures("module")
@pytest.mark.parametrize("name", ["my_tasks", "absent:task", "my_tasks:absent", "my_tasks:torch"])
def test_a_name_that_gives_no_task_is_refused(cli, name):
    status, _, err = cli("simulate", "--task", name)
    assert (status, err.startswith("Error: --task")) == (2, True)


@pytest.mark.slow
def test_on_ray_a_user_who_breaks_the_gpu_erases_nobody_else():
    server = os.getpid()

    def loss(net, batch):
        if os.getpid() != server and batch[0, 0]:
            os.environ["BROKEN_GPU"] = "1"
        if "BROKEN_GPU" in os.environ:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return -net(batch).mean()

    def model():
        net = nn.Linear(2, 1, bias=False)
        nn.init.zeros_(net.weight)
        return net

    task = fedpriv.Task(model, [torch.eye(2)[[0, 0]], torch.eye(2)[[1]]], loss)
    settings = {"rounds": 1, "users_per_round": 2, "client_lr": 0.2, "noise_multiplier": 0}
    run = fedpriv.simulate(task, **settings, workers=1)
    assert run.model.weight[0].tolist() == pytest.approx([0, 0.1])


def test_a_sparse_buffer_is_saved_and_restored(regression, tmp_path):
    class Graph(nn.Linear):
        def __init__(self):
            super().__init__(2, 1)
            edges = torch.rand(2, 2) * (torch.rand(2, 2) < 0.5) + torch.rand(2).diag()
            self.register_buffer("edges", edges.to_sparse())
            vast = torch.sparse_coo_tensor([[5], [7]], [1.0], (10**6, 10**6), check_invariants=True)
            self.register_buffer("vast", vast)

        def forward(self, inputs):
            return super().forward((self.edges @ inputs.T).T)

    task, settings = regression(model=Graph), SETTINGS | {"rounds": 2, "workers": 0}
    first = fedpriv.simulate(task, **settings, accountant="rdp", out=tmp_path)
    again = fedpriv.simulate(task, **settings | {"seed": 1}, accountant="rdp", init=tmp_path)
    assert again.model.edges.is_sparse
    assert torch.equal(again.model.edges.to_dense(), first.model.edges.to_dense())
