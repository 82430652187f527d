"""Intervals, differences, what a score takes to reach, and the legends that explain them."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from scipy import stats

import fedpriv
from fedpriv.reports.charts.panels import panels_of
from fedpriv.reports.findings.conclusion import conclusion
from fedpriv.reports.findings.differences import difference_rows
from fedpriv.reports.findings.intervals import Sample
from fedpriv.reports.findings.reach import reach_rows, score_to_reach
from fedpriv.reports.report import Report, View
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.records import write_records


def sample(rng, chances, totals, run_noise, test_set="same"):
    """Three runs, each of which shifts every user's chance of a right answer."""
    rights = [rng.binomial(totals, chances + rng.normal(0, run_noise)) for _ in range(3)]
    counts = [HeldOutCounts(test_set=test_set, right=list(r), total=list(totals)) for r in rights]
    return Sample.of([right.sum() / totals.sum() for right in rights], counts)


@pytest.mark.parametrize(("run_noise", "least_without_users"), [(0.0005, 0), (0.02, 0.85)])
def test_intervals_cover_the_truth_95_times_in_100(run_noise, least_without_users):
    rng, covered = np.random.default_rng(0), []
    for _ in range(600):
        totals, ease = rng.integers(200, 1600, 60), rng.uniform(0.2, 0.4, 60)
        first = sample(rng, ease, totals, run_noise)
        second = sample(rng, ease + rng.normal(0.02, 0.02, 60), totals, run_noise)
        found = (first.mean(), second.minus(first), Sample(first.scores).mean())
        truths = (0.3, 0.02, 0.3)
        covered.append([e.low < truth < e.high for e, truth in zip(found, truths, strict=True)])
    mean, difference, without_users = np.mean(covered, axis=0)
    assert 0.91 < mean < 0.99
    assert 0.91 < difference < 0.99
    assert least_without_users < without_users < least_without_users + 0.5


def test_without_users_counts_the_interval_is_welchs():
    first, second = [0.1, 0.14, 0.13], [0.2, 0.21, 0.25, 0.4]
    found = Sample.of(first, [None] * 3).minus(Sample.of(second, [None] * 4))
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (found.low, found.high, found.includes_users) == (*map(pytest.approx, expected), False)


def test_users_cancel_only_between_runs_that_scored_the_same_ones():
    rng = np.random.default_rng(0)
    users = (rng.uniform(0.1, 0.9, 50), np.full(50, 10_000), 0)
    first, same, other = (sample(rng, *users, name) for name in ("a", "a", "b"))
    assert 10 * (same.minus(first).high - same.minus(first).low) < other.minus(first).high


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """Return series whose runs are copies of real ones, with scores at rounds 2, 4 and 6."""
    root, data = tmp_path_factory.mktemp("runs"), [(torch.ones(2, 1),)] * 20
    task = fedpriv.Task(lambda: torch.nn.Linear(1, 1), data, lambda net, batch: net(batch[0]).sum())
    settings = {"rounds": 6, "users_per_round": 10, "accountant": "rdp", "workers": 0}
    levels = {"ε = 2": {"epsilon": 2}, "ε = 8": {"epsilon": 8}, "no noise": {"noise_multiplier": 0}}
    real = {
        name: fedpriv.simulate(task, **settings, **own, out=root / name)
        for name, own in levels.items()
    }

    def series(variant, level, curve, shifts=(-0.001, 0, 0.001)):
        runs = {}
        for seed, shift in enumerate(shifts):
            copy = shutil.copytree(real[level].out, tmp_path_factory.mktemp("copy") / "run")
            history = [dict(line) for line in real[level].history]
            for line, score in zip(history[1::2], curve, strict=True):
                line |= {"accuracy": score + shift, "loss": 1 - score - shift}
            write_records(copy / "metrics.jsonl", history)
            runs[seed] = StoredRun.read(RunFolder(copy))
        return Series(variant=variant, level=level, runs=runs)

    return series


