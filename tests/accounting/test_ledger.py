import dataclasses
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedpriv import InputError, Ledger
from fedpriv.privacy.release import Release

RELEASE = Release(
    sampling_rate=0.01,
    noise_multiplier=1.0,
    noise_std=0.1,
    clip_norm=1.0,
    clipping="flat",
    estimator="fixed",
    seeded=False,
)


@pytest.fixture
def path(tmp_path):
    ledger = Ledger(tmp_path / "ledger.jsonl")
    assert [ledger.charge(RELEASE) for _ in range(3)] == [0, 1, 2]
    return tmp_path / "ledger.jsonl"


def test_a_reopened_ledger_continues_where_it_was(path):
    ledger = Ledger(path)
    assert [ledger.charge(RELEASE) for _ in range(97)] == list(range(3, 100))
    assert Ledger(path).epsilon(1e-5, "rdp") == pytest.approx(1.214, abs=1e-3)


def test_a_charge_is_synced_to_disk_before_it_returns(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(path.read_text().count("\n")))
    Ledger(path).charge(RELEASE)
    assert synced == [5]


def test_writers_that_share_a_file_never_get_the_same_position(path):
    def write(ledger):
        return [ledger.charge(RELEASE) for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        positions = pool.map(write, [Ledger(path) for _ in range(3)])
    assert sorted(p for part in positions for p in part) == list(range(3, 63))


def test_a_write_cut_short_at_any_byte_leaves_a_usable_ledger(path):
    whole = path.read_bytes()
    for length in range(whole.rindex(b"\n", 0, -1) + 1, len(whole) + 1):
        path.write_bytes(whole[:length])
        complete = 3 if length >= len(whole) - 1 else 2
        assert Ledger(path).charge(RELEASE) == complete
        assert len(Ledger(path)) == complete + 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda lines: [lines[0], *lines[2:]],
        lambda lines: [*lines[:-1], lines[-1].replace("0.01", "0.001")],
        lambda lines: [*lines[:2], "garbage\n", *lines[2:]],
        lambda lines: lines[1:],
        lambda lines: [],
    ],
)
def test_a_damaged_ledger_is_refused_rather_than_undercounted(path, damage):
    path.write_text("".join(damage(path.read_text().splitlines(keepends=True))))
    with pytest.raises(InputError, match="damaged"):
        Ledger(path)


def test_a_ledger_copied_through_windows_reads_the_same(path):
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert len(Ledger(path)) == 3


def test_a_newer_format_asks_for_an_upgrade(path):
    path.write_text(path.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(InputError, match="upgrade"):
        Ledger(path)


def test_reused_releases_are_included_once_each(path):
    ledger = Ledger()
    ledger.charge(RELEASE)
    ledger.include([*Ledger(path), *Ledger(path)])
    ledger.include(Ledger(path))
    assert ledger.costs() == {(0.01, 1.0): 4}


@pytest.mark.parametrize("look", [len, list, Ledger.schedule])
def test_every_view_shows_what_another_process_has_charged(path, look):
    ledger = Ledger(path)
    Ledger(path).charge(RELEASE)
    assert look(ledger) == look(Ledger(path))


def test_a_shared_ledger_is_charged_first_and_its_cap_binds_the_run(tmp_path):
    shared, own = Ledger(tmp_path / "new/all", cap=(2, 1e-5)), Ledger()
    other = Ledger(tmp_path / "new/all")
    own.share_with(shared)
    own.charge(RELEASE)
    assert (other.covers(own), Ledger().covers(own), len(shared)) == (True, False, 1)
    unsampled = dataclasses.replace(RELEASE, sampling_rate=1.0, noise_multiplier=3.0)
    own.require_room({unsampled.cost: 1})
    other.charge(unsampled)
    with pytest.raises(
        InputError, match=r": \d+\.\d% of it is left, and this needs \d+\.\d%"
    ) as refusal:
        own.require_room({unsampled.cost: 1})
    assert f"{1 - shared.cap.used(shared.costs()):.1%} of it" in str(refusal.value)
    with pytest.raises(InputError, match="cap of"):
        own.charge(unsampled)
    assert len(own) == 1


@pytest.mark.parametrize(
    "ending",
    [
        lambda b: b[:-1] + b"x",
        lambda b: b[:-30] + bytes(30),
        lambda b: b[:-1].rpartition(b"\n")[0] + b"\nspilt coffee",
    ],
)
def test_a_damaged_last_line_does_not_pass_for_an_unfinished_one(path, ending):
    path.write_bytes(ending(path.read_bytes()))
    with pytest.raises(InputError, match="line 4 "):
        Ledger(path)


def test_the_file_is_as_documented(path):
    header, first = map(json.loads, path.read_text().splitlines()[:2])
    checksum = first.pop("checksum")
    assert checksum == hashlib.sha256(json.dumps(first, sort_keys=True).encode()).hexdigest()[:16]
    path.write_text(json.dumps(header | {"format": "another"}) + "\n")
    with pytest.raises(InputError, match="not a ledger's header"):
        Ledger(path)
