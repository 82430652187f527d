"""Check a GPU's results against the CPU's, and time it: python -m experiments.gpu [--device cpu]

It needs only torch and numpy, and runs from a clone. All data are generated. The exit status is 0
if every result agrees, and 1 if not.
"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedpriv.classification.networks import cnn
from fedpriv.classification.task import Objective
from fedpriv.data.vocabulary import FIRST_WORD
from fedpriv.nextword.metrics import evaluate
from fedpriv.nextword.model import WordLSTM, next_word_loss
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.clipping import ClippedSum, Clipping
from fedpriv.training.batched.trainer import BatchedTrainer
from fedpriv.training.cohort import sum_updates
from fedpriv.training.device_sum import add_stacks
from fedpriv.training.layout import Layout
from fedpriv.training.local import TorchTrainer
from fedpriv.training.on_device import DeviceTrainer
from fedpriv.training.parameters import to_arrays
from fedpriv.training.recipe import Recipe, Trainer
from fedpriv.training.task import Task

PAPER = ModelShape(vocabulary=10_004, embedding=96, state=256, unroll=10, input_scale=1.0)
TOLERANCE = 1e-2  # of the sum's norm; rounding can flip a ReLU, and steps magnify that
SUM_TOLERANCE = 1e-12  # the clip and the sum alone, both in float64

Examples = tuple[Tensor, Tensor]


class Reviewer(nn.Module):
    """Classifies a sentence, with dropout before, inside and after a bidirectional nn.LSTM."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(2000, 64), nn.Dropout(0.2)
        self.lstm = nn.LSTM(64, 64, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.output = nn.Linear(128, 5)

    def forward(self, words: Tensor) -> Tensor:
        states, _ = self.lstm(self.dropout(self.embedding(words)))
        logits: Tensor = self.output(self.dropout(states.mean(dim=1)))
        return logits


def text(sequences: int) -> Examples:
    inputs, targets = torch.randint(FIRST_WORD, PAPER.vocabulary, (2, sequences, PAPER.unroll))
    return inputs, targets


def images(count: int) -> Examples:
    return torch.randn(count, 3, 32, 32), torch.randint(10, (count,))


def reviews(count: int) -> Examples:
    return torch.randint(2000, (count, 16)), torch.randint(5, (count,))


def local_sgd(client_lr: float, batch_size: int, clip_norm: float) -> Recipe:
    return Recipe(
        client_lr=client_lr,
        batch_size=batch_size,
        local_epochs=1,
        single_step=False,
        clipping=Clipping(clip_norm),
        clip_every_batch=True,
    )


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    loss: Callable[[Any, Any], Tensor]
    generate: Callable[[int], Examples]
    sizes: tuple[int, int]  # the fewest and the most examples of a timed user
    recipe: Recipe
    has_dropout: bool

    def task(self, sizes: list[int]) -> Task:
        torch.manual_seed(0)
        return Task(self.model, [self.generate(size) for size in sizes], self.loss)


FEDAVG = Workload(
    partial(WordLSTM, PAPER), next_word_loss, text, (160, 160), local_sgd(6.0, 8, 15.0), False
)
WORKLOADS = {
    "lstm-fedavg": FEDAVG,
    "lstm-fedsgd": replace(FEDAVG, recipe=replace(FEDAVG.recipe, single_step=True)),
    "cifar": Workload(
        partial(cnn, (3, 32, 32), 10),
        Objective().loss,
        images,
        (50, 50),
        local_sgd(0.1, 10, 0.4),
        True,
    ),
    "dropout-lstm": Workload(
        Reviewer, Objective().loss, reviews, (5, 60), local_sgd(0.5, 8, 0.4), True
    ),
}


def train(trainer: Trainer, model: nn.Module, users: int, recipe: Recipe) -> ClippedSum:
    """Do a worker's whole part of a round."""
    layout = Layout.of(arrays := to_arrays(model))
    start = layout.flatten(arrays, np.float32)
    return sum_updates(
        trainer, start, layout.sizes, range(users), recipe, weight_cap=None, local_seed=0
    )


def plain_loop(task: Task, model: nn.Module, users: int, recipe: Recipe, device: str) -> Tensor:
    """Do the same work as one would by hand: one resident model, and the sum on the device."""
    model = copy.deepcopy(model).to(device).train()
    weights, bound = list[Tensor](model.parameters()), recipe.clipping.clip_norm
    origins = [weight.detach().clone() for weight in weights]
    optimizer = torch.optim.SGD(weights, lr=recipe.client_lr)
    total = [torch.zeros_like(origin) for origin in origins]
    for user in range(users):
        inputs, targets = (column.to(device) for column in task.user_data(user))
        batches = torch.randperm(len(inputs), device=device).split(recipe.batch_size)
        for rows in batches[:1] if recipe.single_step else batches:
            optimizer.zero_grad()
            task.loss(model, (inputs[rows], targets[rows])).backward()
            optimizer.step()
            with torch.no_grad():
                changes = torch._foreach_sub(weights, origins)
                norm = torch.stack(torch._foreach_norm(changes)).norm()
                torch._foreach_mul_(changes, (bound / norm).clamp(max=1))
                torch._foreach_copy_(weights, torch._foreach_add(origins, changes))
        with torch.no_grad():
            torch._foreach_add_(total, changes)
            torch._foreach_copy_(weights, origins)
    return torch.cat([part.flatten() for part in total]).cpu()


def difference(found: ClippedSum, expected: ClippedSum) -> float:
    """Return the relative difference of two sums, or infinity if they count other users."""
    if (found.weight, found.nonprivate_users) != (expected.weight, expected.nonprivate_users):
        return np.inf
    return float(np.linalg.norm(found.total - expected.total) / np.linalg.norm(expected.total))


def without_dropout(model: nn.Module) -> nn.Module:
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        if isinstance(layer, nn.LSTM):
            layer.dropout = 0.0
    return model


def check_training(workload: Workload, device: str) -> Iterator[tuple[str, float]]:
    """Yield the differences from the CPU's sum, for a few users of unequal size."""
    batch, recipe = workload.recipe.batch_size or 1, workload.recipe
    task = workload.task([2 * batch + 1, 2 * batch, batch + 1])
    users, model = len(task.data), task.model()

    def batched(model: nn.Module, expected: ClippedSum) -> float:
        trainer: Any = task.trainer(model, "batched", device)
        found = train(trainer, model, users, recipe)
        was_batched = (
            trainer.backend.startswith("batched") and not trainer.moved.users_trained_alone
        )
        return difference(found, expected) if was_batched else np.inf

    # torch's own dropout draws other masks on each device.
    plain = without_dropout(model)
    expected = train(TorchTrainer(task, plain), plain, users, recipe)
    yield "batched", batched(plain, expected)
    found = train(DeviceTrainer(TorchTrainer, task, plain, device), plain, users, recipe)
    yield "one at a time", difference(found, expected)
    if workload.has_dropout:
        alone, expected = BatchedTrainer(task, model), ClippedSum(recipe.clipping, expected.sizes)
        start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        for user in range(users):
            expected.add(alone.update(start, user, recipe, np.random.default_rng([0, user])), 1.0)
        yield "batched, with dropout", batched(model, expected)


def check_sum(mode: str, device: str) -> float:
    """Compare the clip and the sum on updates that are tiny, enormous and not finite."""
    sizes, scales = [100_000, 1, 999], [0, 1e-30, 1e-3, 1, -1, 1e37, np.nan, np.inf]
    updates = torch.randn(len(scales), sum(sizes)) * torch.tensor(scales)[:, None]
    weights = {user: 1 / (user + 1) for user in range(len(scales))}
    found, expected = (ClippedSum(Clipping(1.0, mode), sizes) for _ in range(2))
    for user, weight in weights.items():
        expected.add(updates[user].numpy(), weight)
    add_stacks(found, [(list(weights), updates.to(device))], weights)
    return difference(found, expected) if found.votes == expected.votes else np.inf


def check_evaluation(device: str) -> float:
    """Compare the perplexity of a text, and the loss of a classifier."""
    torch.manual_seed(0)
    inputs, targets = (side.numpy() for side in text(20))
    words, classifier, batch = WordLSTM(PAPER).eval(), Reviewer().eval(), reviews(20)

    @torch.no_grad()
    def scores(where: str) -> Tensor:
        perplexity = evaluate(words.to(where), (inputs, targets), head_words=True)["perplexity"]
        loss = Objective().evaluate(lambda: [batch], classifier.to(where))["loss"]
        return torch.tensor([perplexity, loss])

    return float((scores(device) / scores("cpu") - 1).abs().max())


def checks(names: list[str], device: str) -> Iterator[tuple[str, float, float]]:
    """Yield what was compared, the relative difference, and the most that is allowed."""
    for mode in ("flat", "per-layer"):
        yield f"the {mode} clip and the sum", check_sum(mode, device), SUM_TOLERANCE
    yield "evaluation", check_evaluation(device), 1e-4
    for name in names:
        for path, found in check_training(WORKLOADS[name], device):
            yield f"{name}, {path}", found, TOLERANCE


@contextmanager
def full_precision() -> Iterator[None]:
    """Keep cuDNN from rounding to TF32, as by default it does in convolutions and LSTMs."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def rate(work: Callable[[int], object], most: int, seconds: float) -> float:
    """Return users a second, in a round that is long enough or has `most` users.

    A round ends with a copy to the host, which waits for the device. The last one runs twice,
    since a GPU's first round of each size also allocates memory and chooses kernels.
    """

    def duration(users: int) -> float:
        began = time.perf_counter()
        work(users)
        return time.perf_counter() - began

    work(users := min(2, most))
    while (took := duration(users)) < seconds / 2 and users < most:
        users = min(4 * users if took < seconds / 4 else 2 * users, most)
    return users / min(took, duration(users))


def time_training(workload: Workload, device: str, most: int, seconds: float) -> list[float]:
    """Return the rates of the plain loop, of one user at a time, and of the batched backend."""
    fewest, largest = workload.sizes
    task = workload.task(np.random.default_rng(0).integers(fewest, largest + 1, most).tolist())
    model, recipe = task.model(), workload.recipe
    rates = [rate(lambda users: plain_loop(task, model, users, recipe, device), most, seconds)]
    for trainer in (
        DeviceTrainer(TorchTrainer, task, model, device),
        task.trainer(model, "batched", device),
    ):
        rates.append(rate(partial(train, trainer, model, recipe=recipe), most, seconds))
    return rates


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--users", type=int, default=2048, help="the most in a timed round")
    parser.add_argument(
        "--seconds", type=float, default=4, help="about how long a timed round is; 0 times nothing"
    )
    options = parser.parse_args(arguments)
    if options.users < 1:
        parser.error("--users must be at least 1")
    if (device := options.device) == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Install a CUDA build of torch, or give --device cpu.")
    hardware = f"CPU, {torch.get_num_threads()} thread(s)"
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {hardware}, with generated data\n")

    print(f"{'Against the CPU':40}{'difference':>12}{'allowed':>10}")
    all_agree = True
    with full_precision():
        for name, found, allowed in checks(options.workloads, device):
            agrees = found <= allowed
            all_agree &= agrees
            print(f"{name:40}{found:12.1e}{allowed:10.0e}  {'ok' if agrees else 'DIFFERS'}")
    if options.seconds > 0:
        print(f"\n{'Users a second':16}{'plain loop':>12}{'one at a time':>15}{'batched':>10}")
        for name in options.workloads:
            most = options.users if device == "cuda" else min(options.users, 256)
            loop, single, batched = time_training(WORKLOADS[name], device, most, options.seconds)
            ratio = f"{batched / loop:.1f} times the loop"
            print(f"{name:16}{loop:12.1f}{single:15.1f}{batched:10.1f}  {ratio}", flush=True)
    print("\nAll results agree." if all_agree else "\nSome results DIFFER from the CPU's.")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
