"""Train the IID CIFAR-10 benchmark with pfl, to compare it with `fedpriv simulate`.

It reads its settings from the same configuration, and prints one JSON object. pfl needs an
environment of its own, with `pfl==0.6.0`, torch, pyarrow and pillow.
"""

import argparse
import io
import json
import time
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl import algorithm, data, hyperparam, metrics, privacy
from pfl.aggregate.simulate import SimulatedBackend
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.model.pytorch import PyTorchModel
from PIL import Image
from pyarrow import parquet
from torch.nn.functional import cross_entropy

from fedpriv.classification.networks import IMAGE_NETWORKS

Examples = tuple[torch.Tensor, torch.Tensor]  # images and labels


def read_examples(path: Path, settings: dict[str, Any]) -> Examples:
    """Decode and normalise a file's images, without fedpriv's readers."""
    table = parquet.read_table(path).to_pydict()
    pixels = np.array([Image.open(io.BytesIO(image["bytes"])) for image in table["img"]])
    mean, std = torch.tensor(settings["pixel_mean"]), torch.tensor(settings["pixel_std"])
    images = (torch.from_numpy(pixels) / 255 - mean) / std
    return images.permute(0, 3, 1, 2).contiguous(), torch.tensor(table["label"])


class TestAccuracy(TrainingProcessCallback):  # type: ignore[misc]
    """Scores the network on the test images every so many rounds."""

    def __init__(self, network: torch.nn.Module, test: Examples, every: int) -> None:
        self.network, self.test, self.every = network, test, every
        self.by_round: dict[int, float] = {}

    def after_central_iteration(self, _: Any, model: Any, *, central_iteration: int) -> Any:
        if (central_iteration + 1) % self.every == 0:
            images, labels = self.test
            self.network.eval()
            with torch.no_grad():
                guesses = torch.cat([self.network(part).argmax(1) for part in images.split(50)])
            self.by_round[central_iteration + 1] = int((guesses == labels).sum()) / len(labels)
        return False, metrics.Metrics()


def train(settings: dict[str, Any], arguments: argparse.Namespace) -> dict[int, float]:
    """Return the test accuracy by round."""
    torch.manual_seed(arguments.seed)
    np.random.seed(arguments.seed)  # noqa: NPY002
    images, labels = read_examples(arguments.data, settings)
    rows = torch.randperm(len(labels)).chunk(settings["partitions"])
    users = data.FederatedDataset(
        lambda user: Dataset((images[rows[user]], labels[rows[user]]), user_id=str(user)),
        data.get_user_sampler("random", list(range(len(rows)))),
    )

    network: Any = IMAGE_NETWORKS[settings["network"]]((3, 32, 32), 10)
    network.loss = lambda inputs, targets: cross_entropy(network.train()(inputs), targets)
    network.metrics = lambda *batch: {"nothing": metrics.Weighted(0, 1)}
    accuracy = TestAccuracy(
        network, read_examples(arguments.test_data, settings), arguments.eval_every
    )

    mechanisms = []
    if arguments.noise_std:
        # pfl's noise is relative to the clip norm, and is added to the sum.
        relative = arguments.noise_std * arguments.users_per_round / settings["clip_norm"]
        gaussian = privacy.GaussianMechanism(settings["clip_norm"], relative)
        mechanisms.append(privacy.CentrallyAppliedPrivacyMechanism(gaussian))

    algorithm.FederatedAveraging().run(
        algorithm.NNAlgorithmParams(
            central_num_iterations=arguments.rounds,
            evaluation_frequency=arguments.rounds,
            train_cohort_size=arguments.users_per_round,
            val_cohort_size=0,
        ),
        SimulatedBackend(users, users, mechanisms),
        PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1)),
        hyperparam.NNTrainHyperParams(
            local_num_epochs=settings["local_epochs"],
            local_learning_rate=settings["client_lr"],
            local_batch_size=settings["batch_size"],
        ),
        hyperparam.NNEvalHyperParams(local_batch_size=None),
        callbacks=[accuracy],
        send_metrics_to_platform=False,
    )
    return accuracy.by_round


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    for flag in ("--data", "--test-data"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--rounds", "--users-per-round", "--eval-every", "--seed"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--noise-std", type=float, help="The noise on the average. Default: none.")
    given = parser.parse_args()
    by_round = train(tomllib.loads(given.config.read_text()), given)
    print(json.dumps({"accuracy_by_round": by_round, "cpu_seconds": time.process_time()}))