@pytest.fixture(scope="module")
def contest(made_up):
    return [
        made_up("A", "ε = 2", [0.1, 0.2, 0.3]),
        made_up("A", "ε = 8", [0.2, 0.6, 0.7]),
        made_up("A", "no noise", [0.6, 0.8, 0.9]),
        made_up("B", "ε = 2", [0.1, 0.2, 0.301]),
        made_up("B", "ε = 8", [0.1, 0.3, 0.456]),
        made_up("B", "no noise", [0.6, 0.8, 0.95]),
    ]


def test_the_conclusion_says_who_leads_where_and_where_nobody_does(contest):
    assert conclusion(Report(title="", series=contest))[0] == (
        "A leads B by 0.244 in accuracy at ε = 8; B leads A by 0.05 in accuracy with no noise; "
        "there is no clear difference at ε = 2."
    )


def test_by_a_loss_the_lower_score_leads(contest):
    rows = difference_rows(Report(title="", series=contest, view=View(metric="loss")))
    assert [row["verdict"] for row in rows] == ["no clear difference", "worse", "better"]
    assert [row["target_epsilon"] for row in rows] == [2, 8, math.inf]


def test_single_runs_never_show_a_clear_difference(made_up):
    series = [made_up(name, "ε = 8", [score] * 3, [0]) for name, score in (("A", 0.1), ("B", 0.9))]
    (row,) = difference_rows(report := Report(title="", series=series))
    assert (row["difference"], row["low"], row["verdict"]) == (0.8, None, "no clear difference")
    assert "no clear difference" in conclusion(report)[1]


def test_a_void_guarantee_is_never_called_private(made_up):
    series = [made_up(name, "ε = 8", [0.5] * 3, [0]) for name in "AB"]
    for one in series:
        one.first.privacy["private"] = False
    assert not re.search("private|ε =", " ".join(conclusion(Report(title="", series=series))[1:]))
    assert conclusion(Report(title="", series=series))[0].startswith("The best result")


def test_what_each_needs_to_reach_a_score(contest):
    assert score_to_reach(Report(title="", series=contest)) == 0.45
    rows = reach_rows(Report(title="", series=contest, view=View(reach=0.4)))
    assert [row["rounds"] for row in rows] == [None, 3, 2, None, 6, 2]
    assert rows[1]["computation"] == 3 * 10
    assert rows[1]["epsilon"] == contest[1].first.history[2]["epsilon"] < rows[4]["epsilon"] <= 8
    by_loss = reach_rows(Report(title="", series=contest, view=View(metric="loss", reach=0.59)))
    assert [row["rounds"] for row in by_loss] == [None, 4, 2, None, 6, 2]


def drawn(series, name):
    (panel,) = (one for one in panels_of(Report(title="", series=series)) if one.name == name)
    legend = panel.draw(axes := Figure().add_subplot())
    return axes, [label for _, label in legend.keys], legend.caption


def test_a_legend_names_just_what_its_chart_shows(contest):
    _, labels, caption = drawn(contest, "accuracy-epsilon")
    assert labels == ["A", "B", "the same with no noise"]
    assert caption.startswith("Bars: 95% confidence intervals over 3 runs, leaving out")


def test_variants_that_spend_alike_share_one_line(contest):
    axes, labels, _ = drawn(contest, "epsilon-rounds")
    assert (len(axes.lines), labels) == (2, ["every variant, ε = 2", "every variant, ε = 8"])


@pytest.mark.parametrize(
    ("flag", "message"), [("--metric=top2", "choose one of top1"), ("--reach=11", "a fraction")]
)
def test_a_score_that_cannot_be_shown_is_refused_before_any_run(
    cli, tiny, flags, tmp_path, flag, message
):
    status, _, err = cli("compare", *flags(tiny), "--out=out", flag)
    assert (status, message in err, (tmp_path / "out").exists()) == (2, True, False)


def test_damaged_counts_are_named(cli, tiny, tmp_path):
    path = fedpriv.simulate(**tiny, out=tmp_path / "run").out / "held_out_counts.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"total": [0]}))
    status, _, err = cli("report", "run")
    assert (status, "held_out_counts.json is damaged" in err) == (2, True)
