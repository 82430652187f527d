import csv
import json
import runpy
import shutil
from pathlib import Path

import datasets
import pytest

import fedpriv
from fedpriv.data.holdout import user_key
from fedpriv.runs.tasks.text import word_pairs as table_data
from fedpriv.sweeps import word_pair_tables

pytestmark = pytest.mark.usefixtures("blank_figures")

COMPATIBILITY = Path(__file__).parents[1] / "compatibility"


@pytest.fixture
def settings(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fedpriv.reports.files.render", lambda *_: {})
    monkeypatch.setattr("fedpriv.reports.page.render", lambda *_: {"svg": b""})
    values = {name: value for name, value in tiny.items() if name != "noise_multiplier"}
    # With everyone in the one round, no accountant has any work to do.
    values |= {"users_per_round": 50, "users": 50, "accountant": "auto", "delta": 1e-3}
    return values | {"rounds": 1, "algorithm": "fedavg", "seeds": 1, "out": tmp_path / "out"}


def kinds(ledger):
    return [charge.release.kind for charge in fedpriv.Ledger(ledger)]


def test_each_budget_and_seed_gets_a_table_wherever_results_are_shown(cli, flags, settings):
    status, out, _ = cli("compare", *flags(settings | {"epsilons": "4,8", "seed": 5}), "--json")
    tables, folder = json.loads(out)["word_pairs"], settings["out"]
    assert (status, [table["target_epsilon"] for table in tables]) == (0, [4, 8, None])
    for table, number in zip(tables[:2], ("001", "002"), strict=True):
        ledger = fedpriv.Ledger(folder / "word-pairs" / number / "ledger.jsonl")
        assert table["epsilon"] == ledger.epsilon(1e-3)
        assert 0.99 * table["target_epsilon"] < table["epsilon"] <= table["target_epsilon"]
    assert [table["private"] for table in tables] == [True, True, False]
    assert {(table["seed"], *table["caveats"]) for table in tables} == {(5, "seeded")}
    listed = list(csv.DictReader((folder / "word-pairs.csv").open()))
    assert [float(row["top1"]) for row in listed] == [table["top1"] for table in tables]
    assert {row["algorithm"] for row in csv.DictReader((folder / "curves.csv").open())} == {
        "fedavg"
    }
    for text in ("Word-pair table, ε = 4", f"{tables[0]['top1']:.2%}", "Most frequent word"):
        assert text in (folder / "report.html").read_text("utf-8")

    again = fedpriv.compare(out=folder, resume=True, workers=0)
    assert [table["top1"] for table in again.word_pairs] == [table["top1"] for table in tables]
    assert "Word-pair table, no noise" in repr(again)
    figure = again.plot()
    assert "Word-pair table" in [
        text.get_text() for text in figure.subfigs[0].legends[0].get_texts()
    ]
    curve = figure.axes[0].containers[-1].lines[0]
    assert curve.get_xydata().tolist() == [[t["epsilon"], t["top1"]] for t in tables[:2]]


def test_it_counts_1600_words_of_the_training_users_and_is_scored_as_the_runs_are(settings):
    def text(share):
        if share < 0.15:  # held out
            return "the man " * 30
        if share < 0.25:  # for validation: the table should miss only "day"
            return "the man the man the day"
        if share >= 0.5:  # public
            return "the day " * 900
        return "the life " * 200 + "the man " * 600 + "the day " * 2000

    names = [f"user{number}" for number in range(60)]
    rows = [{"user": name, "text": text(user_key(name) / 2**64)} for name in names]
    settings |= {"data": datasets.Dataset.from_list(rows), "users": None, "users_per_round": 2}
    settings |= {"validation": 0.1, "score_on": "validation", "public_users": 0.5}
    comparison = fedpriv.compare(noise_multiplier=0, public_rounds=1, **settings)
    assert [table["top1"] for table in comparison.word_pairs] == [5 / 6]
    (charge,) = fedpriv.Ledger(settings["out"] / "word-pairs/001/ledger.jsonl")
    assert (charge.scope.held_out, charge.scope.public_users) == (0.25, 0.5)


def test_beside_given_noise_it_has_the_runs_true_epsilon_and_a_limited_vocabulary(
    settings, monkeypatch
):
    monkeypatch.setattr(table_data, "MOST_WORDS", 40)
    variants = {"private": {"noise_multiplier": 2}, "hardly": {"noise_multiplier": 0.01}}
    comparison = fedpriv.compare(variants=variants, **settings)
    ((table,), (run, _)) = comparison.word_pairs, comparison.table
    assert 0.99 * run["epsilon"] < table["epsilon"] <= run["epsilon"]
    assert "the first 40 words of the vocabulary" in repr(comparison)


def test_it_does_not_use_the_words_that_a_run_paid_for(settings):
    private = {"vocabulary": "private", "vocabulary_epsilon": 20, "epsilon": 30}
    comparison = fedpriv.compare(baseline=False, **settings | private)
    (found,) = settings["out"].glob("runs/*/vocabulary.txt")
    assert len(found.read_text().split()) < 20
    assert comparison.word_pairs[0]["words"] == 300
    assert "300 most frequent words of the public list" in repr(comparison)


def test_a_shared_ledger_pays_for_tables_only_on_request(cli, flags, settings, tmp_path):
    capped = settings | {"epsilon": 2, "ledger": "all.jsonl", "ledger_cap": 3}
    for vocabulary in ({}, {"vocabulary": "private", "ledger_cap": 2}):
        arguments = [*flags(capped | vocabulary), "--no-baseline", "--word-pairs"]
        status, _, err = cli("compare", *arguments)
        assert (status, "leaving out --word-pairs" in err) == (2, True)
        assert list(tmp_path.iterdir()) == []
    assert cli("compare", *flags(capped), "--no-baseline")[0] == 0
    assert kinds("all.jsonl") == ["round"]

    roomy = capped | {"ledger": "more.jsonl", "ledger_cap": 5, "out": "more"}
    out = cli("compare", *flags(roomy), "--no-baseline", "--word-pairs")[1]
    assert kinds("more.jsonl") == ["round", "word_pairs"]
    assert f"stands at {fedpriv.Ledger('more.jsonl').guarantee(1e-3)}" in out
    statement = fedpriv.statement("more.jsonl")
    assert "1 × a word-pair table" in repr(statement)
    assert statement.shared_ledger["cap_holds"]


def test_an_interrupted_table_is_charged_again_and_a_finished_one_never(settings, crash, tmp_path):
    shared = tmp_path / "all.jsonl"
    settings |= {"epsilons": [2, 4], "baseline": False, "ledger": shared, "word_pairs": True}
    assert crash(word_pair_tables, "write_document", 2, lambda: fedpriv.compare(**settings))
    shutil.rmtree(settings["out"] / "word-pairs/002")  # the shared ledger still knows its charge
    comparison = fedpriv.compare(out=settings["out"], resume=True, workers=0)
    assert kinds(shared).count("word_pairs") == 3
    assert [table["epsilon"] > table["target_epsilon"] for table in comparison.word_pairs] == [
        False,
        True,
    ]
    assert "1 of the tables were cut off and charged again" in repr(comparison)
    assert fedpriv.compare(**settings).word_pairs == comparison.word_pairs
    assert kinds(shared).count("word_pairs") == 3

    shared.write_bytes(b"".join(shared.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(fedpriv.InputError, match="has lost some"):
        fedpriv.compare(**settings)


def test_a_comparison_of_an_earlier_release_gets_one_only_on_request(cli, settings, tmp_path):
    record = runpy.run_path(COMPATIBILITY / "record.py")
    record["unpack"](COMPATIBILITY / "v2.zip", tmp_path)
    same_command = record["FINISHED"][0].split()
    assert cli(*same_command)[0] == 0
    assert not (tmp_path / "comparison/word-pairs").exists()
    assert cli(*same_command, "--word-pairs")[0] == 0
    assert (tmp_path / "comparison/word-pairs.csv").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"held_out": 0}, "nobody to score"),
        ({"variants": {"a": {}, "b": {"eval_tokens": 40}}}, "differ in `eval_tokens`"),
        ({"word_pairs": "yes"}, "true or false"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_run(settings, changes, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.compare(**settings | {"word_pairs": True} | changes)
    assert not settings["out"].exists()


@pytest.mark.parametrize(
    "model", [{"preset": "images"}, {"preset": "characters"}, {"model": "a/b"}, {"task": "a:b"}]
)
def test_no_other_model_has_one(model, corpus):
    data = {} if "task" in model else {"data": corpus}
    with pytest.raises(fedpriv.InputError, match="only for the LSTM that predicts whole words"):
        fedpriv.compare(word_pairs=True, **model, **data)


def test_it_can_be_switched_off(settings):
    assert fedpriv.compare(noise_multiplier=0, word_pairs=False, **settings).word_pairs == []
    assert not (settings["out"] / "word-pairs").exists()
