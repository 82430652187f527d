"""Starting from the model that ships with the package."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.numpy

import fedpriv
from fedpriv.runs.store import public_start
from fedpriv.runs.store.public_start import SHIPPED, read_public_start
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.text.families import LstmFamily

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture
def started(tiny):
    shape = {"vocabulary_size", "embedding_size", "state_size"}
    return {name: v for name, v in tiny.items() if name not in shape} | {"public_start": True}


def test_the_shipped_model_is_small():
    assert SHIPPED.stat().st_size < 1_000_000


def test_the_shipped_model_has_the_quick_presets_form():
    fixed = read_public_start().settings
    assert complete({}).flat(fixed) == fixed, "Rebuild it as fedpriv/models/NOTICE.md says."


def test_it_knows_english_without_transformers_or_a_word_list(started, monkeypatch):
    for module in ("transformers", "wordfreq"):
        monkeypatch.setitem(sys.modules, module, None)
    before = fedpriv.simulate(**started).summary["initial_metrics"]
    assert before["top1"] > 0.3  # on the corpus's four everyday phrases


def test_the_score_before_the_rounds_is_shown_and_the_statement_names_the_model(
    started, cli, flags
):
    del started["public_start"]
    out = cli("simulate", *flags(started), "--public-start", "--out=run")[1]
    labels = [line.split()[0] for line in out.splitlines() if "top-5" in line]
    assert labels == ["Before", "Scores"]
    notes = " ".join(json.loads(cli("statement", "run", "--json")[1])["caveat_notes"])
    source = read_public_start().source
    assert f"{source.public_start}, which learnt from text that {source.teacher}" in notes


def test_a_run_from_a_private_model_shows_that_models_score(tiny, tmp_path):
    first = fedpriv.simulate(**tiny, out=tmp_path / "first")
    second = fedpriv.simulate(**tiny, init=first.out)
    assert second.summary["initial_metrics"] == pytest.approx(first.metrics)


def test_a_run_resumes_from_its_own_copy(started, crash, tmp_path, monkeypatch):
    settings = started | {"seed": 0, "out": tmp_path / "run"}
    whole = fedpriv.simulate(**settings | {"out": None})
    assert crash(LstmFamily, "open_data", 1, lambda: fedpriv.simulate(**settings))
    monkeypatch.setattr(public_start, "SHIPPED", tmp_path / "gone")
    assert fedpriv.simulate(**settings, resume=True).metrics == whole.metrics


def test_a_run_goes_on_with_its_own_configuration_and_init(started, cli, tmp_path):
    first = fedpriv.simulate(**started, out=tmp_path / "first")
    _, out, _ = cli("simulate", "first/config.toml", "--init=first", "--workers=0", "--json")
    assert json.loads(out)["initial_metrics"] == pytest.approx(first.metrics)


@pytest.mark.parametrize("mechanism", ["poisson", "ftrl"])
def test_the_preset_treats_it_as_any_pretraining_on_other_text(mechanism):
    pretrained = complete({"mechanism": mechanism}, after_public=True)
    shipped = complete({"mechanism": mechanism, "public_start": True})
    assert (shipped.training, shipped.privacy) == (pretrained.training, pretrained.privacy)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state_size": 12}, "`state_size` is 64"),
        ({"vocabulary_size": 300}, "`vocabulary_size` is 1000"),
        ({"vocabulary": "private"}, "`vocabulary` is 'public'"),
        ({"language": "de"}, "`language` is 'en'"),
        ({"preset": "paper"}, "Keep the quick `preset`"),
        ({"preset": "characters"}, "belongs to the LSTM"),
        ({"model": "any"}, "belongs to the LSTM"),
    ],
)
def test_another_model_is_refused(started, changes, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(**started | changes)


def test_two_first_models_are_refused(started, tiny, tmp_path):
    fedpriv.simulate(**tiny, out=tmp_path / "first")
    with pytest.raises(fedpriv.InputError, match="not both"):
        fedpriv.simulate(**started, init=tmp_path / "first")


def test_a_later_format_is_refused(tmp_path, monkeypatch):
    content = json.loads(read_public_start().metadata()["fedpriv"]) | {"version": 2}
    safetensors.numpy.save_file({}, path := Path(tmp_path, "new"), {"fedpriv": json.dumps(content)})
    monkeypatch.setattr(public_start, "SHIPPED", path)
    with pytest.raises(fedpriv.InputError, match="upgrade"):
        read_public_start()
