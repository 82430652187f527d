"""What stays on the device, checked on a pretend GPU, and who needs to have one."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedpriv
from experiments import gpu
from fedpriv.classification.task import Objective
from fedpriv.federation.workers.grids import InProcessGrid
from fedpriv.federation.workers.launch import Workers
from fedpriv.nextword.metrics import count_top1, evaluate
from fedpriv.runs.config.algorithm import hooks_of
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.scoring import score
from fedpriv.training import device_sum
from fedpriv.training.batched.trainer import BatchedTrainer
from fedpriv.training.evaluation import evaluate_on
from fedpriv.training.per_user import HeldOutUsers
from tests.pretend_gpu import DEVICE, PretendGpu

RECIPE = gpu.local_sgd(0.5, 2, 0.1)
SETTINGS = {"rounds": 1, "users_per_round": 9, "noise_multiplier": 0, "seed": 0}


class Reader(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(6, 3, padding_idx=0), nn.Dropout(dropout)
        self.lstm = nn.LSTM(3, 6, batch_first=True)

    def forward(self, ids):
        return self.dropout(self.lstm(self.embedding(ids))[0])


def reading(sizes, **more):
    ids = np.random.default_rng(0).integers(6, size=(len(sizes), 2, max(sizes), 2))
    data = [tuple(pair[:, :size]) for pair, size in zip(ids, sizes, strict=True)]
    return fedpriv.Task(Reader, data, Objective().loss, **more)


def on_pretend_gpu(task, model, backend, recipe=RECIPE, **hooks):
    """Return a round's sum, the same from the CPU, and what the device saw."""
    hooks, users = hooks_of(Settings.from_flat(hooks).training), len(task.data)
    there, here = (task.trainer_with(hooks, model, backend, where) for where in (DEVICE, "cpu"))
    with PretendGpu():
        gpu.train(there, model, 1, recipe)  # which moves the model
    with PretendGpu() as device:
        found = gpu.train(there, model, users, recipe)
    return found, gpu.train(here, model, users, recipe), device


def test_a_chunk_takes_no_more_copies_or_kernels_for_more_users():
    model = Reader(dropout=0.5)
    _, _, few = on_pretend_gpu(reading([4, 3]), model, "batched")
    found, expected, many = on_pretend_gpu(reading([4] * 5 + [3] * 5), model, "batched")
    assert gpu.difference(found, expected) < 1e-5
    assert many.downloads == [10, 10, len(found.total)]  # who is finite, the norms, and the sum
    assert len(many.uploads) == 5  # the model, two columns, the rows to gather, and the factors
    assert many.kernels == few.kernels


@pytest.mark.parametrize(
    ("mode", "hooks"), [("flat", {}), ("per-layer", {}), ("flat", {"client_optimizer": "momentum"})]
)
def test_one_user_at_a_time_reads_only_their_norms(mode, hooks):
    recipe = replace(RECIPE, clipping=replace(RECIPE.clipping, mode=mode))
    found, expected, device = on_pretend_gpu(reading([7, 5]), Reader(), "pytorch", recipe, **hooks)
    assert gpu.difference(found, expected) < 1e-5
    norms = 1 if mode == "flat" else len(found.sizes)
    assert device.downloads == [norms, norms, len(found.total)]
    assert len(device.uploads) == 1 + 2 * 4  # however many steps the two users take


@pytest.mark.parametrize("hooks", [{}, {"client_optimizer": "momentum"}])
def test_a_transform_gets_each_update_on_the_cpu(hooks):
    hooks = hooks | {"update_transform": lambda update: np.sign(update.numpy().round(3))}
    found, expected, _ = on_pretend_gpu(reading([3, 2]), Reader(), "pytorch", **hooks)
    assert gpu.difference(found, expected) < 1e-5


def test_a_chunk_that_fails_late_and_is_retried_counts_nobody_twice(monkeypatch):
    task, model, train = reading([3] * 7), Reader(), BatchedTrainer._train
    expected = gpu.train(task.trainer(model), model, 7, RECIPE)
    trainer = task.trainer(model, "batched")

    def fragile(self, start, plans, recipe):
        updates = train(self, start, plans, recipe)
        if len(plans) != 2:  # so a single user fails too, and is trained alone
            raise torch.OutOfMemoryError
        return updates

    monkeypatch.setattr(BatchedTrainer, "_train", fragile)
    assert gpu.difference(gpu.train(trainer, model, 7, RECIPE), expected) < 1e-5
    assert trainer.moved.users_trained_alone == 1


