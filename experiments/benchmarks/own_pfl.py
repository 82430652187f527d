"""pfl on a workload, with a process for each worker. It needs an environment of its own."""

import os
import sys
from typing import Any

import torch

from experiments.benchmarks import own_workloads as shared
from experiments.peer_pfl import launch


def work(workload: shared.Workload, is_first_worker: bool) -> None:
    # Importing pfl joins the group of workers, so only workers may do it.
    from pfl import algorithm, data, hyperparam, metrics, privacy
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.model.pytorch import PyTorchModel

    class Timer(TrainingProcessCallback):  # type: ignore[misc]
        def after_central_iteration(self, *args: Any, **kwargs: Any) -> Any:
            if is_first_worker:
                shared.end_round()
            return False, metrics.Metrics()

    users = data.FederatedDataset(
        lambda user: Dataset(workload.data[user], user_id=str(user)),
        data.get_user_sampler("minimize_reuse", list(range(workload.users))),
    )
    net: Any = workload.build()
    net.loss = lambda *batch: shared.loss(net, batch)
    net.metrics = lambda *batch: {"nothing": metrics.Weighted(0, 1)}
    gaussian = privacy.GaussianMechanism(shared.CLIP_NORM, shared.NOISE_MULTIPLIER)
    rounds = 1 + workload.rounds  # it evaluates users only in the first, which is not timed
    algorithm.FederatedAveraging().run(
        algorithm.NNAlgorithmParams(rounds, rounds, workload.users, val_cohort_size=0),
        SimulatedBackend(users, users, [privacy.CentrallyAppliedPrivacyMechanism(gaussian)]),
        PyTorchModel(net, torch.optim.SGD, torch.optim.SGD(net.parameters(), lr=1)),
        hyperparam.NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=shared.CLIENT_LR,
            local_batch_size=workload.batch_size,
        ),
        hyperparam.NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer()],
        send_metrics_to_platform=False,
    )


if __name__ == "__main__":
    given = shared.contender_arguments()
    if "PFL_WORKER_RANK" not in os.environ:
        sys.exit(launch(given.workers))
    work(shared.WORKLOADS[given.model], os.environ["PFL_WORKER_RANK"] == "0")
