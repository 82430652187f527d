"""What a comparison found, in sentences."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from fedpriv.reports.findings.differences import DIVERGED, UNCLEAR, Difference, differences
from fedpriv.reports.findings.reach import format_amount, private_crossings, reach_heading
from fedpriv.reports.report import Report
from fedpriv.reports.series import format_score
from fedpriv.reports.word_pairs import WORD_PAIR_TITLE
from fedpriv.runs.tasks.family import Metric

_MOST_FOR_ALL_PAIRS = 3  # variants; of more, each is set against the first alone


def conclusion(report: Report) -> list[str]:
    """Return who leads, what each needs to reach a score, and how the baseline does."""
    if len(report.series) < 2 or not report.score:
        return []
    found = differences(report)
    if len(report.variants) > _MOST_FOR_ALL_PAIRS:
        found = [one for one in found if one.against == report.variants[0]]
    if any(one.estimate.has_interval for one in found):
        pairs = groupby(found, lambda one: (one.variant, one.against))
        sentences = [_of_pair(list(levels)) for _, levels in pairs]
    else:
        sentences = list(_without_intervals(report, is_contest=bool(found)))
    if any(one.first.projection for one in report.series):
        sentences.insert(0, "These scores are a projection for larger runs, which were not made.")
    return [*sentences, *_needs(report), *_against_word_pairs(report)]


def describe_intervals(report: Report) -> str:
    """Return what the intervals account for, or "" if there are none."""
    finals = [(one, one.final(report.score)) for one in report.series]
    known = [(one, final) for one, final in finals if final.has_interval]
    if not known:
        return ""
    text = f"95% confidence intervals over {min(len(one.runs) for one, _ in known)} runs"
    if not all(final.includes_users for _, final in known):
        return f"{text}, leaving out the sampling of the test data"
    users = {one.first.scored_users for one, _ in known}
    number = f"{users.pop():,}" if len(users) == 1 else "the"
    return f"{text} and the sampling of {number} test users"


def _of_pair(levels: Sequence[Difference]) -> str:
    variant, against, metric = levels[0].variant, levels[0].against, levels[0].metric
    unclear = [one for one in levels if one.verdict == UNCLEAR]
    if len(unclear) == len(levels):
        where = " at any level of privacy" if len(levels) > 1 else ""
        where += "" if levels[0].is_at_equal_epsilon else ", whose ε differ"
        return f"There is {UNCLEAR} in {metric.label} between {against} and {variant}{where}."
    clauses = []
    for verdict, leader, other in (("worse", against, variant), ("better", variant, against)):
        if won := [one for one in levels if one.verdict == verdict]:
            margin = _margin(metric, [abs(one.estimate.value) for one in won])
            clauses.append(f"{leader} leads {other} by {margin}{_where(won)}")
    if unclear:
        between = "" if clauses else f" between {against} and {variant}"
        clauses.append(f"{'there' if clauses else 'There'} is {UNCLEAR}{between}{_where(unclear)}")
    if diverged := [one for one in levels if one.verdict == DIVERGED]:
        clauses.append(f"{against} or {variant} diverged{_where(diverged)}")
    unequal = "" if all(one.is_at_equal_epsilon for one in levels) else " Their ε differ."
    return f"{'; '.join(clauses)}.{unequal}"


def _without_intervals(report: Report, *, is_contest: bool) -> Iterator[str]:
    sign = 1 if report.metric.higher_is_better else -1
    finals = {one.label: one.final(report.score).value for one in report.series}
    private = {one.label for one in report.series if one.is_private}
    scored = [label for label in finals if math.isfinite(finals[label])]
    if candidates := [label for label in scored if label in private] or scored:
        best = max(candidates, key=lambda label: sign * finals[label])
        kind = "private " if best in private else ""
        score = format_score(report.metric, finals[best])
        yield f"The best {kind}result is {report.metric.label} {score}, from {best}."
    if is_contest and all(len(one.runs) == 1 for one in report.series):
        yield f"With one run of each there is {UNCLEAR}: chance may explain any gap."


def _needs(report: Report) -> Iterator[str]:
    """Yield the least ε at which each variant gets there, and its cost at the largest budget."""
    crossings = private_crossings(report)
    if not 1 < len(crossings) <= _MOST_FOR_ALL_PAIRS:
        return
    least = {name: min(own, key=lambda one: one.epsilon) for name, own in crossings.items() if own}
    needs = [
        f"{name} needs ε = {least[name].epsilon_text}"
        if name in least
        else f"{name} needs more than was tried"
        for name in crossings
    ]
    yield f"{reach_heading(report)}, {_listed(needs)}."
    level = max((one for one in report.series if one.is_private), key=lambda s: s.epsilon).level
    at_largest = [one for own in crossings.values() for one in own if one.series.level == level]
    if at_largest:
        unit = report.series[0].first.family.work_unit.partition(",")[0].lower()
        costs = [
            f"{'at most ' if one.is_bound else ''}{one.rounds:,} rounds "
            f"(up to {format_amount(one.computation)} {unit}) for {one.series.variant}"
            for one in at_largest
        ]
        yield (
            f"In the runs{_at([level])}, that takes {_listed(costs)}."
            if level
            else f"That takes {_listed(costs)}."
        )


def _against_word_pairs(report: Report) -> Iterator[str]:
    """Yield the budgets at which the table clearly beats every variant, if there are any."""
    beaten = []
    for table in report.comparable_word_pairs:
        rivals = [one for one in report.series if one.level == table.level]
        is_fair = all(math.isclose(one.epsilon, table.epsilon, rel_tol=0.05) for one in rivals)
        if is_fair and all(table.sample.minus(one.sample(report.score)).low > 0 for one in rivals):
            beaten.append(table.level)
    if beaten:
        yield f"The {WORD_PAIR_TITLE.lower()} leads every variant{_at(beaten)}."


def _margin(metric: Metric, gaps: Sequence[float]) -> str:
    scale, digits = (100, 2) if metric.is_fraction else (1, 3)
    rounded = (float(f"{scale * gap:.{digits}g}") for gap in (min(gaps), max(gaps)))
    ends = dict.fromkeys(f"{end:g}" for end in rounded)
    return f"{' to '.join(ends)} {'points of' if metric.is_fraction else 'in'} {metric.label}"


def _where(found: Sequence[Difference]) -> str:
    return _at([one.level for one in found])


def _at(levels: Sequence[str]) -> str:
    """Return " at ε = 2, at ε = 4 and with no noise", or "" for a comparison at one level."""
    phrases = [f"{'at' if '=' in level else 'with'} {level}" for level in levels if level]
    return f" {_listed(phrases)}" if phrases else ""


def _listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), phrases[-1])))
