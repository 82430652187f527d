"""A whole task family in one file, as docs/extending.md describes it. Its data are generated."""

import torch
from torch import nn

import fedpriv
from fedpriv.runs.tasks.family import Metric, TaskData, TaskFamily


class Signs(TaskFamily):
    """Tells the sign of a point's first coordinate."""

    title = "the classifier of signs"
    presets = {"signs": {"rounds": 4, "users_per_round": 10, "client_lr": 1.0}}  # noqa: RUF012
    metrics = {  # noqa: RUF012
        "hits": Metric(title="Share of right signs", label="right signs", is_fraction=True)
    }

    def open_data(self, run, inputs, on_rows):
        return SignData()


class SignData(TaskData):
    def private_task(self):
        points = torch.randn(21, 50, 2, generator=torch.Generator().manual_seed(0))
        test, *users = ((own, (own[:, 0] > 0).long()) for own in points)
        return fedpriv.Task(
            model=lambda: nn.Linear(2, 2),
            data=users,
            loss=lambda net, batch: nn.functional.cross_entropy(net(batch[0]), batch[1]),
            evaluate=lambda net: {"hits": (net(test[0]).argmax(1) == test[1]).float().mean()},
        )
