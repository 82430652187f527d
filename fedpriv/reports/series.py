"""Runs that differ only in their randomness, which a figure draws as one line."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.accounting.accountants import format_epsilon
from fedpriv.reports.findings.intervals import Estimate, Sample
from fedpriv.reports.runs import StoredRun
from fedpriv.runs.tasks.family import Metric
from fedpriv.runs.tasks.registry import metric_named

_LIMITS = {"zero_out": "zero-out", "partition": "made-up users"}  # caveats that stand beside ε


@dataclass(frozen=True, kw_only=True)
class Series:
    """One variant of the settings at one level of privacy, with a run for each seed."""

    variant: str
    level: str = ""  # such as "ε = 4", if the variant ran at several
    runs: dict[int, StoredRun]  # by seed
    has_ended: bool = False  # so a run without a summary has diverged, rather than not finished

    @property
    def label(self) -> str:
        """The variant with its level."""
        return ", ".join(filter(None, (self.variant, self.level)))

    @property
    def first(self) -> StoredRun:
        """A run that stands for the settings of all."""
        return next(iter(self.runs.values()))

    @property
    def costliest(self) -> StoredRun:
        """The run whose guarantee holds for each."""
        return max(self.runs.values(), key=lambda run: run.guarantee.epsilon)

    @property
    def epsilon(self) -> float:
        """The true ε of each run alone."""
        return self.costliest.guarantee.epsilon

    @property
    def is_private(self) -> bool:
        """Whether that ε promises something, and no caveat voids it."""
        return bool(self.costliest.privacy["private"])

    @property
    def has_diverged(self) -> bool:
        """Whether any of its runs was stopped for that."""
        return self.has_ended and not all(run.summary for run in self.runs.values())

    @property
    def has_noise(self) -> bool:
        """Whether its runs began with noise."""
        return self.first.constants.noise_multiplier > 0

    def sample(self, score: str) -> Sample:
        """Return a score of each run at its end. Users' counts go only with the main score."""
        runs = self.runs.values()
        is_main = score == next(iter(self.first.family.metrics), None)
        counts = [run.held_out_counts if is_main else None for run in runs]
        finals = [{} if self.has_ended and not run.summary else run.scores for run in runs]
        return Sample.of([scores.get(score, math.nan) for scores in finals], counts)

    def final(self, score: str) -> Estimate:
        """Return a score's mean at the end of the runs, with its interval."""
        return self.sample(score).mean()

    def percentiles(self) -> NDArray[np.float64] | None:
        """Return the accuracy of each percentile of users, as the mean over the runs."""
        spreads = [run.per_user["percentiles"] for run in self.runs.values() if run.per_user]
        return np.mean(spreads, axis=0) if spreads else None

    def curves(self, name: str) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Return the rounds at which every run logged a value, and the values [runs, rounds].

        A run that an interruption left short has its final value stand at the others' last round.
        """
        last = max(run.rounds for run in self.runs.values())
        curves = [run.curve(name) for run in self.runs.values()]
        for run, curve in zip(self.runs.values(), curves, strict=True):
            if run.rounds in curve:
                curve[last] = curve[run.rounds]
        rounds = sorted(set(curves[0]).intersection(*curves))
        values = [[curve[number] for number in rounds] for curve in curves]
        return np.array(rounds, dtype=np.int64), np.array(values, dtype=np.float64)


def score_names(series: Sequence[Series]) -> list[str]:
    """Return every score that was logged, with the one to compare by first."""
    names = dict.fromkeys(name for s in series for run in s.runs.values() for name in run.scores)
    main = {name for one in series for name in list(one.first.family.metrics)[:1]}
    return sorted(names, key=lambda name: name not in main)


def metrics_of(series: Sequence[Series]) -> dict[str, Metric]:
    """Return how each of those scores is shown."""
    names = score_names(series)
    return {name: metric_named(name, names) for name in names}


def trivial_guess(series: Sequence[Series]) -> tuple[Metric, float] | None:
    """Return the score of a guess such as the most frequent word, if all had one test set."""
    for name, metric in metrics_of(series).items():
        if metric.is_baseline:
            scores = {one.first.scores.get(name) for one in series}
            score = scores.pop()
            return None if scores or score is None else (metric, score)
    return None


def format_score(metric: Metric, value: float) -> str:
    """Return a score as a table shows it."""
    return f"{value:.2%}" if metric.is_fraction else f"{value:.4g}"


def epsilon_cell(privacy: Mapping[str, Any]) -> str:
    """Return an ε as a table shows it, with the caveats that must stand beside it."""
    epsilon = format_epsilon(privacy["epsilon"])
    if not privacy["private"]:
        return f"{epsilon} (not private)"
    limits = [words for code, words in _LIMITS.items() if code in privacy["caveats"]]
    return f"{epsilon} ({', '.join(limits)})" if limits else epsilon
