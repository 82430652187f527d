"""The enrolled devices as the site of a run."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import nn

from fedpriv.data.vocabulary import Encoder, Vocabulary
from fedpriv.deploy.local_data import describe_model
from fedpriv.deploy.server import running_endpoint
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.federation.link.link_grid import LinkGrid
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.greeting import greet
from fedpriv.nextword.task import LstmTask
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.simulated import Site, recipe_of
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import to_arrays
from fedpriv.training.task import Task


def devices_site(
    folder: ServerFolder,
    deadline: float,
    close_early: bool,
    say: Callable[[str], None],
    settings: Settings,
    task: Task,
    model: nn.Module,
    encoder: Encoder | None,
) -> Site:
    """Return the roster as it is now. Later changes alter who is sampled, but no constant."""
    description, users = "", len(folder.node_keys())
    if isinstance(task, LstmTask) and isinstance(encoder, Vocabulary):
        amounts = (settings.min_tokens, settings.tokens_per_user)
        description = describe_model(task.shape, encoder, *amounts)

    def connect() -> LinkGrid:
        grid = LinkGrid(
            endpoint=partial(running_endpoint, folder),
            roster=folder.node_keys,
            deadline=deadline,
            close_early=close_early,
            say=say,
        )
        is_sampled = settings.mechanism == "poisson"
        expected = (settings.users or users) if is_sampled else (settings.users_per_round or 0)
        greet(grid.for_greeting(), description, Layout.of(to_arrays(model)).sizes, expected, say)
        return grid

    return Site(
        users=users,
        sizes=itertools.repeat(settings.weight_cap or 1, users),  # the real ones stay on devices
        population=Devices(folder.node_keys, recipe_of(settings), description),
        backend="devices",
        connect=connect,
        secrets=folder.secrets,
        keys=np.fromiter(folder.node_keys(), np.uint64),
    )
