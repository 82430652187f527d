"""Setting a run up, and taking it through its rounds."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from fedpriv.accounting.accountants import Costs
from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.federation.ftrl import DPFTRL
from fedpriv.federation.strategy import DPFedAvg, DPFedSGD
from fedpriv.federation.workers.launch import Workers
from fedpriv.nextword.task import LstmTask
from fedpriv.privacy.blt import History, Limits
from fedpriv.runs.config.constants import require_same_population, resolve_constants
from fedpriv.runs.config.layers import validate
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.engine.private_rounds import run_rounds, score_last_round
from fedpriv.runs.engine.round_schedule import RoundSchedule
from fedpriv.runs.engine.scoring import trial_score
from fedpriv.runs.engine.simulated import Placement, Site, simulated
from fedpriv.runs.opening import OpenRun
from fedpriv.runs.output.cautions import warn_before_charging
from fedpriv.runs.output.progress import Display
from fedpriv.runs.output.summary import Run, finish
from fedpriv.runs.output.tensorboard import event_log, require_tensorboard
from fedpriv.runs.public.postprocessing import PublicPostprocessing
from fedpriv.runs.public.use import PublicUse
from fedpriv.runs.store.restore import State, load_state, open_ledger, start_run
from fedpriv.runs.store.scope import scope_of
from fedpriv.runs.store.secrets import HistoryFile
from fedpriv.runs.tasks.text.data import open_sides
from fedpriv.training.task import Task
from fedpriv.training.trial import require_finite

_STRATEGY_SETTINGS = {
    *("users", "users_per_round", "clip_norm", "noise_multiplier", "clipping", "estimator"),
    *("weight_cap", "total_weight", "min_total_weight", "delta", "accountant", "seed"),
    *("server_optimizer", "server_lr", "server_momentum", "diagnostics"),
    *("clip_quantile", "clip_count_noise", "sampling"),
}


@dataclass(frozen=True, kw_only=True)
class _Setup:
    """A run that is ready for its rounds."""

    settings: Settings  # with the constants in `resolved`
    resolved: dict[str, Any]
    task: Task
    state: State
    public: PublicUse
    site: Site
    secrets: HistoryFile
    course: RoundSchedule


def train(
    run: OpenRun,
    task: Task | None,
    data: Sequence[Any],
    place: Placement | None = None,
    display: Display | None = None,
    workers: Workers | None = None,
) -> Run:
    """Train `task`, or the next-word model on `data`; by default on workers of our own.

    If `place` puts the private users elsewhere, public ones train in this process.
    """
    given = run.settings
    if given.tensorboard:
        require_tensorboard(run.folder is not None)
    if run.manifest.on_devices and place is None and not run.finished:
        raise InputError("This run is on devices; continue it with 'fedpriv deploy run'.")
    with ExitStack() as stack:
        display = display or stack.enter_context(Display(given.quiet))
        if workers is None:
            count = given.workers if place is None else 0
            workers = stack.enter_context(Workers(count, given.device, given.ray_address))
        setup = _set_up(run, task, data, place or simulated(workers), display)
        run.store_new_paths()
        settings, state, course = setup.settings, setup.state, setup.course
        done = state.checkpoint.round
        last = done if run.finished else done + course.rounds_left(done)
        state.ledger.require_room(course.costs(last - done))
        if run.reverted:
            display.say(
                f"Warning: the run that this starts from had other values for "
                f"{', '.join(run.reverted)}. To keep them, start from its config.toml."
            )
        display.say(
            f"{settings.users:,} users, {settings.users_per_round:,g} a round, noise multiplier "
            f"{settings.noise_multiplier:g}, {setup.site.backend} backend; "
            f"round {last} will end at {course.expect(last - done)}"
        )
        if done == last:
            scores = score_last_round(run, setup.task, state)
        else:
            if run.started is None:
                setup.public.prepare(workers, display)
                is_new = isinstance(setup.task, LstmTask) and "public" not in run.manifest.caveats
                if not is_new and run.manifest.initial_metrics is None:
                    run.manifest.initial_metrics = trial_score(setup.task, state.model)
            elif run.manifest.own_task:
                trial_score(setup.task, state.model)
            scores = _advance(run, setup, last, display)
    if settings.mechanism == "ftrl":
        setup.secrets.delete()
    backend = "devices" if run.manifest.on_devices else setup.site.backend
    return finish(run, settings, state, scores, backend)


def planned_costs(run: OpenRun, display: Display, workers: Workers) -> Costs:
    """Return what a new run's rounds would be charged, refusing the same settings as `train`."""
    setup = _set_up(run, None, run.settings.data, simulated(workers), display)
    return setup.course.costs(setup.settings.rounds)


