"""The enrolled devices as the runtime of a run."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedpriv.deploy.server import running_endpoint
from fedpriv.deploy.server_folder import ServerFolder
from fedpriv.errors import warn
from fedpriv.federation.link.link_grid import LinkGrid
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.greeting import greet
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.config.algorithm import recipe_of
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload
from fedpriv.runs.engine.simulated import Simulation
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
        if workload.hooks.functions and workload.has_rounds_left:
            _try_hooks(workload)
        return _DeviceClients(self, workload)


def _try_hooks(workload: Workload) -> None:
    """Refuse hooks that fail on the server's own data. On a device they would fail in silence."""
    task = workload.task
    if any(task.user_size(user) for user in range(len(task.data))):
        Simulation(Workers(0), "server-side user").prepare(workload)
    else:
        warn(
            "The server's task has no examples, so the hooks are not tried before the first charge."
        )


class _DeviceClients(Clients):
    backend = "devices"

    def __init__(self, runtime: DeviceRuntime, workload: Workload) -> None:
        self._runtime, self._workload = runtime, workload
        folder, settings = runtime.folder, workload.settings
        self._description = "" if workload.data is None else workload.data.describe_for_devices()
        recipe = recipe_of(settings.training, settings.privacy)
        self.population = Devices(folder.node_keys, recipe, self._description, workload.hooks)
        self.keys = np.fromiter(folder.node_keys(), np.uint64)
        if workload.data is not None:
            workload.data.check_devices(self.keys)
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
        greet(
            grid.for_greeting(),
            self._description,
            sizes,
            needed_online,
            runtime.say,
            self._workload.hooks,
        )
        return grid
