import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fedpriv
from fedpriv.data.tokens import portable_rules, tokenize
from fedpriv.nextword.onnx_graph import step_model
from fedpriv.training.parameters import to_arrays

onnx = pytest.importorskip("onnx")
EXAMPLE = Path(__file__).parents[2] / "clients/suggest.py"
TEXTS = ["", "I want to", "Thanks! How ARE", "see www.a.b/c. zzz what", "a b. " + "you " * 14]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(EXAMPLE)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("export") / "run"
    return fedpriv.simulate(**tiny | {"rounds": 20, "noise_multiplier": 0.05}, out=out)


@pytest.mark.parametrize(("name", "tolerance"), [("model.onnx", 1e-4), ("model.int8.onnx", 0.15)])
def test_stepping_with_explicit_state_gives_the_models_logits(
    cli, trained, example, tmp_path, name, tolerance
):
    status, out, _ = cli("export", trained.out, "--out", "export", "--json")
    assert (status, json.loads(out)["out"]) == (0, str(tmp_path / "export"))
    session = example["onnxruntime"].InferenceSession(tmp_path / "export" / name)
    inputs = np.random.default_rng(0).integers(0, 303, (7, 10))
    expected = trained.model(torch.from_numpy(inputs)).detach().numpy()
    assert expected.std() > 1
    hidden = cell = np.zeros((7, 12), np.float32)
    for step, word in enumerate(inputs.T):
        logits, hidden, cell = session.run(None, {"word": word, "hidden": hidden, "cell": cell})
        assert np.sqrt(np.mean((logits - expected[:, step]) ** 2)) < tolerance


@pytest.mark.parametrize("quantized", [False, True])
def test_the_graph_has_only_standard_operators_and_one_embedding(trained, quantized):
    shape = trained.model.shape
    model = onnx.load_from_string(step_model(shape, to_arrays(trained.model), quantized=quantized))
    onnx.checker.check_model(model, full_check=True)
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 17)]
    matrices = [sorted(weight.dims) for weight in model.graph.initializer]
    assert matrices.count([shape.embedding, shape.vocabulary]) == 1


def test_the_example_suggests_what_predict_does_without_torch(cli, trained, example, tmp_path):
    cli("export", trained.out, "--out", "export")
    for text in TEXTS:
        predicted = json.loads(cli("predict", trained.out, text, "--json")[1])["suggestions"]
        assert example["suggest"](tmp_path / "export", text) == predicted
    blocked = "import runpy, sys; sys.modules.update(torch=None, fedpriv=None); sys.argv.pop(0); "
    command = [sys.executable, "-c", blocked + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    out = subprocess.check_output([*command, EXAMPLE, "export", text], text=True)
    assert out.split() == predicted
    about = json.loads((tmp_path / "export/model.json").read_text())
    assert about["privacy"]["epsilon"] == trained.epsilon
    assert cli("export", trained.out, "--out", "export")[0] == 2


def test_an_export_can_be_traced_checked_and_used_by_itself(cli, trained, tmp_path):
    facts = json.loads(cli("export", trained.out, "--out", "export", "--json")[1])
    about = json.loads((tmp_path / "export/model.json").read_text())
    assert about["run"] == {key: trained.summary[key] for key in about["run"]}
    assert about["run"].keys() == {"run_id", "version", "model_sha256"}
    measured = facts["scores"]["files"]
    assert measured["model.onnx"] == pytest.approx(trained.metrics, rel=1e-4)
    assert (
        0 < abs(measured["model.int8.onnx"]["perplexity"] / trained.metrics["perplexity"] - 1) < 0.1
    )
    assert "Attribution-ShareAlike 4.0" in (tmp_path / "export/NOTICE.txt").read_text()

    shipped, folder = runpy.run_path(tmp_path / "export/suggest.py"), tmp_path / "export"
    assert [shipped["failed_vectors"](folder, name) for name in measured] == [[], []]
    ranked = shipped["suggest"](folder, "i want", 300)
    assert shipped["complete"](folder, "I want Th") == [w for w in ranked if w.startswith("th")][:5]
    assert shipped["complete"](folder, "i want ") == ranked[:5]
    (folder / "vocabulary.txt").write_text("extra\n" + (folder / "vocabulary.txt").read_text())
    assert "i want to" in shipped["failed_vectors"](folder)


@pytest.mark.parametrize("rows_left", [0, 300])
def test_no_score_is_claimed_if_the_test_data_are_gone_or_changed(
    cli, tiny, corpus, tmp_path, rows_left
):
    (data := tmp_path / "chat.jsonl").write_text(corpus.read_text())
    (words := tmp_path / "words.txt").write_text("you\nto\n")
    settings = {name: value for name, value in tiny.items() if name != "vocabulary_size"}
    run = fedpriv.simulate(**settings | {"data": data, "vocabulary": words}, out=tmp_path / "run")
    data.unlink()
    if rows_left:
        data.write_text("".join(corpus.read_text().splitlines(keepends=True)[:rows_left]))
    before = {path: path.read_bytes() for path in run.out.iterdir()}
    scores = json.loads(cli("export", "run", "--out=export", "--json")[1])["scores"]
    assert (scores["run"], scores["files"]) == (run.metrics, {})
    assert "not at hand" in scores["not_measured"]
    assert "does not know its licence" in " ".join(
        (tmp_path / "export/NOTICE.txt").read_text().split()
    )
    assert {path: path.read_bytes() for path in run.out.iterdir()} == before


@pytest.mark.parametrize("language", ["en", "fr", "de", "hi"])
def test_the_exported_rules_cut_text_as_training_did(example, language):
    rules = json.loads(json.dumps(portable_rules(language)))
    text = "L’été &amp;amp; I’m GROẞ… see https://x.y/z?! 3.14 ﬁne\r\n<user> नमस्ते। a_b"
    assert example["tokenize"](text, rules) == tokenize(text, language)
