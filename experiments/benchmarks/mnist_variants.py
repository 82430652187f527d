"""Show which details of the published MNIST benchmark account for its accuracy.

FedML and FLUTE use the users of FedProx (Li et al., 2020), and put a sigmoid between the linear
layer and the softmax. This trains with and without each, and prints the accuracies.

    python -m experiments.benchmarks.mnist_variants TRAIN.parquet TEST.parquet
"""

import argparse
import itertools
import statistics
from typing import Any

import datasets
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

import fedpriv

USERS, CLASSES, SEEDS = 1000, 10, range(1, 6)
SMALLEST_SHARD = 5  # FedProx's users have at least this many images of each of their classes
SETTINGS: dict[str, Any] = {
    "rounds": 100,
    "users_per_round": 10,
    "batch_size": 10,
    "client_lr": 0.03,
    # Plain FedAvg, in which users weigh in proportion to their images.
    "noise_multiplier": 0,
    "clipping": "none",
    "sampling": "fixed",
    "estimator": "exact",
    "weight_cap": 70_000,
    "eval_every": 100,
    "workers": 0,
    "quiet": True,
}

Examples = tuple[torch.Tensor, torch.Tensor]  # flat images and labels
Federation = tuple[list[Examples], Examples]  # the training users and the test examples


def read_digits(path: str) -> Examples:
    """Return a Parquet file's pixels, on a scale of 0 to 1, and its labels."""
    table = datasets.Dataset.from_parquet(path).with_format("numpy")[:]
    labels = table["label"] if "label" in table else table["character"]
    return torch.from_numpy(table["image"]).flatten(1) / 255, torch.from_numpy(labels)


def two_classes_each(labels: torch.Tensor, shares: NDArray[Any]) -> list[torch.Tensor]:
    """Return each user's rows. User u has the classes u and u + 1, modulo 10.

    Beyond the smallest shard, a class is divided in proportion to `shares` [users, 2].
    """
    shards: list[list[torch.Tensor]] = [[] for _ in range(USERS)]
    for label in range(CLASSES):
        rows = torch.where(labels == label)[0]
        rows = rows[torch.randperm(len(rows))]
        owners, slots = np.where((np.arange(USERS)[:, None] + [0, 1]) % CLASSES == label)
        spare = len(rows) - SMALLEST_SHARD * len(owners)
        weights = shares[owners, slots]
        sizes = SMALLEST_SHARD + (spare * weights / weights.sum()).astype(int)
        for user, shard in zip(owners, rows[: sizes.sum()].split(sizes.tolist()), strict=True):
            shards[user].append(shard)
    return [torch.cat(pair) for pair in shards]


def equal_users(train: Examples, test: Examples, seed: int) -> Federation:
    """Return users of about 60 images, and the standard test set, as mnist.toml has them."""
    images, labels = train
    users = two_classes_each(labels, np.ones((USERS, 2)))
    return [(images[rows], labels[rows]) for rows in users], test


def unequal_users(train: Examples, test: Examples, seed: int) -> Federation:
    """Return users of log-normal sizes, as FedProx has them. A tenth of each is for the test."""
    images, labels = torch.cat([train[0], test[0]]), torch.cat([train[1], test[1]])
    shares = np.random.default_rng(seed).lognormal(sigma=2, size=(USERS, 2))
    users, tested = [], []
    for rows in two_classes_each(labels, shares):
        kept, left = rows[torch.randperm(len(rows))].tensor_split([int(0.9 * len(rows))])
        users.append((images[kept], labels[kept]))
        tested.append(left)
    return users, (images[torch.cat(tested)], labels[torch.cat(tested)])


def unequal_standardised(train: Examples, test: Examples, seed: int) -> Federation:
    """Return those users with each pixel standardised, as FedProx's generator also does."""
    images = torch.cat([train[0], test[0]])
    mean, std = images.mean(0), images.std(0) + 0.001 / 255
    train, test = (((pixels - mean) / std, labels) for pixels, labels in (train, test))
    return unequal_users(train, test, seed)


def final_accuracy(federation: Federation, last_layer: type[nn.Module], seed: int) -> float:
    users, (images, labels) = federation
    task = fedpriv.Task(
        model=lambda: nn.Sequential(nn.Linear(images.shape[1], CLASSES), last_layer()),
        data=users,
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
    )
    model = fedpriv.simulate(task, seed=seed, **SETTINGS).model
    return float((model(images).argmax(1) == labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, help="MNIST's training and test sets, as Parquet.")
    train, test = map(read_digits, parser.parse_args().files)
    for make_users, last_layer in itertools.product(
        (equal_users, unequal_users, unequal_standardised), (nn.Identity, nn.Sigmoid)
    ):
        scores = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            scores.append(100 * final_accuracy(make_users(train, test, seed), last_layer, seed))
        mean, deviation = statistics.mean(scores), statistics.stdev(scores)
        print(f"{make_users.__name__}, {last_layer.__name__}: {mean:.1f} ± {deviation:.1f}%")


if __name__ == "__main__":
    main()
