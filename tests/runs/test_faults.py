"""Full disks and damaged files. Each ends in a correct resume or a clear refusal."""

import errno
import itertools
import os
import resource
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.privacy import round_noise
from fedpriv.runs.store.checkpoint import Checkpoint
from fedpriv.runs.store.run_store import RunStore

pytestmark = pytest.mark.usefixtures("blank_figures")

RUN = {"rounds": 2, "users_per_round": 10, "accountant": "rdp", "workers": 0, "seed": 0}
RUN |= {"noise_multiplier": 1, "eval_every": 1}


@pytest.fixture(autouse=True)
def draws(monkeypatch):
    """Every noise vector that is drawn."""
    drawn, real = [], round_noise.gaussian_noise

    def recorded(*given):
        drawn.append(tuple(noise := real(*given)))
        return noise

    monkeypatch.setattr(round_noise, "gaussian_noise", recorded)
    return drawn


class Filling:
    """A file on a disk that has room for only half of the nth write."""

    def __init__(self, file, writes, nth):
        self._file, self._writes, self._nth = file, writes, nth

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()

    def write(self, content):
        if (number := next(self._writes)) < self._nth:
            return self._file.write(content)
        self._file.write(content[: len(content) // 2 * (number == self._nth)])
        raise OSError(errno.ENOSPC, "No space left on device")


def fill_disk(patch, nth):
    writes, real = itertools.count(1), Path.open

    def fragile(path, mode="r", *more, **options):
        file = real(path, mode, *more, **options)
        return file if "r" in mode else Filling(file, writes, nth)

    patch.setattr(Path, "open", fragile)


@pytest.mark.parametrize("kind", ["poisson", "ftrl", "banded"])
def test_a_disk_that_fills_at_any_write(regression, tmp_path, monkeypatch, draws, kind):
    for nth in itertools.count(1):
        (out := tmp_path / f"run-{nth}").mkdir()
        settings = RUN | {"mechanism": kind, "out": out, "ledger": tmp_path / f"all-{nth}"}
        settings |= {"bands": 2} if kind == "banded" else {}
        draws.clear()
        with monkeypatch.context() as patch, suppress(OSError, fedpriv.InputError):
            fill_disk(patch, nth)
            fedpriv.simulate(regression(), **settings, snapshot_every=2)
            break
        run = fedpriv.simulate(regression(), **settings, snapshot_every=2, resume=True)
        assert [line["round"] for line in run.history] == [1, 2]
        assert len(set(draws)) == len(draws) <= len(run.ledger)
        assert set(map(id_of, run.ledger)) <= set(map(id_of, fedpriv.Ledger(settings["ledger"])))
        assert not list(Path(os.environ["FEDPRIV_STATE"]).glob(f"*{next(iter(run.ledger)).run}*"))
        assert (out / "snapshots/round-2.safetensors").exists()
    assert nth > 20


def id_of(charge):
    return charge.id


def test_a_full_disk_is_explained(cli, tiny, flags, monkeypatch):
    fedpriv.simulate(**tiny)  # so that the text is prepared
    fill_disk(monkeypatch, 12)
    status, _, err = cli("simulate", *flags(tiny))
    assert (status, "disk is full" in err, "--resume" in err) == (1, True, True)


def damaged(content):
    for at in range(0, len(content), max(len(content) // 25, 1)):
        yield content[:at]
        yield content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
    yield from (
        content[:-1],
        content[:-2],
        content[:-1] + b"\0",
        content[:-500] + bytes(500),
        content + content[-400:],
    )


@pytest.mark.parametrize("name", ["ledger.jsonl", "checkpoint.safetensors", "metrics.jsonl"])
def test_a_file_cut_or_corrupted_anywhere(regression, tmp_path, crash_before_round, draws, name):
    settings, task, original = RUN | {"rounds": 3}, regression(), tmp_path / "original"
    assert crash_before_round(3, lambda: fedpriv.simulate(task, **settings, out=original))
    before, whole, refusals = list(draws), fedpriv.simulate(task, **settings), 0
    for number, content in enumerate(damaged((original / name).read_bytes())):
        out = shutil.copytree(original, tmp_path / str(number))
        (out / name).write_bytes(content)
        draws.clear()
        try:
            run = fedpriv.simulate(task, **settings, out=out, resume=True)
        except fedpriv.InputError as error:
            refusals += name in str(error)
            assert (name in str(error), (out / name).read_bytes(), draws) == (True, content, [])  # noqa: PT017
            continue
        assert (run.epsilon, run.model.weight.tolist()) == (
            whole.epsilon,
            whole.model.weight.tolist(),
        )
        assert not set(draws) & set(before)
    assert refusals > 40 or name == "metrics.jsonl"


def test_an_older_checkpoint_gets_fresh_noise_and_an_older_ledger_with_it_is_refused(
    regression, tmp_path, crash, crash_before_round, draws
):
    out, settings = tmp_path / "run", RUN | {"rounds": 3, "resume": True, "out": tmp_path / "run"}
    out.mkdir()
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **settings))
    backup = shutil.copytree(out, tmp_path / "backup")
    assert crash(Checkpoint, "save", 2, lambda: fedpriv.simulate(regression(), **settings))
    ledger = (out / "ledger.jsonl").read_bytes()
    for name in ("checkpoint.safetensors", "ledger.jsonl"):
        shutil.copy(backup / name, out)
    with pytest.raises(fedpriv.InputError, match="lists 1 releases"):
        fedpriv.simulate(regression(), **settings)
    (out / "ledger.jsonl").write_bytes(ledger)
    run = fedpriv.simulate(regression(), **settings)
    assert len(set(draws)) == len(draws) == run.summary["charged_rounds"] == 5


def test_a_lost_shared_ledger_is_not_started_afresh(regression, tmp_path, crash_before_round):
    settings = RUN | {"out": tmp_path / "run", "ledger": tmp_path / "all"}
    assert crash_before_round(2, lambda: fedpriv.simulate(regression(), **settings))
    header = settings["ledger"].read_text().partition("\n")[0]
    settings["ledger"].write_text(f"{header}\n")
    with pytest.raises(fedpriv.InputError, match="has lost"):
        fedpriv.simulate(regression(), **settings, resume=True)
    settings["ledger"].unlink()
    with pytest.raises(fedpriv.InputError, match="missing"):
        fedpriv.simulate(regression(), **settings, resume=True)


def test_a_private_vocabulary_is_never_used_without_its_charge(tiny, tmp_path, crash):
    settings = tiny | {"vocabulary": "private", "vocabulary_epsilon": 30, "out": tmp_path / "run"}
    assert crash(RunStore, "start", 1, lambda: fedpriv.simulate(**settings))
    (tmp_path / "run/ledger.jsonl").unlink()
    with pytest.raises(fedpriv.InputError, match="lacks the private vocabulary's charge"):
        fedpriv.simulate(**settings, resume=True)
    with pytest.raises(fedpriv.InputError, match="lacks the private vocabulary's charge"):
        fedpriv.simulate(**tiny, vocabulary=tmp_path / "run/vocabulary.txt")


@contextmanager
def files_up_to(size):
    """Let no file of this process grow past `size`, as on a disk with room for a few lines."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Wide(nn.Linear):
    """A model whose files take 400 kB."""

    def __init__(self):
        super().__init__(2, 1)
        self.spare = nn.Parameter(torch.zeros(100_000))


@pytest.mark.parametrize(
    ("more", "room"),
    [
        ({}, 300_000),
        ({"server_optimizer": "adam"}, 1_000_000),
        ({"mechanism": "ftrl"}, 1_500_000),  # which is enough for all but its secrets
        ({"mechanism": "banded", "bands": 2}, 1_500_000),
    ],
)
def test_resuming_on_a_full_disk_charges_nothing(
    regression, tmp_path, crash_before_round, more, room
):
    settings = RUN | more | {"out": tmp_path / "run", "quiet": True}
    task = regression(model=Wide)
    assert crash_before_round(1, lambda: fedpriv.simulate(task, **settings))
    for _ in range(3):
        with pytest.raises(OSError, match="too large"), files_up_to(room):
            fedpriv.simulate(task, **settings, resume=True)
    assert len(fedpriv.Ledger(tmp_path / "run/ledger.jsonl")) == 0
    assert len(fedpriv.simulate(task, **settings, resume=True).ledger) == 2


def test_a_round_whose_evaluation_fails_is_stored_all_the_same(regression, tmp_path):
    ledger = tmp_path / "run/ledger.jsonl"

    def evaluate(_):
        if len(fedpriv.Ledger(ledger)):
            raise RuntimeError("no scores today")
        return {}

    settings = RUN | {"out": tmp_path / "run"}
    with pytest.raises(Exception, match="no scores today"):
        fedpriv.simulate(regression(evaluate=evaluate), **settings)
    run = fedpriv.simulate(regression(), **settings, resume=True)
    assert ([line["round"] for line in run.history], len(run.ledger)) == ([1, 2], 2)
