"""Settings that are each valid, but not together, or that no machine could follow."""

from itertools import pairwise

from fedpriv.errors import InputError
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.round import require_accountable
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
    _refuse_excess(settings)
    noises = [phase.noise_multiplier for phase in settings.schedule]
    if any([settings.epsilon, settings.noise_multiplier, settings.noise_std, *noises]):
        require_accountable(settings.sampling, settings.estimator, settings.clipping)
    adaptive = settings.clipping == "adaptive"
    starts = [phase.round for phase in settings.schedule]
    ftrl = settings.mechanism == "ftrl"
    unlike_ftrl = {
        "adaptive `clipping`": adaptive,
        "another `estimator`": settings.estimator != "fixed",
        "`sampling`": settings.sampling != "poisson",
        "`schedule`": settings.schedule,
        "`projected_users`": settings.projected_users,
        "`basis_noise` full": settings.basis_noise == "full",
    }
    conflicts = {
        **{
            f"`mechanism` ftrl does not work with {name}; leave that out.": ftrl and bool(used)
            for name, used in unlike_ftrl.items()
        },
        "`min_separation` and `max_participations` need `mechanism` ftrl.": (
            not ftrl and bool(settings.min_separation or settings.max_participations)
        ),
        "`held_out` and `validation` leave no user to train; keep their sum below 1.": (
            settings.held_out + settings.validation >= 1
        ),
        "`public_users` reach into the held-out or validation users; lower their share.": (
            settings.held_out + settings.validation + settings.public_users > 1
        ),
        "Give `public_data` or `public_users`; to use both, pretrain on one and give `init`.": (
            bool(settings.public_data and settings.public_users) and settings.init is None
        ),
        "`basis_rank` and `basis_noise` need a `basis`.": (
            settings.basis is None and bool(settings.basis_rank or settings.basis_noise == "full")
        ),
        "`score_on` validation needs such users; give `validation`, such as 0.1.": (
            settings.score_on == "validation" and not settings.validation
        ),
        "`ledger_cap` needs the `ledger` to create, and the `delta` at which it holds.": (
            settings.ledger_cap is not None and None in (settings.ledger, settings.delta)
        ),
        "`init_round` picks a snapshot of another run; name that run with `init`.": (
            settings.init_round is not None and settings.init is None
        ),
        "`projected_users_per_round` needs at least as many `projected_users`.": (
            (settings.projected_users_per_round or 0) > (settings.projected_users or 0)
        ),
        f"`clipping` {settings.clipping} needs whole updates; leave out `clip_every_batch`.": (
            settings.clipping in ("adaptive", "none") and settings.clip_every_batch
        ),
        "Under adaptive `clipping` the noise follows the bound; leave out `noise_std`.": (
            adaptive and bool(settings.noise_std)
        ),
        "Adaptive `clipping` sets the bound itself; leave clip_norm out of `schedule`.": (
            adaptive and any(phase.clip_norm for phase in settings.schedule)
        ),
        f"`schedule` has the rounds {starts}; give each once, in order, and within `rounds`.": any(
            first >= second for first, second in pairwise([*starts, settings.rounds + 1])
        ),
    }
    for message in filter(conflicts.get, conflicts):
        raise InputError(message)
    return settings


def _refuse_excess(settings: Settings) -> None:
    for name, most in _LIMITS.items():
        if (value := getattr(settings, name) or 0) > most:
            raise InputError(f"`{name}` is {value:,}, and the limit is {most:,}; lower it.")
    # The words are not known yet, so this is the least that the model can be.
    sizes = {"embedding": settings.embedding_size, "state": settings.state_size}
    ModelShape(vocabulary=1, unroll=1, input_scale=1, **sizes).require_trainable()
