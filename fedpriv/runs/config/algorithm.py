"""The local training, the hooks and the server optimiser that a run's settings ask for."""

from collections.abc import Mapping

from fedpriv.federation.optimizer_choice import choose_optimizer
from fedpriv.federation.optimizers import BUILT_IN, ServerOptimizer
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config.functions import load_function, names_function, short_name
from fedpriv.runs.config.groups import PrivacySettings, TrainingSettings
from fedpriv.training.hooks.spec import Hooks
from fedpriv.training.recipe import Recipe

_SERVER_CONSTANTS = ("server_lr", "server_momentum", "server_beta2", "server_floor")


def recipe_of(training: TrainingSettings, privacy: PrivacySettings) -> Recipe:
    """Return what each sampled user is asked to do."""
    single_step = training.algorithm == "fedsgd"
    return Recipe(
        client_lr=training.client_lr,
        batch_size=None if single_step and training.fedsgd_data == "all" else training.batch_size,
        local_epochs=training.local_epochs,
        single_step=single_step,
        clipping=Clipping(privacy.clip_norm, privacy.clipping),
        clip_every_batch=privacy.clip_every_batch,
        l2_penalty=training.l2_penalty,
    )


def client_functions(training: TrainingSettings) -> dict[str, str]:
    """Return the settings that have users run a researcher's own code, with their values."""
    return {name: value for name, value in _client_hooks(training).items() if names_function(value)}


def hooks_of(training: TrainingSettings) -> Hooks:
    """Return the users' hooks. This imports the code that the settings name."""
    functions = client_functions(training)
    return Hooks(
        names={name: short_name(value) for name, value in _client_hooks(training).items()},
        functions={name: load_function(name, value) for name, value in functions.items()},
    )


def server_optimizer_of(
    training: TrainingSettings, server_lr: float | None = None
) -> ServerOptimizer:
    """Return the server's optimiser, with another learning rate if one is given."""
    choice = training.server_optimizer
    return choose_optimizer(
        load_function("server_optimizer", choice) if names_function(choice) else choice,
        server_lr or training.server_lr,
        training.server_momentum,
        training.server_beta2,
        training.server_floor,
    )


def unused_constants(training: TrainingSettings) -> Mapping[str, str]:
    """Return each constant that goes unread, with the setting that is the cause."""
    built_in = BUILT_IN.get(training.server_optimizer)
    read = () if built_in is None else built_in.settings
    unused = {name: "server_optimizer" for name in _SERVER_CONSTANTS if name not in read}
    if built_in is None:
        unused["public_server_lr"] = "server_optimizer"
    for name in client_functions(training).keys() - {"update_transform"}:
        unused["client_lr"] = unused["personalize_lr"] = name
    return unused


def _client_hooks(training: TrainingSettings) -> dict[str, str]:
    values = {
        "client_optimizer": training.client_optimizer,
        "local_update": training.local_update,
        "update_transform": training.update_transform,
    }
    return {name: value for name, value in values.items() if value and value != "sgd"}
