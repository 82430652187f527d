"""Settings that are each valid, but not together, or that no machine could follow."""

from itertools import pairwise

from fedpriv.errors import InputError
from fedpriv.privacy.parameters import require_accountable, require_fixed_denominator
from fedpriv.privacy.registry import mechanism_named, require_helper_mechanism
from fedpriv.runs.config.constants import mechanism_options
from fedpriv.runs.config.groups import (
    HoldoutSettings,
    PrivacySettings,
    PublicSettings,
    TrainingSettings,
)
from fedpriv.runs.config.settings import Settings

_LIMITS = {
    "local_epochs": 10_000,
    "unroll": 16_384,
    "lora_rank": 4096,
    "workers": 10_000,
    **dict.fromkeys(("batch_size", "tokens_per_user", "min_tokens", "eval_tokens"), 10**15),
    **dict.fromkeys(("min_separation", "max_participations"), 10**15),
}


def refuse_conflicts(settings: Settings) -> Settings:
    """Return the settings, unless some contradict each other or pass a limit."""
    _check_limits(settings)
    _check_mechanism(settings)
    _check_local_update(settings.training)
    _check_privacy(settings.privacy, settings.training.rounds)
    _check_users(settings.holdout, settings.public)
    _check_teacher(settings)
    public, start = settings.public, settings.start
    if public.public_data and public.public_users and start.init is None:
        raise InputError(
            "Give `public_data` or `public_users`; to use both, pretrain on one and give `init`."
        )
    if public.basis is None and (public.basis_rank or public.basis_noise == "full"):
        raise InputError("`basis_rank` and `basis_noise` need a `basis`.")
    if start.init_round is not None and start.init is None:
        raise InputError("`init_round` picks a snapshot of another run; name that run with `init`.")
    return settings


def _check_limits(settings: Settings) -> None:
    for name, value in settings.flat(_LIMITS).items():
        if value is not None and value > _LIMITS[name]:
            raise InputError(
                f"`{name}` is {value:,}, and the limit is {_LIMITS[name]:,}; lower it."
            )


def _check_teacher(settings: Settings) -> None:
    teacher = settings.teacher
    if teacher.teacher is None:
        if teacher.teacher_prompts or teacher.teacher_words:
            raise InputError("`teacher_prompts` and `teacher_words` need a `teacher`.")
        return
    for name, value in settings.flat({"data", "public_data", "public_users"}).items():
        if value:
            raise InputError(
                f"`teacher` writes the text to train on, so leave out `{name}`. To use both, "
                "pretrain on one and give that folder as `init`."
            )
    if settings.text.language != "en" and teacher.teacher_prompts is None:
        raise InputError("The built-in prompts are English; give `teacher_prompts` in `language`.")


def _check_local_update(training: TrainingSettings) -> None:
    if training.local_update is None:
        return
    rivals = {
        "client_optimizer": training.client_optimizer != "sgd",
        "l2_penalty": training.l2_penalty,
    }
    for name, is_set in rivals.items():
        if is_set:
            raise InputError(
                f"`local_update` does all of a user's training, so `{name}` would have no effect. "
                "Leave one of them out."
            )


def _check_mechanism(settings: Settings) -> None:
    privacy = settings.privacy
    scheduled = [phase.noise_multiplier for phase in privacy.schedule]
    if any([privacy.epsilon, privacy.noise_multiplier, privacy.noise_std, *scheduled]):
        require_accountable(privacy.sampling, privacy.estimator, privacy.clipping)
        if privacy.noise == "exact":
            require_fixed_denominator(privacy.estimator)
    mechanism_options(privacy)
    if privacy.helper:
        require_helper_mechanism(privacy.mechanism)
    if mechanism_named(privacy.mechanism).independent_rounds:
        return
    needs_independent_rounds = {
        "adaptive `clipping`": privacy.clipping == "adaptive",
        "another `estimator`": privacy.estimator != "fixed",
        "`sampling`": privacy.sampling != "poisson",
        "exact `noise`": privacy.noise == "exact",
        "`schedule`": bool(privacy.schedule),
        "`basis_noise` full": settings.public.basis_noise == "full",
    }
    if privacy.projected_users is not None and privacy.projected_users_per_round is None:
        raise InputError(
            f"With `mechanism` {privacy.mechanism}, `projected_users` needs "
            "`projected_users_per_round` too, since the noise is fitted to that run."
        )
    for feature, is_used in needs_independent_rounds.items():
        if is_used:
            raise InputError(
                f"`mechanism` {privacy.mechanism} does not work with {feature}; leave that out."
            )


def _check_privacy(privacy: PrivacySettings, rounds: int) -> None:
    if privacy.ledger_cap is not None and None in (privacy.ledger, privacy.delta):
        raise InputError(
            "`ledger_cap` needs the `ledger` to create, and the `delta` at which it holds."
        )
    if (privacy.projected_users_per_round or 0) > (privacy.projected_users or 0):
        raise InputError("`projected_users_per_round` needs at least as many `projected_users`.")
    if privacy.clipping in ("adaptive", "none") and privacy.clip_every_batch:
        raise InputError(
            f"`clipping` {privacy.clipping} needs whole updates; leave out `clip_every_batch`."
        )
    if privacy.clipping == "adaptive" and privacy.noise_std:
        raise InputError(
            "Under adaptive `clipping` the noise follows the bound; leave out `noise_std`."
        )
    if privacy.clipping == "adaptive" and any(phase.clip_norm for phase in privacy.schedule):
        raise InputError(
            "Adaptive `clipping` sets the bound itself; leave clip_norm out of `schedule`."
        )
    starts = [phase.round for phase in privacy.schedule]
    if any(first >= second for first, second in pairwise([*starts, rounds + 1])):
        raise InputError(
            f"`schedule` has the rounds {starts}; give each once, in order, and within `rounds`."
        )


def _check_users(holdout: HoldoutSettings, public: PublicSettings) -> None:
    scored = holdout.held_out + holdout.validation
    if scored >= 1:
        raise InputError(
            "`held_out` and `validation` leave no user to train; keep their sum below 1."
        )
    if scored + public.public_users > 1:
        raise InputError(
            "`public_users` reach into the held-out or validation users; lower their share."
        )
    if holdout.personalize_lr and not holdout.personalize_epochs:
        raise InputError("`personalize_lr` needs `personalize_epochs`, such as 1.")
