"""Data sets on the Hub, which a folder for each commit stands in for."""

import json
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest
from PIL import Image

import fedpriv
from fedpriv import InputError
from fedpriv.runs.store.checkpoint import Checkpoint

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(save, corpus, tmp_path, monkeypatch):
    """Serve two commits, of 60 users and of one. `downloaded` is the copy in datasets' cache."""
    monkeypatch.setenv("FEDPRIV_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    save(corpus.read_bytes(), f"{OLD}/train.jsonl")
    save('{"user": "7", "text": "two"}', f"{NEW}/train.jsonl")
    served, load = SimpleNamespace(main=OLD, v2=NEW, downloaded=None), datasets.load_dataset

    def info(_, name, revision):
        assert not huggingface_hub.constants.HF_HUB_OFFLINE
        return SimpleNamespace(sha=getattr(served, revision or "main"))

    def builder(name, config):
        if served.downloaded is None:
            raise ConnectionError("offline")
        return SimpleNamespace(hash=served.downloaded)

    def load_commit(name, config, revision, **options):
        return load(str(tmp_path / revision), config, **options)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", info)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(datasets, "load_dataset", load_commit)
    return served


def users(cli, name):
    status, out, err = cli("data", name, "--json")
    return json.loads(out)["users"] if status == 0 else err


def test_a_revision_can_be_pinned_and_is_shown(hub, cli):
    assert [users(cli, f"owner/chat{pin}") for pin in ("", "@v2", f"@{NEW}")] == [60, 1, 1]
    assert f"owner/chat at revision {OLD}" in cli("data", "owner/chat")[1]


def test_prepared_data_are_read_offline(hub, cli, monkeypatch):
    assert users(cli, "owner/chat") == 60
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert users(cli, "owner/chat") == users(cli, f"owner/chat@{OLD}") == 60
    assert "HF_HUB_OFFLINE" in users(cli, "owner/other")


def test_a_downloaded_copy_is_read_offline_but_never_as_another_revision(
    hub, words_in, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.downloaded = NEW
    assert words_in("hf:owner/chat") == {"7": "two"}
    with pytest.raises(InputError, match="another revision"):
        words_in(f"hf:owner/chat@{OLD}")


def test_a_run_records_its_revision_and_resumes_on_it(hub, tiny, tmp_path, crash):
    settings = tiny | {"data": "owner/chat", "out": tmp_path / "run", "quiet": True}
    assert crash(Checkpoint, "save", 3, lambda: fedpriv.simulate(**settings))
    stored = json.loads((tmp_path / "run/run.json").read_text())
    assert stored["revisions"] == {"hf:owner/chat": f"hf:owner/chat@{OLD}"}
    hub.main = NEW
    assert fedpriv.simulate(**settings, resume=True).epsilon > 0


def test_images_and_their_test_split_are_streamed_at_one_commit(hub, tmp_path):
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["dark", "light"])}
    hub.main = "c" * 40
    for split, greys in {"train": range(40), "test": [50, 200, 250]}.items():
        rows = [{"img": Image.new("L", (4, 4), grey), "label": int(grey > 99)} for grey in greys]
        table = datasets.Dataset.from_list(rows, datasets.Features(features))
        table.to_parquet(tmp_path / hub.main / f"{split}.parquet")
    run = fedpriv.simulate(
        preset="images",
        data="someone/images",
        test_data="someone/images",
        partition="iid",
        partitions=10,
        rounds=1,
        noise_multiplier=0,
        workers=0,
        out=tmp_path / "run",
    )
    manifest = json.loads((run.out / "run.json").read_text())
    assert run.summary["baseline_accuracy"] == 2 / 3
    assert manifest["revisions"] == {"hf:someone/images": f"hf:someone/images@{hub.main}"}
    assert manifest["model_facts"]["classes"] == ["dark", "light"]
