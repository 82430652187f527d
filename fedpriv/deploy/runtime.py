"""The enrolled devices as the runtime of a run."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedpriv.deploy.server import running_endpoint
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.federation.link.link_grid import LinkGrid
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.greeting import greet
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload, recipe_of
from fedpriv.training.layout import Layout
from fedpriv.training.parameters import to_arrays


@dataclass(frozen=True, kw_only=True)
class DeviceRuntime(Runtime):
    """Trains on the devices that are enrolled with a running server."""

    folder: ServerFolder
    deadline: float  # seconds that a round lasts
    close_early: bool
    say: Callable[[str], None]

    def prepare(self, workload: Workload) -> Clients:
        """Return the roster as it is now. Later changes alter who is sampled, but no constant."""
        return _DeviceClients(self, workload)


class _DeviceClients(Clients):
    backend = "devices"

    def __init__(self, runtime: DeviceRuntime, workload: Workload) -> None:
        self._runtime, self._workload = runtime, workload
        folder, settings = runtime.folder, workload.settings
        self._description = "" if workload.data is None else workload.data.describe_for_devices()
        recipe = recipe_of(settings.training, settings.privacy)
        self.population = Devices(folder.node_keys, recipe, self._description)
        self.keys = np.fromiter(folder.node_keys(), np.uint64)
        self.users, self.secrets_folder = len(self.keys), folder.secrets

    def user_sizes(self) -> Iterator[float]:
        """Give everyone the full weight, since the real sizes stay on the devices."""
        return itertools.repeat(self._workload.settings.privacy.weight_cap or 1, self.users)

    def connect(self) -> LinkGrid:
        runtime, settings = self._runtime, self._workload.settings
        grid = LinkGrid(
            endpoint=partial(running_endpoint, runtime.folder),
            roster=runtime.folder.node_keys,
            deadline=runtime.deadline,
            close_early=runtime.close_early,
            say=runtime.say,
        )
        needed_online: float = settings.privacy.users or self.users
        if mechanism_named(settings.privacy.mechanism).takes_whoever_is_online:
            needed_online = settings.training.users_per_round or 0
        sizes = Layout.of(to_arrays(self._workload.model)).sizes
        greet(grid.for_greeting(), self._description, sizes, needed_online, runtime.say)
        return grid
