import hashlib
import json
import pickle
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

import datasets
import pytest
import safetensors.torch
import torch
from PIL import Image

import fedpriv
from fedpriv.runs.output import per_user_plot, plot
from fedpriv.runs.output.progress import Display
from fedpriv.runs.store.documents import to_json

ARCHIVES = Path(__file__).parents[1] / "compatibility"
QUICK = {"rounds": 3, "users_per_round": 10, "noise_multiplier": 1, "accountant": "rdp"}
QUICK |= {"workers": 0, "quiet": True}


@pytest.fixture(autouse=True)
def _no_plot_for_each_run(monkeypatch):
    monkeypatch.setattr(plot, "plot_run", lambda *_: b"")
    monkeypatch.setattr(per_user_plot, "plot_per_user", lambda *_: b"")


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_loaded_run_and_one_without_a_folder_agree_with_the_commands(cli, tiny, corpus, tmp_path):
    (data := tmp_path / "chat.jsonl").write_bytes(corpus.read_bytes())
    settings = tiny | {"data": data, "seed": 0}
    unsaved, saved = (fedpriv.simulate(out=out, **settings) for out in (None, "run"))
    data.unlink()
    before = files(tmp_path)
    loaded = fedpriv.load("run")
    printed = json.loads(cli("statement", "run", "--json")[1])
    words = json.loads(cli("predict", "run", "i want to", "--json")[1])["suggestions"]
    assert json.loads(to_json(asdict(loaded.statement()))) == printed
    for run in (unsaved, loaded):
        assert (run.epsilon, run.metrics, run.history) == (
            saved.epsilon,
            saved.metrics,
            saved.history,
        )
        assert run.model.embedding.equal(saved.model.embedding)
        assert [word for word, _ in run.predict("i want to")] == words
        assert run.statement()["model_sha256"] == printed["model_sha256"]
        assert list(run.plot().axes[1].lines[0].get_ydata()) == [x["epsilon"] for x in run.history]
    assert files(tmp_path) == before
    with pytest.raises(fedpriv.InputError, match="leave out `task`"):
        fedpriv.load("run", task="any:task")


def test_a_tasks_run_has_its_model_only_with_the_task(regression, tmp_path):
    run = fedpriv.simulate(regression(), out=tmp_path / "run", **QUICK)
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    (tmp_path / "code.py").write_text("raise SystemExit('imported')")
    manifest["settings"]["task"] = f"{tmp_path}/code.py:task"
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    loaded = fedpriv.load(run.out)
    assert loaded.statement().epsilon == loaded.epsilon == run.epsilon
    with pytest.raises(fedpriv.InputError, match=r"load\(path, task=task\)"):
        _ = loaded.model
    with pytest.raises(fedpriv.InputError, match=r"run.model\(inputs\)"):
        loaded.predict("text")
    assert fedpriv.load(run.out, regression()).model.weight.equal(run.model.weight)
    with pytest.raises(fedpriv.InputError, match="another model"):
        _ = fedpriv.load(run.out, regression(model=lambda: torch.nn.Linear(3, 1))).model


def test_an_export_has_the_weights_that_its_epsilon_is_of(regression, tmp_path):
    run = pickle.loads(pickle.dumps(fedpriv.simulate(regression(), **QUICK)))
    released = run.model.weight.detach().clone()
    torch.nn.init.zeros_(run.model.weight)
    out = run.export(tmp_path / "export")
    assert safetensors.torch.load_file(out / "model.safetensors")["weight"].equal(released)
    assert json.loads((out / "model.json").read_text())["privacy"]["epsilon"] == run.epsilon
    digest = hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
    assert run.statement().model_sha256 == digest


def test_an_unfinished_run_loads_with_what_it_has_spent(regression, crash_before_round, tmp_path):
    assert crash_before_round(3, lambda: fedpriv.simulate(regression(), out=tmp_path, **QUICK))
    run = fedpriv.load(tmp_path, task=regression())
    plan = fedpriv.plan(
        users=20, users_per_round=10, noise_multiplier=1, rounds=2, accountant="rdp"
    )
    assert (run.epsilon, len(run.history)) == (pytest.approx(plan.epsilon), 2)
    assert "is unfinished, after 2 of 3 rounds" in run._repr_html_()


@pytest.mark.parametrize("archive", sorted(path.name for path in ARCHIVES.glob("*.zip")))
def test_the_runs_of_earlier_releases_load(archive, tmp_path):
    runpy.run_path(ARCHIVES / "record.py")["unpack"](ARCHIVES / archive, tmp_path)
    (finished,) = tmp_path.glob("comparison/runs/001-*")
    epsilon = json.loads((finished / "summary.json").read_text())["epsilon"]
    assert fedpriv.load(finished).epsilon == pytest.approx(epsilon, rel=1e-4)
    for name in ("sampled", "ftrl"):
        run = fedpriv.load(tmp_path / name)
        assert "is unfinished" in run._repr_html_()
        assert len(run.predict("how are", top=2)) == 2
    with pytest.raises(fedpriv.InputError, match="is a comparison"):
        fedpriv.load(tmp_path / "comparison")


def test_the_display_escapes_names_and_gives_epsilon_its_caveats(regression):
    task = regression(evaluate=lambda net: {"<script>": 1})
    run = fedpriv.simulate(task, seed=0, **QUICK)
    assert "&lt;script&gt;" in run._repr_html_()
    assert "<script>" not in run._repr_html_()
    for shown in (run._repr_html_(), run.statement()._repr_html_(), str(run.statement())):
        assert "Seeded: the noise can be reproduced" in shown
    assert "seeded" in repr(run)


def test_a_notebook_without_widgets_gets_lines_of_progress(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setattr("rich.jupyter.display", lambda _, text: shown.append(text))
    shown = []
    with Display(quiet=False) as display:
        display.begin(0, 2)
        display.round_done(1, None, {})
    assert shown == ["Public round 1/2\n"]


def test_images_in_memory_are_tuned_on_validation_users_and_predict(tmp_path):
    def images(writers):
        pictures = [Image.new("L", (2, 2), 8 * writer) for writer in writers]
        rows = {
            "image": pictures,
            "label": [w % 2 for w in writers],
            "user": list(map(str, writers)),
        }
        return datasets.Dataset.from_dict(rows)

    settings = QUICK | {"preset": "images", "network": "logistic", "rounds": 1}
    settings |= {"data": images(range(24)), "test_data": images(range(24, 28))}
    comparison = fedpriv.compare(variants={"a": {}}, trials=2, seeds=1, baseline=False, **settings)
    assert "on validation users" in repr(comparison)
    legend = comparison.plot().subfigs[0].legends[0]
    assert "most frequent class" in [text.get_text() for text in legend.get_texts()]
    Image.new("L", (2, 2)).save(tmp_path / "one.png")
    assert sorted(dict(fedpriv.simulate(**settings).predict(tmp_path / "one.png"))) == ["0", "1"]
    settings |= {"test_data": images(range(4)), "allow_test_overlap": True}
    statement = fedpriv.simulate(**settings).statement()
    assert (statement.private, "VOID" in statement.summary) == (False, True)
