import json

import datasets
import pytest

import fedpriv
from fedpriv.runs.output import plot
from fedpriv.sweeps import folder

QUICK = {"rounds": 2, "users_per_round": 10, "accountant": "rdp", "workers": 0, "quiet": True}
ONCE = {"noise_multiplier": 1, "seeds": 1, "baseline": False}


@pytest.fixture(autouse=True)
def _no_image_files(monkeypatch):
    monkeypatch.setattr(plot, "plot_run", lambda *_: b"")
    monkeypatch.setattr(folder, "render", lambda *_: {})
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
