import itertools
import json

import datasets
import pytest

import fedpriv
from fedpriv.runs.output import per_user_plot, plot

QUICK = {"rounds": 2, "users_per_round": 10, "accountant": "rdp", "workers": 0, "quiet": True}
ONCE = {"noise_multiplier": 1, "seeds": 1, "baseline": False}


@pytest.fixture(autouse=True)
def _no_image_files(monkeypatch):
    monkeypatch.setattr(plot, "plot_run", lambda *_: b"")
    monkeypatch.setattr(per_user_plot, "plot_per_user", lambda *_: b"")
    monkeypatch.setattr("fedpriv.reports.files.render", lambda *_: {})
    monkeypatch.setattr("fedpriv.reports.page.render", lambda *_: {"svg": b""})


def first_weight(net):
    return {"weight": net.weight[0, 0].item()}


def test_variants_of_a_task_override_the_shared_settings(regression, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task, shared = regression(evaluate=first_weight), QUICK | {"seed": 3, "client_lr": 0.3}
    variants = {"plain": {}, "slow": {"client_lr": 0.01}}
    comparison = fedpriv.compare(task, variants=variants, **ONCE, **shared)
    alone = [fedpriv.simulate(task, noise_multiplier=1, **shared | v) for v in variants.values()]
    assert [(row["variant"], row["epsilon"], row["weight"]) for row in comparison.table] == [
        (name, run.epsilon, run.metrics["weight"])
        for name, run in zip(variants, alone, strict=True)
    ]
    assert comparison.runs["slow"][0].model.weight.equal(alone[1].model.weight)
    assert "Seeded: the noise" in comparison._repr_html_()
    assert (comparison.out, list(tmp_path.iterdir())) == (None, [])
    assert "They are seeded" in repr(comparison)
    assert comparison.plot()._repr_png_().startswith(b"\x89PNG")


def test_the_same_call_continues(regression, crash_before_round, tmp_path):
    settings = QUICK | ONCE | {"out": tmp_path / "out", "ledger": tmp_path / "all.jsonl"}
    settings["variants"] = {"a": {}, "b": {"update_transform": lambda update: update / 2}}
    assert crash_before_round(4, lambda: fedpriv.compare(regression(), **settings))
    with pytest.raises(fedpriv.InputError, match="Task from Python"):
        fedpriv.compare(out=tmp_path / "out", resume=True)
    assert len(fedpriv.compare(regression(), **settings).table) == 2
    assert (
        len(fedpriv.compare(regression(), out=tmp_path / "out", resume=True, workers=0).table) == 2
    )
    assert len(fedpriv.Ledger(tmp_path / "all.jsonl")) == 4
    assert (tmp_path / "out/report.html").exists()


def test_a_dataset_in_memory_gives_what_its_file_gives(tiny, corpus):
    rows = datasets.Dataset.from_list(list(map(json.loads, corpus.read_text().splitlines())))
    variants = {"memory": {}, "file": {"data": corpus}}
    settings = tiny | ONCE | {"data": rows, "seed": 0, "rounds": 1}
    memory, file = fedpriv.compare(variants=variants, **settings).table
    assert memory["perplexity"] == file["perplexity"]


def test_tuning_calls_only_validate_and_the_runs_only_evaluate(regression):
    calls = []

    def scoring(name):
        return lambda net: calls.append(name) or {"loss": abs(first_weight(net)["weight"] - 1)}

    public = regression(users=6).data
    task = regression(evaluate=scoring("test"), validate=scoring("validation"), public=public)
    settings = QUICK | ONCE | {"public_rounds": 1, "public_users_per_round": 3}
    comparison = fedpriv.compare(task, variants={"a": {}}, trials=2, **settings)
    assert [name for name, _ in itertools.groupby(calls)] == ["validation", "test"]
    assert "`validate` alone; whoever that scores on is not protected" in repr(comparison)


def test_tuning_on_the_test_set_is_said_plainly(regression):
    task = regression(evaluate=first_weight)
    comparison = fedpriv.compare(task, variants={"a": {}}, trials=2, **QUICK, **ONCE)
    assert "the results are optimistic" in repr(comparison)


def test_one_run_can_be_scored_on_validation(regression):
    task = regression(evaluate=lambda net: 1 / 0, validate=lambda net: {"score": 7})
    run = fedpriv.simulate(task, score_on="validation", noise_multiplier=1, **QUICK)
    assert (run.metrics, run.summary["initial_metrics"]) == ({"score": 7}, {"score": 7})
    assert "whoever it scores on is not protected" in " ".join(run.summary["notes"])
    with pytest.raises(fedpriv.InputError, match="task's validate fails"):
        fedpriv.simulate(
            regression(validate=task.evaluate), score_on="validation", noise_multiplier=1, **QUICK
        )
    with pytest.raises(fedpriv.InputError, match="with a `validate`"):
        fedpriv.simulate(regression(), score_on="validation", **QUICK)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (["a"], "under its name"),
        ({}, "under its name"),
        ({"a": {"clip_nrom": 1}}, "did you mean 'clip_norm'"),
        ({"a": {"seed": 1}}, "same for all runs"),
        ({"a": {"task": "x:y"}}, "names a `task` too"),
        ({"a": {}, "b": {"unroll": 3}}, "your own Task"),
    ],
)
def test_bad_variants_are_refused_before_any_run(regression, tmp_path, variants, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.compare(regression(), variants=variants, out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()
