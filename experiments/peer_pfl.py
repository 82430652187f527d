"""The workload on pfl, one worker a core. pfl needs an older dp-accounting, so its own environment.

Its evaluation of each user, which cannot be switched off in a first round, is given nothing to do.
"""

import argparse
import os
import socket
import subprocess
import sys
from typing import Any

import torch

from experiments import workload
from fedpriv.nextword.model import next_word_loss


def work(arguments: argparse.Namespace) -> None:
    # Importing pfl joins the group of workers, so only workers may do it.
    from pfl import algorithm, data, hyperparam, metrics, privacy
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.data.dataset import Dataset
    from pfl.model.pytorch import PyTorchModel

    def user_data(user: int) -> Any:
        sides = zip(*workload.batches(user, arguments.algorithm), strict=True)
        return Dataset(tuple(map(torch.cat, sides)), user_id=str(user))

    net: Any = workload.new_model()
    net.loss = lambda *batch: next_word_loss(net, batch)
    net.metrics = lambda *batch: {"nothing": metrics.Weighted(0, 1)}
    model = PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1))
    sampler = data.get_user_sampler("minimize_reuse", list(range(arguments.users)))
    users, stopwatch = data.FederatedDataset(user_data, sampler), workload.Stopwatch()
    noise = workload.NOISE_STD * arguments.users / workload.CLIP_NORM
    gaussian = privacy.CentrallyAppliedPrivacyMechanism(
        privacy.GaussianMechanism(workload.CLIP_NORM, noise)
    )
    for cohort, rounds in [(workload.WARM_UP_USERS, 1), (arguments.users, arguments.rounds)]:
        algorithm.FederatedAveraging().run(
            algorithm.NNAlgorithmParams(
                central_num_iterations=rounds,
                evaluation_frequency=rounds,
                train_cohort_size=cohort,
                val_cohort_size=0,
            ),
            SimulatedBackend(users, users, [gaussian]),
            model,
            hyperparam.NNTrainHyperParams(
                local_num_epochs=1,
                local_learning_rate=workload.CLIENT_LR,
                local_batch_size=workload.BATCH_SIZE,
            ),
            hyperparam.NNEvalHyperParams(local_batch_size=None),
            send_metrics_to_platform=False,
        )
        stopwatch.round_ended()
    stopwatch.report(arguments.users * arguments.rounds)


def launch(workers: int) -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    addresses = ",".join(f"127.0.0.1:{port + rank}" for rank in range(workers))
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PFL_WORKER_ADDRESSES": addresses}
    command = [sys.executable, *sys.orig_argv[1:]]
    processes = [
        subprocess.Popen(command, env=variables | {"PFL_WORKER_RANK": str(rank)})
        for rank in range(workers)
    ]
    return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    given = workload.peer_arguments()
    if "PFL_WORKER_RANK" in os.environ:
        work(given)
    else:
        sys.exit(launch(given.workers))
