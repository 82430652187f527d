"""`fedpriv analyze curvature`: the estimates, what they predict for a planned run, and advice."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import stats

from fedpriv.accounting.accountants import account
from fedpriv.analysis.forecast import Rounds, best_of
from fedpriv.analysis.hessian import Curvature, measure
from fedpriv.analysis.subject import Subject
from fedpriv.errors import InputError
from fedpriv.privacy.estimators import ExactAverage, choose_estimator
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.config.algorithm import recipe_of
from fedpriv.runs.config.constants import Constants, resolve_constants
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.layers import overlay
from fedpriv.runs.config.settings import FIELDS, Settings, names_with
from fedpriv.runs.output.progress import Display

_ASSUMED_USERS = 1000
_IDEAL: dict[str, Any] = {  # what the formulas take a run to be
    "mechanism": PoissonSampling.name,
    **dict.fromkeys(names_with(Trait.OF_MECHANISM)),
    "schedule": [],
    **dict.fromkeys(("weight_cap", "total_weight", "min_total_weight", "projected_users")),
}
_SYMBOLS = {
    "gradient_square": "‖G‖²",
    "gradient_curvature": "GᵀHG",
    "hessian_trace": "tr(H)",
    "variance_curvature": "tr(HΣ)",
}


def analyze_curvature(
    subject: Subject, changes: Mapping[str, Any], sample: int, seed: int | None, display: Display
) -> dict[str, Any]:
    """Return the findings for the run's own private settings, with these `changes`."""
    settings, constants = _planned(subject, changes)
    privacy, public_cohort = settings.privacy, settings.public.public_users_per_round
    recipe = recipe_of(settings.training, privacy)
    display.stage("Measuring the curvature")
    rng, task = np.random.default_rng(seed), subject.users.one_each()
    found = measure(task, subject.model, recipe, sample, rng, display.counted("User"))
    run, delta = _rounds(settings, constants, found), constants.delta
    epsilon = account(run.cost(run.noise_multiplier), delta, privacy.accountant).epsilon
    display.stage("Trying other cohorts")
    others = run.alternatives(delta, privacy.accountant) if epsilon < math.inf else ()
    facts = findings(found, run, others, public_cohort)
    facts["planned"] = asdict(run) | {"epsilon": epsilon, "delta": delta}
    facts["planned"] |= settings.flat({"clip_norm", "public_users_per_round"})
    del facts["planned"]["sensitivity"]
    notes = [*_notes(subject, settings, changes), *subject.notes]
    facts["advice"] = list(_advice(facts, settings, len(task.data)))
    return facts | {"nonprivate": subject.nonprivate, "notes": notes}


def findings(
    found: Curvature, run: Rounds, others: Iterable[Rounds], public_cohort: int
) -> dict[str, Any]:
    """Return the terms, and each prediction whose terms are positive with 95% confidence."""
    terms, width = found.terms, float(stats.t.ppf(0.975, len(found.replicates) - 1))
    errors = {name: found.error(attrgetter(name)) for name in asdict(terms)}
    noisy = [name for name in _SYMBOLS if not getattr(terms, name) > width * errors[name]]
    facts: dict[str, Any] = {
        **asdict(terms),
        "decelerator": run.decelerator(terms),
        "standard_errors": errors | {"decelerator": found.error(run.decelerator)},
        "sampled_users": found.users,
        "too_noisy": noisy,
        **dict.fromkeys(("improvement", "improvement_without_privacy", "optimal_server_lr")),
        **dict.fromkeys(("optimal_users_per_round", "optimal_users_per_round_range")),
        **dict.fromkeys(("optimal_rounds", "optimal_users_per_round_at_this_noise")),
        "optimal_public_weight": None,
    }
    noiseless = replace(run, noise_multiplier=0.0)
    if not {"hessian_trace", "variance_curvature"} & set(noisy):
        if run.variance(terms) >= 0:
            facts["optimal_public_weight"] = run.best_public_weight(terms, public_cohort)
        if "gradient_square" not in noisy and noiseless.curvature(terms) > 0:
            facts["improvement"] = run.improvement(terms)
            facts["improvement_without_privacy"] = noiseless.improvement(terms)
            facts["optimal_server_lr"] = run.best_step(terms) / found.update_scale
    if "hessian_trace" not in noisy and (others := list(others)):
        # The flatter the loss along G, the larger the best cohort. So one end is known even if
        # GᵀHG may be zero.
        spread = width * errors["gradient_curvature"]
        ends = (terms.gradient_curvature + spread, terms.gradient_curvature - spread)
        facts["optimal_users_per_round_range"] = [
            best_of(others, replace(terms, gradient_curvature=end)).users_per_round
            if end > 0
            else None
            for end in ends
        ]
        if "gradient_curvature" not in noisy:
            best = best_of(others, terms)
            facts["optimal_users_per_round"], facts["optimal_rounds"] = (
                best.users_per_round,
                best.rounds,
            )
            facts["optimal_users_per_round_at_this_noise"] = run.best_cohort_at_this_noise(terms)
    return facts