def test_a_failure_in_the_sum_is_the_workers(monkeypatch):
    task, model = reading([3, 3]), Reader()
    monkeypatch.setattr(device_sum, "_norms", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gpu.train(task.trainer(model, "batched"), model, 2, RECIPE)


def test_evaluation_on_the_device_gives_the_cpus_scores():
    model, pair = Reader(), reading([5]).data[0]
    batches = [tuple(map(torch.from_numpy, pair))] * 3

    @torch.no_grad()
    def scores(model):
        counts = [
            HeldOutUsers([], c).count(model, pair) for c in (count_top1, classes.count_correct)
        ]
        text = evaluate(model, pair, head_words=True)
        return text | classes.evaluate(lambda: batches, model) | dict(enumerate(sum(counts, ())))

    classes = Objective()
    with PretendGpu() as device:
        found = evaluate_on(DEVICE, scores, model)
    assert device.kernels > 0
    assert found == pytest.approx(scores(model))


def test_evaluation_falls_back_to_the_cpu_if_the_device_is_full():
    def fails_there(model):
        if not model.weight.is_cpu:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return "scores"

    assert evaluate_on(DEVICE, fails_there, nn.Linear(1, 1)) == "scores"


def test_an_own_evaluation_gets_the_model_on_the_cpu():
    task = reading([1], evaluate=lambda model: {"on_cpu": model.embedding.weight.is_cpu})
    assert score(task, Reader(), DEVICE) == {"on_cpu": 1}


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.filterwarnings("ignore:With `workers` 0")
@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize("workers", [0, None])
def test_a_gpu_that_is_not_there_is_refused(regression, workers):
    with pytest.raises(fedpriv.InputError, match=r"^`device` is cuda, but PyTorch finds no GPU"):
        fedpriv.simulate(regression(), **SETTINGS, workers=workers, device="cuda")


@pytest.mark.usefixtures("no_gpu", "blank_figures")
@pytest.mark.parametrize("is_built_in", [False, True])
def test_the_driver_needs_no_gpu(tiny, is_built_in, monkeypatch):
    def on_worker(trainer):
        copy = pickle.loads(pickle.dumps(trainer))
        copy._device = "cpu"  # which stands for the worker's GPU
        return copy

    monkeypatch.setattr(Workers, "isolated", lambda _, trainer: on_worker(trainer).update)
    monkeypatch.setattr(Workers, "grid", lambda _, trainer, __: InProcessGrid(on_worker(trainer)))
    task, settings = (None, tiny | SETTINGS) if is_built_in else (reading([3] * 9), SETTINGS)
    run = fedpriv.simulate(task, **settings | {"workers": 1}, device="cuda")
    assert run.summary["backend"] == "batched-cuda"


def test_the_check_fails_if_the_devices_sum_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(device_sum, "_norms", lambda rows, _: rows.norm(dim=1))  # in float32
    monkeypatch.setattr(gpu, "check_training", lambda *_: [])
    monkeypatch.setattr(gpu, "check_evaluation", lambda _: 0)
    assert gpu.main(["--device=cpu", "--seconds=0"]) == 1
    assert "DIFFER" in capsys.readouterr().out


ONLY_TORCH_AND_NUMPY = """
import runpy, sys
# Those two, with what torch itself requires.
KNOWN = {"fedpriv", "experiments", "numpy", "torch", "torchgen", "functorch", "typing_extensions",
         "sympy", "mpmath", "networkx", "jinja2", "markupsafe", "filelock", "fsspec", "setuptools"}
from importlib.metadata import packages_distributions
sys.modules.update(dict.fromkeys(packages_distributions().keys() - KNOWN - sys.modules.keys()))
runpy.run_module("experiments.gpu", run_name="__main__")
"""


@pytest.mark.slow
def test_the_check_needs_only_torch_and_numpy():
    flags = ["--device=cpu", "--workloads=dropout-lstm", "--users=1"]
    command = [sys.executable, "-c", ONLY_TORCH_AND_NUMPY, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "times the loop" in done.stdout
