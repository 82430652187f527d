"""A comparison's numbers as CSV."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any

from fedpriv.reports.findings.differences import difference_rows
from fedpriv.reports.findings.reach import reach_rows
from fedpriv.reports.report import Report
from fedpriv.reports.series import Series, score_names
from fedpriv.reports.word_pairs import WordPairSeries, word_pair_rows

_FIRST = ("algorithm", "target_epsilon", "seed", "round", "epsilon", "top1")
_OF_DIFFERENCES = (
    *("variant", "against", "target_epsilon", "difference", "low", "high"),
    *("metric", "level", "verdict", "includes_test_users"),
)
_OF_REACH = (
    *("variant", "target_epsilon", "level", "metric", "score"),
    *("rounds", "computation", "epsilon"),
)
_OF_WORD_PAIRS = ("target_epsilon", "seed", "epsilon", "top1", "delta", "words", "neighbours")


def curves_csv(series: Sequence[Series]) -> bytes:
    """Return a row for each evaluation of each run. Without noise, both epsilons are inf."""
    others = [name for name in score_names(series) if name != "top1"]
    header = (*_FIRST, "delta", "variant", "computation", *others, "neighbours", "caveats")
    rows: list[Sequence[Any]] = [header]
    for one in series:
        for seed, run in one.runs.items():
            settings, before = run.settings, run.public_work
            scored = [line for line in run.history if line.keys() & run.scores.keys()]
            rows += [
                (
                    *(settings.training.algorithm, run.target_epsilon, seed, line["round"]),
                    "inf" if line["epsilon"] is None else line["epsilon"],
                    *(line.get("top1"), line["delta"], one.variant),
                    before + line["round"] * run.work_per_round,
                    *map(line.get, others),
                    *(run.privacy["neighbours"], " ".join(run.privacy["caveats"])),
                )
                for line in scored or run.history
            ]
    return _write(rows)


def word_pairs_csv(word_pairs: Sequence[WordPairSeries]) -> bytes:
    """Return a row for each release of a word-pair table, with the columns of `curves_csv`."""
    rows: list[Sequence[Any]] = [(*_OF_WORD_PAIRS, "caveats")]
    for row in word_pair_rows(word_pairs):
        row["target_epsilon"] = row["target_epsilon"] or math.inf
        rows.append([*(row[name] for name in _OF_WORD_PAIRS), " ".join(row["caveats"])])
    return _write(rows)


def differences_csv(report: Report) -> bytes:
    """Return a row for each pair of variants at each level of privacy."""
    return _write([_OF_DIFFERENCES, *map(itemgetter(*_OF_DIFFERENCES), difference_rows(report))])


def reach_csv(report: Report) -> bytes:
    """Return a row for each variant at each level, with what it needed to reach the score."""
    return _write([_OF_REACH, *map(itemgetter(*_OF_REACH), reach_rows(report))])


def _write(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode(errors="replace")


def _cell(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