def _set_up(
    run: OpenRun, task: Task | None, data: Sequence[Any], place: Placement, display: Display
) -> _Setup:
    given, ledger = run.settings, open_ledger(run)
    if not run.finished:
        warn_before_charging(run)
    sides = open_sides(run, task, data, ledger, display)
    task = sides.private()

    display.stage("Planning")
    state = load_state(run, task, ledger)
    public = PublicUse(run, sides, state)
    site = place(given, task, state.model, sides.encoder)
    private = sides.private_keys if site.keys is None else site.keys
    guidance = None if run.finished else public.admit(private)
    resolved = run.manifest.resolved or resolve_constants(
        given, site.users, site.sizes, ledger.schedule()
    )
    settings = validate(given.model_dump() | resolved)
    if run.started is not None and not run.manifest.on_devices:
        require_same_population(given, resolved, site.users)
    secrets = HistoryFile(site.secrets, run.manifest.id)
    strategy = _strategy(run, settings, ledger, site, secrets, guidance)
    return _Setup(
        settings=settings,
        resolved=resolved,
        task=task,
        state=state,
        public=public,
        site=site,
        secrets=secrets,
        course=RoundSchedule(settings, strategy, state.charged_rounds(run.manifest.id)),
    )


def _strategy(
    run: OpenRun,
    settings: Settings,
    ledger: Ledger,
    site: Site,
    secrets: HistoryFile,
    guidance: PublicPostprocessing | None,
) -> DPFedAvg:
    arguments = settings.model_dump(include=_STRATEGY_SETTINGS)
    arguments |= {"ledger": ledger, "_population": site.population, "_run": run.manifest.id}
    arguments |= {"_observer": site.observer, "_postprocess": guidance}
    arguments["_scope"] = scope_of(run.manifest, diagnostics=settings.diagnostics)
    if run.manifest.on_devices:
        arguments["seed"] = None  # on devices a seed sets the first model, and never the noise
    if settings.mechanism == "poisson":
        return (DPFedSGD if settings.algorithm == "fedsgd" else DPFedAvg)(**arguments)
    limits = Limits(**settings.model_dump(include={"min_separation", "max_participations"}))
    if run.folder is None:
        history = History(id=run.manifest.id)
        return DPFTRL(limits=limits, history=history, store=lambda _: None, **arguments)
    return DPFTRL(limits=limits, history=secrets.load(ledger), store=secrets.save, **arguments)


def _advance(run: OpenRun, setup: _Setup, last: int, display: Display) -> dict[str, float]:
    """Run the rounds up to `last`, and return its scores."""
    display.stage("Connecting")
    state, grid, scores = setup.state, setup.site.connect(), dict[str, float]()
    if run.started is None:
        start_run(run, state, setup.resolved)
    display.begin(state.checkpoint.round, last)
    _require_worth_charging(setup, last)
    with event_log(run.folder if run.settings.tensorboard else None, state.history) as log:
        rounds = run_rounds(run, setup.course, grid, setup.task, state, setup.secrets, last)
        for spent, scores in rounds:
            display.round_done(state.checkpoint.round, spent, scores)
            log(state.history[-1])
            _require_worth_charging(setup, last)
    return scores


def _require_worth_charging(setup: _Setup, last: int) -> None:
    """Stop a private run that has diverged. An audit goes on, since that is one of its findings."""
    latest, is_audit = setup.state.checkpoint, setup.site.observer is not None
    if latest.round < last and setup.settings.noise_multiplier and not is_audit:
        require_finite(latest.arrays, latest.round)
