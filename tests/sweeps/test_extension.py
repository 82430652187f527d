"""Adding to a comparison, its defaults under a shared ledger, and its dry run."""

import json
import re
import runpy
from pathlib import Path

import pytest

import fedpriv
from fedpriv.sweeps.plan import read_plan

pytestmark = pytest.mark.usefixtures("blank_figures", "no_report_figures")

COMPATIBILITY = Path(__file__).parents[1] / "compatibility"
QUICK = {"rounds": 1, "users_per_round": 10, "accountant": "rdp", "workers": 0, "quiet": True}


def weight(net):
    return {"weight": net.weight[0, 0].item()}


@pytest.fixture
def compare(regression, tmp_path):
    def run(**changes):
        settings = QUICK | {"variants": {"a": {}}, "epsilons": [8], "seeds": 1, "baseline": False}
        return fedpriv.compare(
            regression(evaluate=weight), out=tmp_path / "out", **settings | changes
        )

    return run


def ids(comparison):
    runs = (run for own in comparison.runs.values() for run in own)
    return {
        (row["variant"], row["target_epsilon"], row["seed"]): run.summary["run_id"]
        for row, run in zip(comparison.table, runs, strict=True)
    }


def test_seeds_budgets_and_variants_are_added_without_repeating_a_run(compare, tmp_path):
    both, before = {"b": {"client_lr": 0.01}, "a": {}}, {}
    steps = [({}, 1), ({"seeds": 2}, 2), ({"epsilons": [2]}, 4), ({"variants": both}, 8)]
    for changes, runs in steps:
        after = ids(compare(ledger=tmp_path / "all.jsonl", **changes))
        assert before.items() <= after.items()
        assert len(set(after.values())) == len(fedpriv.Ledger(tmp_path / "all.jsonl")) == runs
        before = after


def test_added_runs_get_the_values_that_were_tuned_and_new_variants_their_own_trials(
    compare, tmp_path
):
    compare(trials=2)
    grown = compare(trials=2, epsilons=[1, 2, 8], variants={"a": {}, "b": {"batch_size": 2}})
    trials = sorted((tmp_path / "out/tuning").glob("*/run.json"))
    assert [json.loads(path.read_text())["settings"]["epsilon"] for path in trials] == [8] * 4
    folders = [own[0].out for label, own in grown.runs.items() if label.startswith("a")]
    rates = {json.loads((out / "run.json").read_text())["settings"]["server_lr"] for out in folders}
    assert (len(folders), len(rates)) == (3, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rounds": 2}, "`rounds` differs"),
        ({"trials": 3}, "`trials` differs"),
        ({"variants": {"a": {"clip_norm": 3}}}, "another name"),
        ({"variants": {"b": {"users_per_round": 99}}}, "at most the 20"),
        ({"seeds": 9}, "cap"),
    ],
)
def test_a_refused_addition_leaves_the_comparison_finished(compare, tmp_path, changes, message):
    capped = {"ledger": tmp_path / "all.jsonl", "ledger_cap": 13, "delta": 1e-4}
    compare(**capped)
    before = (tmp_path / "out/comparison.json").read_bytes()
    with pytest.raises(fedpriv.InputError, match=message):
        compare(**capped, **changes)
    assert (tmp_path / "out/comparison.json").read_bytes() == before
    assert len(compare(**capped, seeds=2).table) == 2  # the cap counts the first run only once


def test_no_run_without_noise_is_added_against_the_commands_word(compare):
    compare(baseline=True)
    with pytest.raises(fedpriv.InputError, match="`baseline` differs"):
        compare(seeds=2)


def test_nothing_is_added_on_data_that_have_changed(compare, regression, tmp_path):
    compare(seed=1)
    with pytest.raises(fedpriv.InputError, match="began with 20 training users"):
        fedpriv.compare(regression(users=30), out=tmp_path / "out", resume=True, epsilons=[4])
    assert len(list((tmp_path / "out/runs").iterdir())) == 1


def test_trials_of_a_name_without_latin_letters_are_found_again(compare, tmp_path):
    for epsilons in ([8], [4, 8]):
        compare(variants={"基线": {}}, trials=2, epsilons=epsilons)
    assert len(list((tmp_path / "out/tuning").iterdir())) == 2


def test_a_variant_that_diverges_is_a_result(compare, cli):
    variants = {"a": {}, "wild": {"server_lr": 1e38, "clip_norm": 1e6}}
    for _ in range(2):
        found = compare(variants=variants, rounds=3, seeds=2)
        assert [row["verdict"] for row in found.differences] == ["diverged"]
    assert re.search(r"^wild .* diverged", repr(found), re.MULTILINE)
    assert cli("report", "out")[0] == 0


@pytest.mark.parametrize("archive", ["v1.zip", "v2.zip"])
def test_an_earlier_releases_comparison_keeps_its_plan_and_can_grow(cli, tmp_path, archive):
    record = runpy.run_path(COMPATIBILITY / "record.py")
    record["unpack"](COMPATIBILITY / archive, tmp_path)
    command = [*record["FINISHED"][0].split(), "--json"]
    first = json.loads(cli(*command)[1])["runs"]
    assert [run["variant"] for run in first] == ["FedAvg", "FedSGD"]
    grown = json.loads(cli(*command, "--seeds=2", "--all-variants")[1])["runs"]
    assert [run["variant"] for run in grown[::2]] == ["FedAvg", "FedSGD", "FedSGD (one batch)"]
    assert [run["run_id"] for run in grown[:4:2]] == [run["run_id"] for run in first]
    old, new = (fedpriv.load(run["out"]).summary for run in grown[:2])
    assert (old["clip_norm"], old["noise_std"]) == (new["clip_norm"], new["noise_std"])
    assert (
        json.loads(Path(new["out"], "run.json").read_text())["settings"]["tokens_per_user"] == 320
    )


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ({}, 3 * 4 * 3),
        ({"ledger": "all.jsonl"}, 2 * 4 * 2),
        ({"ledger": "all.jsonl", "all_variants": True, "seeds": 3}, 3 * 4 * 3),
        ({"tokens_per_user": 80}, 2 * 4 * 3),  # all of which fit in one batch
    ],
)
def test_a_shared_ledger_pays_for_the_further_default_runs_only_on_request(flags, runs):
    assert len(list(read_plan(None, flags)[0].runs())) == runs


def test_fedsgds_runs_are_still_found_under_their_earlier_label(regression):
    settings = QUICK | {"epsilons": [8], "seeds": 1, "trials": 0}
    runs = fedpriv.compare(regression(), **settings).runs
    assert runs["FedSGD, ε = 8"] is runs["FedSGD (all data), ε = 8"]


def test_a_dry_run_counts_what_is_left_and_neither_writes_nor_charges(cli, tiny, flags, tmp_path):
    arguments = flags(tiny | {"out": "out", "ledger": "all.jsonl", "seeds": 1, "trials": 1})
    arguments += ["--no-baseline", "--json"]
    facts = json.loads(cli("compare", *arguments, "--dry-run")[1])
    assert (facts["runs"], facts["trials"], facts["earlier_runs"]) == (2, 2, 0)
    assert list(tmp_path.iterdir()) == []
    cli("compare", *arguments)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json*")}
    facts = json.loads(cli("compare", *arguments, "--seeds=3", "--all-variants", "--dry-run")[1])
    assert (facts["runs"], facts["trials"], facts["earlier_runs"]) == (7, 1, 2)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.json*")} == before
