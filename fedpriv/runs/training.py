"""Setting a run up, and taking it through its rounds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from fedpriv.errors import InputError
from fedpriv.federation.hosted_users import HostedUsers
from fedpriv.federation.launch import Workers
from fedpriv.federation.strategy import DPFedAvg, DPFedSGD
from fedpriv.nextword.task import LstmTask
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config import validate
from fedpriv.runs.constants import resolve_constants
from fedpriv.runs.course import Course
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.own_task import load_task
from fedpriv.runs.preflight import check_training
from fedpriv.runs.progress import Display
from fedpriv.runs.result import Run, finish
from fedpriv.runs.rounds import run_rounds, score_last_round
from fedpriv.runs.scoring import score
from fedpriv.runs.settings import Settings
from fedpriv.runs.state import State, load_state, open_ledger, start_run
from fedpriv.runs.tensorboard import event_log, require_tensorboard
from fedpriv.runs.text import describe_task, text_task
from fedpriv.training.cohort import user_size
from fedpriv.training.recipe import Recipe, Rehearsal, Trainer
from fedpriv.training.task import Task

if TYPE_CHECKING:
    from flwr.serverapp import Grid

_STRATEGY_SETTINGS = {
    *("users", "users_per_round", "clip_norm", "noise_multiplier", "clipping", "estimator"),
    *("weight_cap", "total_weight", "min_total_weight", "delta", "accountant", "seed"),
    *("server_optimizer", "server_lr", "server_momentum", "diagnostics"),
    *("clip_quantile", "clip_count_noise", "sampling"),
}
Nodes = Callable[[Trainer, Rehearsal | None], "Grid"]


def train(
    run: OpenRun,
    task: Task | None,
    data: Sequence[Any],
    nodes: Nodes | None = None,
    display: Display | None = None,
) -> Run:
    """Train `task`, or the next-word model on `data`, on the given nodes or on our own."""
    if run.settings.tensorboard:
        require_tensorboard(run.folder is not None)
    with ExitStack() as stack:
        display = display or stack.enter_context(Display(run.settings.quiet))
        ledger, description = open_ledger(run), ""
        if task is None and run.settings.task is not None:
            task = load_task(run.settings.task)
        if task is None:
            display.stage("Preparing the data")
            task, encoder = text_task(run, data, ledger, display.rows_read)
            description = describe_task(task, encoder, run.settings)
        elif not isinstance(task, Task):
            raise InputError(f"The task is a {type(task).__name__}; build a fedpriv.Task.")

        display.stage("Planning")
        state, recipe = load_state(run, task, ledger), _recipe(run.settings)
        trainer = task.trainer(state.model, run.settings.backend, run.settings.device)
        population, size = len(task.data), partial(user_size, trainer)
        rehearse = None
        if not isinstance(task, LstmTask):
            rehearse = check_training(trainer, state.model, population, recipe)
            if run.started is None:
                run.manifest.initial_metrics = score(task, state.model)
        resolved = run.manifest.resolved or resolve_constants(
            run.settings, population, map(size, range(population)), ledger.schedule()
        )
        settings = validate(run.settings.model_dump() | resolved)
        strategy = (DPFedSGD if settings.algorithm == "fedsgd" else DPFedAvg)(
            ledger=ledger,
            **settings.model_dump(include=_STRATEGY_SETTINGS),
            _population=HostedUsers(population, size, recipe, description),
            _run=run.manifest.id,
        )
        course = Course(settings, strategy, state.charged_rounds(run.manifest.id))
        done, last = state.checkpoint.round, _last_round(settings, state, run.manifest.id)
        display.say(
            f"{settings.users:,} users, {settings.users_per_round:,g} a round, noise multiplier "
            f"{settings.noise_multiplier:g}, {trainer.backend} backend; "
            f"round {last} will end at {course.expect(last - done)}"
        )

        display.stage("Starting workers")
        workers = Workers(
            0 if last == done else settings.workers, settings.device, settings.ray_address
        )
        grid = (nodes or stack.enter_context(workers).grid)(trainer, rehearse)
        if run.started is None:
            start_run(run, state, resolved)
        log = None
        if settings.tensorboard and run.folder is not None:
            log = stack.enter_context(event_log(run.folder, state.history))
        display.begin(done, last)
        scores = score_last_round(run, task, state) if done == last else {}
        for spent, scores in run_rounds(run, course, grid, task, state, last):
            display.round_done(state.checkpoint.round, spent, scores)
            if log is not None:
                log(state.history[-1])
    return finish(run, settings, state, scores, trainer.backend)


def _recipe(settings: Settings) -> Recipe:
    single_step = settings.algorithm == "fedsgd"
    return Recipe(
        client_lr=settings.client_lr,
        batch_size=None if single_step and settings.fedsgd_data == "all" else settings.batch_size,
        local_epochs=settings.local_epochs,
        single_step=single_step,
        clipping=Clipping(settings.clip_norm, settings.clipping),
        clip_every_batch=settings.clip_every_batch,
        l2_penalty=settings.l2_penalty,
    )


def _last_round(settings: Settings, state: State, run_id: str) -> int:
    """Return where to stop. A budget pays for `rounds` charges, those lost in a crash included."""
    if settings.epsilon is None:
        return settings.rounds
    return state.checkpoint.round + max(settings.rounds - state.charged_rounds(run_id), 0)
