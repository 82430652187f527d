"""A private run from end to end. docs/architecture.md follows it."""

from contextlib import ExitStack

from fedpriv.errors import InputError
from fedpriv.federation.state import ServerState
from fedpriv.federation.workers.launch import Workers
from fedpriv.privacy.release import Costs
from fedpriv.runs.config.algorithm import hooks_of, server_optimizer_of
from fedpriv.runs.config.constants import (
    Constants,
    for_devices,
    require_same_population,
    resolve_constants,
)
from fedpriv.runs.engine.loop import run_rounds
from fedpriv.runs.engine.private_rounds import PrivateRounds, PrivateSetup
from fedpriv.runs.engine.round_schedule import RoundSchedule
from fedpriv.runs.engine.runtime import Runtime, Workload
from fedpriv.runs.engine.scoring import score, trial_score
from fedpriv.runs.engine.simulated import Simulation, workers_for
from fedpriv.runs.output.cautions import warn_before_charging
from fedpriv.runs.output.per_user import measure_users, personalized_scores
from fedpriv.runs.output.progress import Display
from fedpriv.runs.output.summary import Run, finish
from fedpriv.runs.output.tensorboard import event_log, require_tensorboard
from fedpriv.runs.public.use import PublicUse
from fedpriv.runs.store.first_state import starting_point
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.tasks.family import Inputs, TaskData
from fedpriv.runs.tasks.registry import family_of

_NO_INPUTS = Inputs()


def train(
    run: RunStore,
    inputs: Inputs = _NO_INPUTS,
    runtime: Runtime | None = None,
    display: Display | None = None,
    workers: Workers | None = None,
) -> Run:
    """Take a run through the rounds that it has left; by default, simulated on its own workers.

    If `runtime` has the private users elsewhere, public ones train in this process.
    """
    running = run.settings.running
    if running.tensorboard:
        require_tensorboard(run.folder is not None)
    if run.manifest.on_devices and runtime is None and run.status is not Status.FINISHED:
        raise InputError("This run is on devices; continue it with 'fedpriv deploy run'.")
    with ExitStack() as stack:
        display = display or stack.enter_context(Display(running.quiet))
        if workers is None:
            workers = stack.enter_context(workers_for(running) if runtime is None else Workers(0))
        setup, state, public, data = set_up(run, inputs, runtime or Simulation(workers), display)
        run.keep_new_paths()
        run.ledger.require_room(setup.schedule.costs(setup.schedule.rounds_left))
        _announce(setup, display)
        if setup.schedule.rounds_left == 0:  # it has finished, or a crash took its last round
            scores = score(setup.task, setup.model, running.device)
            run.save_late_scores(scores)
        else:
            state = public.pretrain(state, workers, display)
            _try_evaluation(setup)
            scores = _private_rounds(setup, state, display)
        display.stage("Scoring each user")
        per_user = measure_users(setup.task, setup.model, run.settings, run.folder)
        if personalized := personalized_scores(per_user):
            run.save_late_scores(personalized)
    setup.secrets.delete()
    backend = "devices" if run.manifest.on_devices else setup.clients.backend
    return finish(run, setup.model, scores | personalized, per_user, backend, data.model_files())


def planned_costs(
    run: RunStore, inputs: Inputs, display: Display, workers: Workers
) -> tuple[Costs, Constants]:
    """Return what a new run's rounds would cost, and its constants. It refuses as `train` does."""
    setup, *_ = set_up(run, inputs, Simulation(workers), display)
    return setup.schedule.costs(run.settings.training.rounds), setup.constants