def _planned(subject: Subject, changes: Mapping[str, Any]) -> tuple[Settings, Constants]:
    """Return the private run to advise on: the subject's own, with the changes."""
    stored = subject.manifest.settings
    kept = {name: v for name, v in (subject.manifest.resolved or {}).items() if name in FIELDS}
    if not _is_sampled(subject.settings):
        kept.pop("noise_multiplier", None)  # which means something else there
    if changes.keys() & {"users_per_round", "rounds", "delta"} and stored["epsilon"]:
        kept.pop("noise_multiplier", None)  # the budget stays, and the noise follows it
    if "users" in changes:
        kept = {}  # all of it followed from the run's own population
    settings = Settings.from_flat(overlay(overlay(stored, kept), changes) | _IDEAL)
    privacy = settings.privacy
    if privacy.clipping == "none" and (privacy.epsilon or privacy.noise_multiplier):
        settings = settings.changed(clipping="flat")
    if settings.training.client_lr == 0:
        raise InputError("`client_lr` is 0, so no user moves the model; give a rate.")
    users = privacy.users or subject.private_users or _ASSUMED_USERS
    return settings, resolve_constants(settings, users, (), {})


def _is_sampled(settings: Settings) -> bool:
    return mechanism_named(settings.privacy.mechanism).independent_rounds


def _rounds(settings: Settings, constants: Constants, found: Curvature) -> Rounds:
    users, cohort = constants.users, constants.users_per_round
    estimator = choose_estimator(settings.privacy.estimator, users, None)
    bound = settings.privacy.clip_norm
    if not isinstance(estimator, ExactAverage):
        bound = cohort * estimator.sensitivity(cohort / users, bound)
    return Rounds(
        users=users,
        users_per_round=cohort,
        rounds=settings.training.rounds,
        noise_multiplier=constants.noise_multiplier,
        sensitivity=bound / found.update_scale,
    )


def _advice(facts: Mapping[str, Any], settings: Settings, available: int) -> Iterator[str]:
    if facts["too_noisy"]:
        names = " and ".join(_SYMBOLS[name] for name in facts["too_noisy"])
        more = "Raise --sample" if available > facts["sampled_users"] else "Give more public users"
        yield (
            f"Too noisy: {names} may be zero or negative, so the advice that hangs on that is left "
            f"out. {more}."
        )
    if facts["planned"]["epsilon"] == math.inf:
        yield "The run has no noise; give --epsilon to plan a private one."
    elif facts["improvement"] is not None:
        kept = facts["improvement"] / facts["improvement_without_privacy"]
        if kept > 0.8:
            verdict = "Noise is no obstacle yet, but its share grows as the model learns."
        elif kept < 0.5:
            verdict = "Noise is the obstacle: use more public data, fewer parameters or more users."
        else:
            verdict = "Noise and sampling matter about equally."
        yield f"A private round gains {kept:.0%} of what it would without noise. {verdict}"
    least, most = facts["optimal_users_per_round_range"] or (None, None)
    if least is not None and most is None:
        yield f"At this ε and computation, give --users-per-round {least} or more."
    if most is not None:
        yield (
            f"At this ε and computation, try --users-per-round {facts['optimal_users_per_round']} "
            f"--rounds {facts['optimal_rounds']}; cohorts from {least} to {most} fit the estimates."
        )
    if facts["optimal_server_lr"] is not None and settings.training.server_optimizer == "plain":
        yield f"With the planned cohort, --server-lr {facts['optimal_server_lr']:.2g} gains most."
    if facts["optimal_public_weight"] is not None:
        yield (
            f"To mix in {settings.public.public_users_per_round} public users a round, try "
            f"--public-weight {facts['optimal_public_weight']:.2f}, or less if they are few or "
            "unlike the private ones."
        )
        if settings.training.server_optimizer == "adam":
            yield "Under Adam, a far higher weight has done better, and pretraining better still."
    if facts["clipping_cosine"] + 2 * facts["standard_errors"]["clipping_cosine"] < 0.9:
        yield "Clipping turns the mean update aside; try a larger --clip-norm."


def _notes(subject: Subject, settings: Settings, changes: Mapping[str, Any]) -> Iterator[str]:
    if subject.private_users is None and "users" not in changes:
        yield f"The private run is assumed to have {_ASSUMED_USERS:,} users; give --users."
    yield "The predictions hold near this model, and if the private users resemble these."
    training = settings.training
    is_plain_sgd = training.algorithm == "fedsgd" and training.server_optimizer == "plain"
    if not (is_plain_sgd and _is_sampled(subject.settings)):
        yield "They are derived for FedSGD with sampling and a plain server, so are rough here."
    yield "An untrained model favours far smaller cohorts than a whole run does."
