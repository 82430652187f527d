"""The round loop. Each round, private or public, is computed, stored, and only then shown."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Protocol

from torch import nn

from fedpriv.accounting.accountants import Guarantee
from fedpriv.federation.state import ServerState
from fedpriv.runs.store.run_store import RunStore
from fedpriv.training.parameters import load_arrays


@dataclass(frozen=True, kw_only=True)
class Step:
    """The outcome of one round."""

    state: ServerState
    is_last: bool
    spent: Guarantee | None = None  # by the whole ledger; a public round spends nothing
    constants: Mapping[str, float] = field(default_factory=dict)  # what varies, beside the scores
    scores: Mapping[str, float] = field(default_factory=dict)
    remark: str = ""  # for whoever watches the run
    diagnostics: Mapping[str, float] = field(default_factory=dict)  # exact, and so not private


class Stepper(Protocol):
    """One kind of round. It keeps no state of its own between rounds."""

    def is_done(self, state: ServerState) -> bool:
        """Say whether no round is left after this state."""

    def step(self, state: ServerState) -> Step:
        """Run the round that follows this state. A private round is charged first."""

    def evaluate(self, model: nn.Module) -> dict[str, float]:
        """Return the model's scores."""


def run_rounds(run: RunStore, stepper: Stepper, model: nn.Module) -> Iterator[Step]:
    """Go on from the run's checkpoint, and yield each round once it is stored.

    After the last round, `model` has its weights.
    """
    state: ServerState = run.checkpoint
    while not stepper.is_done(state):
        with run.room_for_round():  # a round whose result could not be stored must not be charged
            step = stepper.step(state)
        state = step.state
        is_evaluated = step.is_last or state.round % run.settings.training.eval_every == 0
        try:
            if is_evaluated:
                load_arrays(model, state.arrays)
                step = replace(step, scores={**stepper.evaluate(model), **step.scores})
        except Exception:
            _store(run, step, model)  # the round is paid for, so it is kept all the same
            raise
        _store(run, step, model if is_evaluated else None)
        yield step


def _store(run: RunStore, step: Step, model: nn.Module | None) -> None:
    number = {"round": step.state.round}
    spent = {} if step.spent is None else asdict(step.spent)
    run.save_round(step.state, {**number, **spent, **step.constants, **step.scores}, model)
    if step.diagnostics:
        run.save_diagnostics({**number, **step.diagnostics})