def set_up(
    run: RunStore, inputs: Inputs, runtime: Runtime, display: Display
) -> tuple[PrivateSetup, ServerState, PublicUse, TaskData]:
    """Read the data, build the model, try the users and fix the constants."""
    ledger, is_finished = run.ledger, run.status is Status.FINISHED
    if not is_finished:
        warn_before_charging(run)
    # Before the data are read, since that may charge for a private vocabulary.
    hooks, optimizer = hooks_of(run.settings.training), server_optimizer_of(run.settings.training)
    display.stage("Preparing the data")
    data = family_of(run.manifest).open_data(run, inputs, display.rows_read)
    task = data.private_task()

    display.stage("Planning")
    model, state = starting_point(run, task)
    if not is_finished:
        optimizer.check(state.arrays, state.optimizer)
    public = PublicUse(run, data, model)
    clients = runtime.prepare(
        Workload(
            settings=run.settings,
            task=task,
            model=model,
            hooks=hooks,
            data=data,
            has_rounds_left=not is_finished,
        )
    )
    private_keys = data.private_keys if clients.keys is None else clients.keys
    postprocessing = None if is_finished else public.check_and_record(private_keys, state)
    if run.status is Status.NEW:
        sizes = clients.user_sizes()
        constants = resolve_constants(run.settings, clients.users, sizes, ledger.costs())
        if run.manifest.on_devices:
            constants = for_devices(constants, run.settings.privacy)
    else:
        constants = run.manifest.constants
        if not run.manifest.on_devices:
            require_same_population(run.settings, constants, clients.users)
    constants.mechanism.require_model_fits(state.coordinates)
    secrets = run.secret_store(constants.mechanism, clients.secrets_folder, clients.order_digest)
    if not is_finished:
        clients.require_all_charged(run.charged_steps())
        if not clients.can_continue(secrets.current):
            secrets.begin_anew()
    setup = PrivateSetup(
        run=run,
        constants=constants,
        task=task,
        model=model,
        clients=clients,
        secrets=secrets,
        schedule=RoundSchedule(run, constants, state.round, secrets),
        optimizer=optimizer,
        postprocessing=postprocessing,
    )
    return setup, state, public, data


def _announce(setup: PrivateSetup, display: Display) -> None:
    constants, schedule = setup.constants, setup.schedule
    if setup.run.reverted_settings:
        display.say(
            "Warning: the run that this starts from had other values for "
            f"{', '.join(setup.run.reverted_settings)}. To keep them, start from its config.toml."
        )
    if schedule.rounds_left and schedule.last_round < setup.run.settings.training.rounds:
        display.say(f"Interrupted rounds stay charged, so it ends at round {schedule.last_round}.")
    expected = schedule.total.expect(schedule.costs(schedule.rounds_left))
    display.say(
        f"{constants.users:,} users, {constants.users_per_round:,g} a round, noise multiplier "
        f"{constants.noise_multiplier:g}, {setup.clients.backend} backend; "
        f"round {schedule.last_round} will end at {expected}"
    )


def _try_evaluation(setup: PrivateSetup) -> None:
    """Evaluate before the first charge, which shows a broken evaluation and the starting score."""
    run, device = setup.run, setup.run.settings.running.device
    if run.settings.holdout.personalize_epochs and not (
        setup.task.held_out and setup.task.held_out.users
    ):
        raise InputError(
            "`personalize_epochs` needs users to score on; raise `held_out`, or if the test data "
            "have no user ids, give some that do."
        )
    if run.status is not Status.NEW:
        if not setup.task.is_built_in:
            trial_score(setup.task, setup.model, device)
        return
    has_learnt = "public" in run.manifest.caveats or run.settings.start.init is not None
    if run.manifest.initial_metrics is None and (has_learnt or not setup.task.starts_untrained):
        run.record(initial_metrics=trial_score(setup.task, setup.model, device))


def _private_rounds(setup: PrivateSetup, state: ServerState, display: Display) -> dict[str, float]:
    """Run and show the rounds, and return the last one's scores."""
    run, scores = setup.run, dict[str, float]()
    display.stage("Connecting")
    rounds = PrivateRounds(setup)
    if run.status is Status.NEW:
        run.start(setup.model, state, setup.constants.flat())
    display.begin(state.round, setup.schedule.last_round)
    with event_log(run.folder if run.settings.running.tensorboard else None, run.history) as log:
        for step in run_rounds(run, rounds, setup.model):
            scores = dict(step.scores)
            display.round_done(step.state.round, step.spent, scores, step.remark)
            log(run.history[-1])
    setup.clients.offer(run.checkpoint.arrays)
    return scores
