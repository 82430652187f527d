"""DP-FedAvg and DP-FedSGD as Flower strategies."""

import os
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from logging import INFO
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedpriv.accounting.accountants import Guarantee, account, default_delta
from fedpriv.accounting.charge import Scope
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.running import RunningTotal
from fedpriv.accounting.total import Total
from fedpriv.errors import require_count, require_number, warn
from fedpriv.federation.fedavg_arguments import explaining_fedavg_arguments
from fedpriv.federation.messages import from_record
from fedpriv.federation.optimizer_choice import choose_optimizer
from fedpriv.federation.populations.population import OpenRound
from fedpriv.federation.populations.user_nodes import UserNodes
from fedpriv.federation.server import Server
from fedpriv.federation.variances import find_variances
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import choose_estimator
from fedpriv.privacy.parameters import RoundParameters, round_parameters
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.release import Costs
from fedpriv.training.layout import Arrays


class DPFedAvg(Strategy):
    """Federated averaging with user-level differential privacy (McMahan et al. 2018).

    It replaces Flower's FedAvg with the clients unchanged; each node is one user. Every round is
    charged to `ledger` before anything is sent. docs/python.md describes the arguments.
    """

    @explaining_fedavg_arguments
    def __init__(
        self,
        *,
        users: int,
        users_per_round: float,
        clip_norm: float,
        noise_multiplier: float,
        clipping: str = "flat",
        clip_quantile: float = 0.5,
        clip_count_noise: float | None = None,
        estimator: str = "fixed",
        sampling: str = "poisson",
        weight_cap: float | None = None,
        total_weight: float | None = None,
        min_total_weight: float | None = None,
        server_optimizer: str | Callable[..., Any] = "plain",
        server_lr: float | None = None,
        server_momentum: float = 0.9,
        server_beta2: float = 0.99,
        server_floor: float | None = None,
        delta: float | None = None,
        accountant: str = "auto",
        ledger: Ledger | str | os.PathLike[str] | None = None,
        seed: int | None = None,
        diagnostics: bool = False,
        arrayrecord_key: str = "arrays",
        configrecord_key: str = "config",
        weighted_by_key: str = "num-examples",
    ) -> None:
        require_count("users", users)
        if weight_cap is not None:
            require_number("weight_cap", weight_cap)
        total_weight = users if total_weight is None else total_weight
        self._parameters = round_parameters(
            users=users,
            users_per_round=users_per_round,
            noise_multiplier=noise_multiplier,
            clipping=Clipping(clip_norm, clipping),
            clip_quantile=clip_quantile,
            clip_count_noise=clip_count_noise,
            estimator=choose_estimator(estimator, total_weight, min_total_weight),
            sampling=sampling,
            seed=seed,
        )
        constants = (server_lr, server_momentum, server_beta2, server_floor)
        # Flower hands a strategy nothing but the model, so here the optimiser holds its state.
        self.optimizer = cast(Any, choose_optimizer(server_optimizer, *constants))
        self.optimizer.state = Arrays()
        self._delta = default_delta(users) if delta is None else delta
        self._accountant, self._diagnostics = accountant, diagnostics
        account({}, self._delta, accountant)  # refuses bad values before a ledger is created
        self.ledger = ledger if isinstance(ledger, Ledger) else Ledger(ledger)
        self._total = RunningTotal(self.ledger, self._delta, accountant)
        scope = Scope(caveats=("diagnostics",) if diagnostics else ())
        self._server = Server(
            mechanism=PoissonSampling(),
            population=UserNodes(users, arrayrecord_key, configrecord_key, weighted_by_key),
            users_per_round=users_per_round,
            weight_cap=weight_cap,
            charge=partial(self.ledger.charge, run=uuid.uuid4().hex, scope=scope),
        )
        self._opened: OpenRound | None = None
        self._variances: list[str] | None = None  # the names of BatchNorm's, in the first model

    @property
    def mechanism(self) -> RoundParameters:
        """The public constants of the next round."""
        return self._parameters

    @mechanism.setter
    def mechanism(self, parameters: RoundParameters) -> None:
        self._parameters = parameters

    def summary(self) -> None:
        """Log the public constants."""
        log(INFO, "\t└──> %s", self._parameters.release)
        if self._parameters.release.seeded:
            log(INFO, "\t     Seeded: for simulation only, unfit for real private data.")
        if len(self.ledger):
            total = Total.of(self.ledger, self._delta, self._accountant)
            log(INFO, "\t     ε includes the ledger's %d earlier releases.", total.releases)
            for note in (*total.notes, total.describe_cap()):
                log(INFO, "\t     %s", note)

    def costs(self, rounds: int) -> Counter[tuple[float, ...]]:
        """Return what so many more rounds will be charged."""
        return Counter({self._parameters.release.cost: rounds})

    def expect(self, rounds: Costs) -> Guarantee:
        """Return what the ledger will show after these further rounds, and tighten `guarantee`."""
        return self._total.expect(rounds)

    def guarantee(self) -> Guarantee:
        """Return a bound on what the ledger has spent, quickly enough for every round."""
        return self._total.so_far()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Charge the round, sample its cohort, and return the cohort's messages."""
        if self._variances is None:
            self.optimizer.check(from_record(arrays), self.optimizer.state)
            self._variances = find_variances(from_record(arrays))
        config = ConfigRecord({**config, **self._local_step(), "server-round": server_round})
        self._opened = self._server.open_round(self._parameters, arrays, config, grid)
        return self._server.population.instruct(self._opened)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord, MetricRecord]:
        """Return the model after a noised step, whatever the replies are, and the ε so far."""
        opened, self._opened = self._opened, None
        if opened is None:
            raise RuntimeError("Each aggregate_train needs a configure_train to pay for it.")
        average = self._server.close_round(opened, replies)
        self._parameters = opened.round.next_parameters
        model = opened.layout.split(opened.start)
        change, self.optimizer.state = self.optimizer.step(average, model, self.optimizer.state)
        stepped = opened.layout.split(opened.start + change)
        for name in stepped.keys() & (self._variances or ()):  # which noise could make negative
            np.maximum(stepped[name], opened.round.parameters.noise_std, out=stepped[name])
        arrays = ArrayRecord(
            {
                name: Array(stepped[name].astype(array.dtype)) if name in stepped else array
                for name, array in opened.arrays.items()
            }
        )
        metrics = MetricRecord({"epsilon": self.guarantee().epsilon, "delta": self._delta})
        if self._diagnostics:
            metrics.update(opened.round.nonprivate_diagnostics())
        return arrays, metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Ask no node to evaluate: scores on users' data would be released without noise."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        """Return nothing; evaluate with `evaluate_fn`, on public data."""

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Run as Flower's strategies do, but log ε and neither cohort sizes nor timings."""
        require_count("num_rounds", num_rounds, least=0)
        self.ledger.require_room(self.costs(num_rounds))
        planned = self.expect(self.costs(num_rounds))
        log(INFO, "%s: %d rounds will reach %s", type(self).__name__, num_rounds, planned)
        self.summary()
        if evaluate_fn is None:
            warn(
                "Nothing will score the model: nodes are not asked to evaluate, since their scores "
                "would have no noise. Give start() an `evaluate_fn` that uses public data."
            )
        result, config = Result(arrays=initial_arrays), train_config or ConfigRecord()
        for server_round in range(num_rounds + 1):
            if server_round > 0:
                messages = self.configure_train(server_round, result.arrays, config, grid)
                replies = grid.send_and_receive(messages, timeout=timeout)
                result.arrays, metrics = self.aggregate_train(server_round, replies)
                result.train_metrics_clientapp[server_round] = metrics
                log(INFO, "[ROUND %d/%d] %s", server_round, num_rounds, self.guarantee())
            if evaluate_fn and (scores := evaluate_fn(server_round, result.arrays)) is not None:
                result.evaluate_metrics_serverapp[server_round] = scores
                log(INFO, "\t└──> %s", scores)
        return result

    def _local_step(self) -> dict[str, int]:
        return {}


class DPFedSGD(DPFedAvg):
    """DPFedAvg with a single local step, which it asks for in each message's configuration.

    The guarantee holds whether or not the clients comply.
    """

    def _local_step(self) -> dict[str, int]:
        return {"local-steps": 1, "local-epochs": 1}
