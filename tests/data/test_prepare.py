import json
import pickle

import numpy as np
import pytest

from fedpriv.data import prepare as preparation
from fedpriv.data.holdout import split_users, user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import Vocabulary


@pytest.fixture
def save(tmp_path):
    def write(rows):
        lines = (json.dumps({"author": user, "body": text}) for user, text in rows)
        (tmp_path / "data").write_text("\n".join(lines))
        return tmp_path / "data"

    return write


def read(path, words=("one",), **arguments):
    return prepare([path], ReadOptions(), Vocabulary(words), **arguments)


def test_placeholder_authors_are_no_users_and_are_counted_by_reason(save):
    rows = [("[deleted]", "a"), ("AutoModerator", "a"), (None, "a"), ("x", "[removed]"), ("y", "!")]
    store = read(save([("z", "one two"), *rows]))
    assert (len(store), store.tally.rows, store.count_unknown()) == (1, 6, 1)
    assert store.tally.skipped == dict.fromkeys(
        ["deleted author", "AutoModerator", "missing author", "deleted text", "no words"], 1
    )


def test_interleaved_rows_keep_their_order_across_batches(save, words_in, monkeypatch):
    monkeypatch.setattr(preparation, "_BATCH_CHARACTERS", 300)
    rng, rows, expected = np.random.default_rng(0), [], {}
    for user in map(str, rng.integers(1500, size=4000)):
        rows.append((user, " ".join(rng.choice(["one", "two", "three"], rng.integers(1, 4)))))
        expected[user] = f"{expected.get(user, '')} {rows[-1][1]}".strip()
    assert words_in(save(rows), users=expected) == expected


def test_the_store_is_cached_by_content_and_settings(save):
    path = save([("a", "one cached")])
    first = read(path)
    assert read(path, on_rows=pytest.fail).folder == first.folder
    assert read(path, words=["cached"]).folder != first.folder
    assert read(save([("a", "two cached")])).count_unknown() == 2


def test_the_store_is_private_and_reaches_workers_as_a_path(save):
    store = read(save([("a", "one " * 10_000)]))
    assert store.folder.stat().st_mode & 0o077 == 0
    assert len(pickle.dumps(store)) < 500


def test_an_interrupted_or_damaged_store_is_prepared_again(save):
    def interrupt(rows):
        raise KeyboardInterrupt

    path = save([("a", "one interrupted")])
    with pytest.raises(KeyboardInterrupt):
        read(path, on_rows=interrupt)
    folder = read(path).folder
    (folder / "offsets.npy").write_bytes(b"")
    (folder.with_suffix(".partial") / "left by a killed process").mkdir(parents=True)
    assert read(path).lengths().tolist() == [2]
    assert not folder.with_suffix(".partial").exists()


@pytest.mark.parametrize(
    "name", ["offsets.npy", "words.npy", "keys.npy", "sources.npy", "tally.json", "checksum"]
)
def test_a_store_with_one_flipped_bit_is_prepared_again(save, name):
    path = save([("a", "one flipped"), ("b", "one bit")])
    file = read(path).folder / name
    intact = file.read_bytes()
    file.write_bytes(intact[:-2] + bytes([intact[-2] ^ 1]) + intact[-1:])
    assert read(path).lengths().tolist() == [2, 2]
    assert file.read_bytes() == intact


def test_who_is_held_out_depends_on_their_own_id_alone(save):
    def held_out(users):
        store = read(save([(f"u{user}", "one") for user in users]))
        training, testing, _ = split_users(store, 0.15, 1)
        assert sorted([*training, *testing]) == list(range(len(users)))
        return set(store.keys[testing].tolist())

    everyone, half = held_out(range(1000)), range(999, 0, -2)
    assert 100 < len(everyone) < 200
    assert held_out(half) == everyone & {user_key(f"u{user}") for user in half}
    assert user_key("abc") == 0xBA7816BF8F01CFEA  # the start of SHA-256's published test value
