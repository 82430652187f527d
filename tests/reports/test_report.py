import json
import re

import pytest
from matplotlib.figure import Figure

import fedpriv
from fedpriv.reports.charts.panels import panels_of
from fedpriv.reports.charts.style import fitted
from fedpriv.reports.report import report_of_runs
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.folder import RunFolder

RUN = {"rounds": 3, "users_per_round": 10, "accountant": "rdp", "workers": 0}


def test_a_page_for_several_runs_needs_nothing_else(cli, tiny, regression, tmp_path):
    text = fedpriv.simulate(**tiny, projected_users=10_000, out=tmp_path / "a/run")
    task = regression(evaluate=lambda net: {"<i>$_$": float("nan")})
    fedpriv.simulate(task, **RUN, noise_multiplier=0, out=tmp_path / "b/run")
    status, out, _ = cli("report", "a/run", "b/run", "--json")
    assert (status, json.loads(out)) == (0, {"out": str(tmp_path / "report.html")})
    page = (tmp_path / "report.html").read_text("utf-8")
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}
    assert "<i>" not in page
    assert re.search(r"True ε.*Projected ε", page)
    assert re.search(rf"a/run</th><td>{text.epsilon + 0.0005:.3f}<", page)
    assert "b/run</th><td>∞ (not private)<" in page


def test_a_run_that_loses_its_guarantee_is_not_drawn_as_private(regression, tmp_path):
    for name, schedule in {"kept": [], "lost": "3:noise_multiplier=0"}.items():
        settings = RUN | {"noise_multiplier": 1, "schedule": schedule, "out": tmp_path / name}
        fedpriv.simulate(regression(), **settings)
    report = report_of_runs([RunFolder(tmp_path / name) for name in ("kept", "lost")])
    (panel,) = (p for p in panels_of(report) if p.name == "epsilon-rounds")
    panel.draw(axes := Figure().add_subplot())
    assert [len(line.get_xdata()) for line in axes.lines] == [3]
    assert "∞" in axes.get_xlabel()


def test_a_long_name_keeps_the_end_that_tells_it_apart():
    name = "server_optimizer momentum, users_per_round 10, tokens_per_user 320, clip_norm 0.4"
    assert fitted(name, 28).split() == name.split()


def test_an_unfinished_run_shows_what_its_ledger_has_spent(cli, crash, regression, tmp_path):
    settings = RUN | {"noise_multiplier": 1, "seed": 0, "out": tmp_path / "run"}
    assert crash(Checkpoint, "save", 4, lambda: fedpriv.simulate(regression(), **settings))
    assert cli("report", "run")[0] == 0
    page = (tmp_path / "run/report.html").read_text("utf-8")
    spent = fedpriv.plan(
        users=20, users_per_round=10, rounds=3, noise_multiplier=1, accountant="rdp"
    )
    assert f"<td>{spent.epsilon + 0.0005:.3f}<" in page
    assert "unfinished" in page
    assert "Seeded" in page


def test_a_run_without_a_stored_round(cli, crash_before_round, regression, tmp_path):
    settings = RUN | {"noise_multiplier": 1, "out": tmp_path / "run"}
    assert crash_before_round(1, lambda: fedpriv.simulate(regression(), **settings))
    assert cli("report", "run")[0] == 0
    assert "<td>0<" in (tmp_path / "run/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["absent"], "not a run folder"), (["run", "--out", "run/ledger.jsonl"], "not a report")],
)
def test_refusals(cli, regression, tmp_path, arguments, cause):
    fedpriv.simulate(regression(), **RUN, noise_multiplier=1, out=tmp_path / "run")
    status, _, err = cli("report", *arguments)
    assert (status, cause in err) == (2, True)
    assert len(fedpriv.Ledger(tmp_path / "run/ledger.jsonl")) == 3
