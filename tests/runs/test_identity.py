"""A run's id, the code that trained it and its model's hash."""

import hashlib
import json

import pytest
import safetensors.torch

import fedpriv
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.identity import read_identity
from fedpriv.versions import source_digest

pytestmark = pytest.mark.usefixtures("blank_figures")

OWN = {"rounds": 3, "users_per_round": 10, "noise_multiplier": 1, "accountant": "rdp", "workers": 0}


def identity(path):
    return read_identity(RunFolder(path), RunFolder(path).read_manifest())


def change_model(path):
    tensors = safetensors.torch.load((path / "model.safetensors").read_bytes())
    safetensors.torch.save_file({k: v + 1 for k, v in tensors.items()}, path / "model.safetensors")


def test_a_run_records_its_id_its_version_and_its_models_hash(regression, cli, tmp_path):
    fedpriv.simulate(regression(), **OWN, out=tmp_path)
    expected = {
        "run_id": json.loads((tmp_path / "run.json").read_text())["id"],
        "version": cli("--version")[1].split()[1],
        "model_sha256": hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest(),
    }
    assert expected.items() <= json.loads((tmp_path / "summary.json").read_text()).items()
    assert identity(tmp_path).facts() == expected
    assert not identity(tmp_path).is_model_changed


def test_a_changed_model_is_noticed_and_keeps_the_recorded_hash(regression, tmp_path):
    run = fedpriv.simulate(regression(), **OWN, out=tmp_path)
    change_model(tmp_path)
    assert identity(tmp_path).is_model_changed
    assert identity(tmp_path).model_sha256 == run.summary["model_sha256"]


def test_the_source_hash_follows_content_and_names_but_not_the_place(tmp_path):
    def digest(place, name, text):
        (tmp_path / place).mkdir()
        (tmp_path / place / name).write_text(text)
        return source_digest(tmp_path / place)

    first = digest("a", "x.py", "1")
    assert digest("b", "x.py", "1") == first
    assert first not in (digest("c", "x.py", "2"), digest("d", "y.py", "1"))
