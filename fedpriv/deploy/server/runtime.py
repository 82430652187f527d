"""The enrolled devices as the runtime of a run."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fedpriv.deploy.fleet import pacing
from fedpriv.deploy.fleet.board import NoticeBoard
from fedpriv.deploy.server.folder import ServerFolder
from fedpriv.deploy.server.proxy import most_connections
from fedpriv.deploy.server.service import (
    health_of,
    notice_secret,
    running_endpoint,
    watching_devices,
)
from fedpriv.errors import InputError, warn
from fedpriv.federation.link.link_grid import LinkGrid
from fedpriv.federation.masked_turns import SETTLING_SECONDS
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.greeting import greet
from fedpriv.federation.populations.masked_devices import MaskedDevices, Masking
from fedpriv.federation.turns import Terms
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.mechanism import Secrets
from fedpriv.privacy.registry import mechanism_named
from fedpriv.privacy.round import Round
from fedpriv.privacy.secure_aggregation.description import Description
from fedpriv.runs.config.algorithm import recipe_of
from fedpriv.runs.config.constants import Constants
from fedpriv.runs.engine.runtime import Clients, Runtime, Workload
from fedpriv.runs.engine.simulated import Simulation
from fedpriv.training.layout import Arrays, Layout
from fedpriv.training.parameters import to_arrays

_MOST_SUPERNODE_BYTES = 255 * 2**20  # of the one piece in which it uploads; see routes.conf


@dataclass(frozen=True, kw_only=True)
class DeviceRuntime(Runtime):
    """Trains on the devices that are enrolled with a running server."""

    folder: ServerFolder
    deadline: float  # seconds that a round lasts
    close_early: bool
    keep_going: bool  # even if next to no update arrives
    say: Callable[[str], None]
    note_page_host: Callable[[], None]  # records it with the run
    masking: Masking | None = None  # if the run has a helper

    def prepare(self, workload: Workload) -> Clients:
        """Return the roster as it is now. Later changes alter who is sampled, but no constant."""
        if workload.hooks.functions and workload.has_rounds_left:
            _try_hooks(workload)
        if self.masking is None:
            return _DeviceClients(self, workload)
        return _MaskedClients(self, workload, self.masking)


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
    population: Devices
    _devices: Callable[..., Devices] = Devices
    _helper_key: bytes | None = None
    _fixed_wait = 0.0  # seconds before each upload

    def __init__(self, runtime: DeviceRuntime, workload: Workload) -> None:
        self._runtime, self._workload = runtime, workload
        folder, settings = runtime.folder, workload.settings
        self._description = "" if workload.data is None else workload.data.describe_for_devices()
        self._board = NoticeBoard(folder, partial(notice_secret, folder))
        self.stops_without_updates = not runtime.keep_going
        recipe = recipe_of(settings.training, settings.privacy)
        self.population = self._devices(
            folder.node_keys, recipe, self._description, workload.hooks, self._board.stage
        )
        self.keys = np.fromiter(folder.node_keys(), np.uint64)
        if workload.data is not None:
            workload.data.check_devices(self.keys)
        self.users, self.secrets_folder = len(self.keys), folder.secrets

    def user_sizes(self) -> Iterator[float]:
        """Give everyone the full weight, since the real sizes stay on the devices."""
        return itertools.repeat(self._workload.settings.privacy.weight_cap or 1, self.users)

    def expect(self, constants: Constants, rounds: int) -> None:
        privacy = self._workload.settings.privacy
        self._board.users_per_round = constants.users_per_round
        self._terms = Terms(
            clip_norm=None if privacy.clipping == "none" else float(privacy.clip_norm),
            noise_multiplier=float(constants.noise_multiplier),
        )

    def connect(self) -> LinkGrid:
        runtime, settings = self._runtime, self._workload.settings
        sizes = Layout.of(to_arrays(self._workload.model)).sizes
        cohort = self._board.users_per_round
        for misfit in pacing.misfits(
            self.users, cohort, sum(sizes), runtime.deadline, self._fixed_wait
        ):
            warn(misfit)
        grid = LinkGrid(
            endpoint=partial(running_endpoint, runtime.folder),
            roster=runtime.folder.node_keys,
            watching=partial(watching_devices, runtime.folder),
            board=self._board,
            deadline=runtime.deadline,
            close_early=runtime.close_early,
            say=runtime.say,
        )
        needed_online: float = settings.privacy.users or self.users
        if mechanism_named(settings.privacy.mechanism).takes_whoever_is_online:
            needed_online = cohort
        greeting_grid = grid.for_greeting(pacing.poll_seconds(self.users))
        self._check_connections(cohort, sum(sizes))
        greet(
            greeting_grid,
            self._description,
            sizes,
            needed_online,
            runtime.say,
            self._workload.hooks,
            self._board.stage,
            self._terms,
            self._helper_key,
        )
        return grid

    def offer(self, arrays: Arrays) -> None:
        self._board.show_model(self.population.offer(arrays))

    def _check_connections(self, cohort: float, parameters: int) -> None:
        folder = self._runtime.folder
        supernodes = len(health_of(folder).supernodes)
        if supernodes and 4 * parameters > _MOST_SUPERNODE_BYTES:
            raise InputError(
                "This model's update is too large for devices of earlier releases, which upload it "
                "in one piece, and some are online. Upgrade them, or train a smaller model."
            )
        if supernodes > pacing.MOST_SUPERNODES:
            warn(
                f"Over {pacing.MOST_SUPERNODES} devices of earlier releases are online. They keep "
                "the server busy, so that any device's update may be lost. Upgrade them."
            )
        file_limit = (folder.server.state() or {}).get("file_limit")
        if file_limit and most_connections(file_limit) < 2 * cohort + supernodes:
            warn(
                f"The server may open only {file_limit:,} files, which is too few for cohorts of "
                f"{cohort:,.0f}. Start it with a higher limit, as its systemd unit does."
            )


class _MaskedClients(_DeviceClients):
    """Devices that mask their updates, with the helper that takes the masks off their sum."""

    population: MaskedDevices

    def __init__(self, runtime: DeviceRuntime, workload: Workload, masking: Masking) -> None:
        self._devices = partial(MaskedDevices, masking=masking)
        super().__init__(runtime, workload)
        self.begin_round = self._begin_masked_round
        self._helper_key = masking.helper_key
        self._fixed_wait = masking.training_seconds + SETTLING_SECONDS

    def _begin_masked_round(self, *arguments: Any) -> Round:
        self._runtime.note_page_host()  # a run outlasts a restart of the server, which may move it
        return self.population.begin_round(*arguments)

    def offer(self, arrays: Arrays) -> None:
        self._runtime.note_page_host()  # for a restart within the round before
        super().offer(arrays)

    def require_all_charged(self, steps: Mapping[str, int]) -> None:
        self.population.require_all_charged(steps)

    def can_continue(self, secrets: Secrets) -> bool:
        return self.population.continue_mechanism(secrets)

    def expect(self, constants: Constants, rounds: int) -> None:
        """Put the run to the helper, which may refuse it before any device is greeted."""
        super().expect(constants, rounds)
        if not isinstance(constants.mechanism, DpFtrl):
            raise RuntimeError("A helper knows only DP-FTRL.")
        proposal = Description.for_run(
            constants.mechanism,
            constants.noise_multiplier,
            length=sum(Layout.of(to_arrays(self._workload.model)).sizes) + 1,  # for the count
            steps=rounds,
            cohort=math.ceil(constants.users_per_round),
        )
        self.population.propose(proposal)
