import csv
import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

import fedpriv
from fedpriv.runs.output import plot
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.sweeps import folder, runner


@pytest.fixture(autouse=True)
def _no_plot_for_each_run(monkeypatch):
    monkeypatch.setattr(plot, "plot_run", lambda *_: b"")


@pytest.fixture
def small(tiny, flags):
    settings = {name: value for name, value in tiny.items() if name != "noise_multiplier"}
    return lambda **changes: flags(settings | {"rounds": 2, "out": "out"} | changes)


def rows(path):
    return list(csv.DictReader((path / "out/curves.csv").open(encoding="utf-8")))


def test_the_three_variants_at_equal_epsilon_with_their_figures(cli, small, tmp_path):
    arguments = small(epsilons="4,8", trials=0, eval_every=1, seeds=2)
    status, out, err = cli("compare", *arguments, "--json")
    assert (status, json.loads(out)["out"]) == (0, str(tmp_path / "out"))
    assert "Run 18/18  Round 1/2" in err  # a log shows progress within a run, which may take hours
    table = rows(tmp_path)
    assert ",".join(table[0]).startswith("algorithm,target_epsilon,seed,round,epsilon,top1,")
    last = {tuple(row.values())[:3]: row for row in table if row["round"] == "2"}
    assert (len(table), {row["algorithm"] for row in table}) == (36, {"fedavg", "fedsgd"})
    for target in ("4", "8", "inf"):
        (spent,) = {row["epsilon"] for key, row in last.items() if key[1] == target}
        assert 0.99 * float(target) <= float(spent) <= float(target)
    assert last["fedavg", "4", "0"]["perplexity"] != last["fedavg", "4", "1"]["perplexity"]
    assert (tmp_path / "out/curves.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "out/figures/accuracy-work.pdf").read_bytes().startswith(b"%PDF")
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<img") == 8
    assert page.index("Conclusion") < page.index("<table")
    assert page.count("Trust model") == 1
    assert re.search(r"Users scored</th><td>9<.*Trained parameters</th><td>3,584<", page, re.DOTALL)
    assert all(run["run_id"] in page for run in json.loads(out)["runs"])
    differences = list(csv.DictReader((tmp_path / "out/differences.csv").open(encoding="utf-8")))
    assert ",".join(differences[0]).startswith("variant,against,target_epsilon,difference,low,high")
    assert [row["target_epsilon"] for row in differences] == ["4", "8", "inf"] * 3
    assert {row["includes_test_users"] for row in differences} == {"True"}
    finals = [row for row in table if (row["target_epsilon"], row["round"]) == ("4", "2")]
    fedavg, one_batch = (sum(float(row["top1"]) for row in finals[n : n + 2]) / 2 for n in (0, 2))
    assert float(differences[0]["difference"]) == pytest.approx(one_batch - fedavg)
    assert "as a whole is not private" in page
    assert "Tuning is not counted" in page


def test_each_variant_gets_as_many_counted_trials_and_runs_with_its_winner(
    cli, small, no_report_figures, tmp_path
):
    arguments = small(epsilon=8, seeds=1, trials=4, server_lr=0.05, ledger="all.jsonl")
    status, out, _ = cli("compare", *arguments, "--no-baseline", "--json")
    assert (status, len(fedpriv.Ledger(tmp_path / "all.jsonl"))) == (0, 2 * (4 + 1) * 2)
    facts = json.loads(out)
    for algorithm, run in zip(("fedavg", "fedsgd"), facts["runs"], strict=True):
        trials = sorted((tmp_path / "out/tuning").glob(f"*{algorithm}*"))
        tried = [json.loads((path / "run.json").read_text())["settings"] for path in trials]
        used = json.loads(Path(run["out"], "run.json").read_text())["settings"]
        assert [(one["validation"], one["score_on"]) for one in tried] == [(0.1, "validation")] * 4
        assert (used["validation"], used["score_on"], used["server_lr"]) == (0.1, "held-out", 0.05)
        marked = [row for row in facts["tuning"] if row["Run"] == run["variant"] and row["Chosen"]]
        assert {float(row["clip_norm"]) for row in marked} == {used["clip_norm"]}
        # The first two trials have the same settings, but their own cohorts and noise.
        assert len({(path / "model.safetensors").read_bytes() for path in trials}) == 4
    assert "own clip_norm, from 4 trials" in (tmp_path / "out/report.html").read_text()


def test_a_winner_at_the_edge_of_its_search_gets_a_warning(cli, small, no_report_figures):
    arguments = small(epsilon=8, seeds=1, trials=2, algorithm="fedavg")
    _, out, err = cli("compare", *arguments, "--no-baseline")
    assert re.search("Warning: For FedAvg with noise, the best server_lr, .* at the edge", err)
    assert "at the edge" in out


def test_tuning_that_cannot_be_done_is_left_out_unless_it_was_asked_for(
    cli, small, no_report_figures
):
    everyone = {"epsilon": 8, "seeds": 1, "users_per_round": 51}
    status, out, _ = cli("compare", *small(**everyone), "--no-baseline")
    assert (status, "Nothing was tuned" in out) == (0, True)
    assert cli("compare", *small(**everyone, trials=2, out="other"))[0] == 2


@pytest.mark.parametrize("resume", [True, False])
def test_an_interrupted_comparison_repeats_no_finished_run(
    cli, small, crash_before_round, no_report_figures, tmp_path, resume
):
    arguments = small(noise_multiplier=1, seeds=1, trials=0, ledger="all.jsonl")
    assert crash_before_round(6, lambda: cli("compare", *arguments))
    assert cli("report", "out")[0] == 2
    (first,) = (tmp_path / "out/runs").glob("001-*")
    first.rename(first.with_name("001-in-other-words"))
    assert cli("compare", *arguments, "--rounds=3")[0] == 2
    status, _, err = cli(
        "compare", *(["--resume", "--out=out", "--workers=0"] if resume else arguments)
    )
    assert (status, err.count("finished earlier")) == (0, 2)
    assert "shared ledger" in (tmp_path / "out/report.html").read_text()
    assert len(fedpriv.Ledger(tmp_path / "all.jsonl")) == 8
    assert [row["round"] for row in rows(tmp_path)] == ["2"] * 4
    before = (tmp_path / "out/report.html").read_bytes()
    (tmp_path / "out").rename(tmp_path / "moved")
    assert cli("report", "moved", "--out", "again.html")[0] == 0
    assert (tmp_path / "again.html").read_bytes() == before


def test_a_bad_variant_is_refused_before_any_run(cli, small, monkeypatch, tmp_path):
    (tmp_path / "study.toml").write_text("[sweep]\nsampling = ['poisson', 'fixed']")
    with monkeypatch.context() as patch:
        patch.delattr(runner, "train")
        status, _, err = cli("compare", "study.toml", *small())
    assert (status, "--sampling fixed" in err) == (2, True)
    assert cli("compare", *small(data="absent.csv"))[0] == 2
    assert not (tmp_path / "out").exists()
    assert "fedpriv compare" in cli("simulate", "study.toml")[2]


def test_a_variant_that_the_data_rule_out_is_refused_before_any_run(cli, small, tmp_path):
    (tmp_path / "study.toml").write_text("[sweep]\nmin_tokens = [1, 70]")
    status, _, err = cli("compare", "study.toml", *small(noise_multiplier=1))
    assert (status, err.startswith("Error: For min_tokens 70, z = 1: ")) == (2, True)
    assert not (tmp_path / "out").exists()


def test_a_cap_must_have_room_for_all_runs_and_trials(cli, small, no_report_figures, tmp_path):
    capped = {"noise_multiplier": 2, "seeds": 1, "ledger": "all.jsonl", "delta": 1e-3}
    arguments = [*small(**capped, ledger_cap=1.5), "--no-baseline"]
    status, _, err = cli("compare", *arguments, "--trials=2")
    assert (status, "fewer --seeds" in err) == (2, True)
    assert list(tmp_path.iterdir()) == []
    assert cli("compare", *arguments, "--trials=0")[0] == 0
    assert len(fedpriv.Ledger(tmp_path / "all.jsonl")) == 4


@pytest.mark.parametrize("kept_lines", [0, 2])
def test_a_comparison_does_not_go_on_with_a_ledger_that_forgot_its_runs(
    cli, small, crash, tmp_path, kept_lines
):
    arguments = small(noise_multiplier=1, seeds=1, trials=0, ledger="all.jsonl")
    assert crash(runner.StoredRun, "read", 1, lambda: cli("compare", *arguments))
    ledger = tmp_path / "all.jsonl"
    older = ledger.read_bytes().splitlines(keepends=True)[:kept_lines]
    ledger.unlink()
    if older:
        ledger.write_bytes(b"".join(older))
    status, _, err = cli("compare", *arguments)
    assert (status, "restore a" in err) == (2, True)
    assert len(list((tmp_path / "out/runs").iterdir())) == 1


def test_a_ledger_of_only_some_runs_is_not_given_as_their_total(
    cli, small, no_report_figures, tmp_path
):
    (tmp_path / "study.toml").write_text("variants = { a = {}, b = { ledger = 'b.jsonl' } }")
    arguments = small(noise_multiplier=1, seeds=1, seed=0)
    out = cli("compare", "study.toml", *arguments, "--no-baseline")[1]
    assert "No one ledger holds all of them" in out
    assert "stands at" not in out
    assert "They are seeded" in out


def test_a_run_that_lost_a_round_keeps_its_final_score_in_the_curve(
    cli, small, crash, no_report_figures, tmp_path
):
    arguments = [*small(epsilon=8, algorithm="fedavg", rounds=3, seeds=2), "--no-baseline"]
    assert crash(Checkpoint, "save", 3, lambda: cli("compare", *arguments))
    assert "1 of the runs ended early" in cli("compare", *arguments)[1]
    (series,) = folder.SweepFolder(tmp_path / "out").read_report().series
    assert [run.rounds for run in series.runs.values()] == [2, 3]
    places, values = series.curves("perplexity")
    assert (places[-1], values[:, -1].mean()) == (3, series.final("perplexity").value)


def test_after_ctrl_c_the_command_to_continue_keeps_the_flags_that_no_folder_stores(
    cli, small, monkeypatch
):
    monkeypatch.setattr(runner, "train", Mock(side_effect=KeyboardInterrupt))
    err = cli("compare", *small(epsilon=8), "--quiet")[2]
    assert "fedpriv compare --workers=0 --quiet --resume --out " in err


def test_a_refusal_on_resume_deletes_nothing(cli, small, no_report_figures, tmp_path):
    assert cli("compare", *small(noise_multiplier=0, seeds=1, algorithm="fedsgd"))[0] == 0
    shutil.rmtree(tmp_path / "out/runs")
    assert (
        cli("compare", "--resume", "--out=out", "--workers=0", "--device=cuda", "--backend=native")[
            0
        ]
        == 2
    )
    assert len(rows(tmp_path)) == 1


def test_names_from_a_configuration_stay_text(cli, small, tmp_path):
    hostile = r"=1+1 <script>alert(1)</script> ../$\frac{$ 名"
    text = f"title = '</title><b>'\n[variants.'{hostile}']\n[variants._plain]\nhead_words = true"
    (tmp_path / "study.toml").write_text(text, "utf-8")
    assert cli("compare", "study.toml", *small(noise_multiplier=0, seeds=1))[0] == 0
    assert [row["variant"] for row in rows(tmp_path)] == [f"'{hostile}", "_plain"]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "<script" not in page
    assert "<b>" not in page
    assert "=1+1 &lt;script&gt;" in page
    assert "<!-- _plain -->" in (tmp_path / "out/curves.svg").read_text("utf-8")
    assert len(list((tmp_path / "out/runs").iterdir())) == 2
