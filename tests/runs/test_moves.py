"""A project that has moved, with its data and its shared ledger, goes on from its new paths."""

import json
import shutil
from pathlib import Path

import pytest

import fedpriv
from fedpriv.errors import InputWarning

pytestmark = pytest.mark.usefixtures("blank_figures")


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("fedpriv.reports.files.render", lambda *_: {})
    monkeypatch.setattr("fedpriv.reports.page.render", lambda *_: {"svg": b""})


def paths(project):
    names = {"data": "chat.jsonl", "vocabulary": "words.txt", "ledger": "all.jsonl", "out": "run"}
    return {setting: f"{project}/{name}" for setting, name in names.items()}


@pytest.fixture
def settings(cli, tiny, corpus):
    """The settings of a project in the folder "old"."""
    Path("old").mkdir()
    shutil.copy(corpus, "old/chat.jsonl")
    Path("old/words.txt").write_text("what\nis\nyour\nname\nthank\nyou\n")
    return {name: tiny[name] for name in tiny if name != "vocabulary_size"} | paths("old")


@pytest.fixture
def interrupted(settings, crash_before_round):
    assert crash_before_round(3, lambda: fedpriv.simulate(**settings))


def resume(**given):
    return fedpriv.simulate(**given, resume=True, workers=0)


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_a_run_resumes_from_its_new_paths_and_remembers_them(cli, interrupted, move):
    move("old", "new")
    run = resume(**paths("new"))
    assert (run.summary["rounds"], len(fedpriv.Ledger("new/all.jsonl"))) == (4, 4)
    assert json.loads(cli("statement", "new/run", "--json")[1])["shared_ledger"]["releases"] == 4
    assert "/old/" not in Path("new/run/config.toml").read_text()


def test_a_renamed_file_is_accepted_only_if_the_old_one_is_gone(interrupted):
    shutil.copy("old/chat.jsonl", "old/renamed.jsonl")
    with pytest.raises(fedpriv.InputError, match="cannot change"):
        resume(out="old/run", data="old/renamed.jsonl")
    Path("old/chat.jsonl").unlink()
    assert resume(out="old/run", data="old/renamed.jsonl").summary["rounds"] == 4


def test_a_move_never_loses_a_charge(settings, interrupted):
    shutil.copytree("old", "new")
    stored = Path("new/run/run.json").read_bytes()
    fedpriv.simulate(**settings | {"out": "old/later"})
    with pytest.raises(fedpriv.InputError, match="lacks charges"):
        resume(**paths("new"))
    shutil.rmtree("old")
    Path("new/all.jsonl").unlink()
    with pytest.raises(fedpriv.InputError, match="is missing"):
        resume(**paths("new"))
    fedpriv.Ledger("new/all.jsonl")
    with pytest.raises(fedpriv.InputError, match="lost some of this run's charges"):
        resume(**paths("new"))
    assert Path("new/run/run.json").read_bytes() == stored


def test_a_run_starts_from_one_that_has_moved(settings):
    fedpriv.simulate(**settings, public_users=0.2, public_rounds=1)
    shutil.move("old", "new")
    child = fedpriv.simulate(**settings | paths("new") | {"init": "new/run", "out": "new/child"})
    assert (len(child.ledger), child.summary["ledger_caveats"].count("held_out")) == (8, 0)


@pytest.mark.parametrize("whole_command", [True, False])
def test_a_comparison_goes_on_after_a_move(cli, flags, settings, crash_before_round, whole_command):
    options = ["--seeds=1", "--trials=0", "--no-baseline"]
    assert crash_before_round(6, lambda: cli("compare", *flags(settings), *options))
    shutil.move("old", "new")
    again = [*flags(settings | paths("new")), *options]
    if not whole_command:
        again = [*flags(paths("new")), "--resume", "--workers=0"]
    status, out, err = cli("compare", *again)
    assert (status, "The shared ledger, with all of them" in out) == (0, True), err
    assert len(fedpriv.Ledger("new/all.jsonl")) == 8


@pytest.mark.parametrize("command", ["simulate", "pretrain"])
def test_an_empty_folder_has_nothing_to_resume(cli, command):
    Path("empty").mkdir()
    status, _, err = cli(command, "--resume", "--out=empty", "--workers=0")
    assert (status, "Nothing to resume" in err, list(Path("empty").iterdir())) == (2, True, [])


def test_a_copied_ledger_gets_a_warning_and_a_statement_names_the_one_it_read(cli, interrupted):
    shutil.copytree("old", "new")
    assert "/old/all.jsonl" in "".join(cli("statement", "new/run")[1].split())
    with pytest.warns(InputWarning, match="still there"):
        resume(**paths("new"))
