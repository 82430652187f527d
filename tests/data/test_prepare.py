import csv
import io
import json
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedpriv import InputError
from fedpriv.data import prepare as preparation
from fedpriv.data.holdout import split_users, user_key
from fedpriv.data.prepare import prepare
from fedpriv.data.rows import ReadOptions
from fedpriv.data.tokens import Vocabulary

VOCABULARY = Vocabulary(["one", "two", "three", "café", "don't"])
ROWS = [("007", 'One, "two";\nthree'), ("NA", "Café don’t"), ("7", "two"), ("007", "one zzz")]
WORDS = {"007": [3, 4, 5, 3, 1], "NA": [6, 7], "7": [4]}


def words_by_user(store, ids=WORDS):
    names = {user_key(user): user for user in ids}
    return {names[int(key)]: (store.words(i) >> 1).tolist() for i, key in enumerate(store.keys)}


def read(*data, **options):
    return prepare(data, ReadOptions(**options), VOCABULARY)


def as_csv(rows=ROWS, header=("user", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps({"author": user, "body": text}) + "\n" for user, text in rows)


SAVED = {
    "csv": as_csv(lineterminator="\n").encode(),
    "bom": as_csv().encode("utf-8-sig"),
    "utf-16": as_csv(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": as_csv().encode("utf-16-le"),
    "windows-1252": as_csv(delimiter=";").encode("cp1252"),
    "title": ("Export, March\r\n\r\n" + as_csv(header=(" User ID", "TEXT")) + ",\r\n\r\n").encode(),
    "jsonl": as_jsonl().encode(),
    "jsonl from windows": ("\n" + as_jsonl() + "\n").replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_give_the_same_words_however_they_were_saved(form, tmp_path):
    (tmp_path / "data").write_bytes(SAVED[form])
    assert words_by_user(read(tmp_path / "data")) == WORDS


def test_parquet_and_datasets_give_the_same_words(tmp_path):
    columns = {"speaker": [user for user, _ in ROWS], "words": [text for _, text in ROWS]}
    pq.write_table(pa.table(columns), tmp_path / "data.parquet")
    for data in (tmp_path / "data.parquet", datasets.Dataset.from_dict(columns)):
        assert words_by_user(read(data, text_column="words")) == WORDS


def test_one_person_in_several_files_and_spellings_is_one_user(tmp_path):
    (tmp_path / "a.csv").write_text(as_csv([("7 ", "one")]))
    (tmp_path / "b.jsonl").write_text(as_jsonl([(7, "two")]))
    pq.write_table(
        pa.table({"user": [7.0, None], "text": ["three", "one"]}), tmp_path / "c.parquet"
    )
    assert words_by_user(read(*sorted(tmp_path.iterdir()))) == {"7": [3, 4, 5]}


def test_placeholder_authors_are_no_users(tmp_path):
    others = [
        ("[deleted]", "one"),
        ("AutoModerator", "one"),
        (None, "one"),
        ("x", "[removed]"),
        ("y", "!"),
    ]
    (tmp_path / "data").write_text(as_jsonl(ROWS + others))
    store = read(tmp_path / "data")
    assert words_by_user(store) == WORDS
    assert store.tally.rows == 9
    assert store.tally.skipped == dict.fromkeys(
        ["deleted author", "AutoModerator", "missing author", "deleted text", "no words"], 1
    )


def test_interleaved_rows_keep_their_order_across_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "_BATCH_CHARACTERS", 300)
    rng, rows, expected = np.random.default_rng(0), [], {}
    for user in map(str, rng.integers(1500, size=4000)):
        ids = rng.integers(5, size=rng.integers(1, 4))
        rows.append((user, " ".join(VOCABULARY.words[i] for i in ids)))
        expected.setdefault(user, []).extend((ids + 3).tolist())
    (tmp_path / "data").write_text(as_jsonl(rows))
    assert words_by_user(read(tmp_path / "data"), expected) == expected


def test_the_store_is_cached_by_content_private_and_sent_to_workers_as_a_path(tmp_path):
    path = tmp_path / "data"
    path.write_text(as_jsonl(ROWS * 1000))
    first = read(path)
    assert read(path).folder == first.folder
    assert first.folder.stat().st_mode & 0o077 == 0
    assert len(pickle.dumps(first)) < 500
    path.write_text(as_jsonl(ROWS))
    assert words_by_user(read(path)) == WORDS


def test_a_damaged_store_is_prepared_again(tmp_path):
    (tmp_path / "data").write_text(as_jsonl(ROWS) + "\n\n\n")
    (read(tmp_path / "data").folder / "offsets.npy").write_bytes(b"")
    assert words_by_user(read(tmp_path / "data")) == WORDS


def test_who_is_held_out_depends_on_their_own_id_alone(tmp_path):
    def held_out(users):
        (tmp_path / "data").write_text(as_jsonl([(f"u{user}", "one") for user in users]))
        store = read(tmp_path / "data")
        training, testing = split_users(store, 0.15, 1)
        assert sorted([*training, *testing]) == list(range(len(users)))
        return set(store.keys[testing].tolist())

    everyone, half = held_out(range(1000)), range(999, 0, -2)
    assert 100 < len(everyone) < 200
    assert held_out(half) == everyone & {user_key(f"u{user}") for user in half}
    assert user_key("abc") == 0xBA7816BF8F01CFEA  # the start of SHA-256's published test value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"who,what\na,one\n", "no user column.*'who', 'what'.*user_column"),
        (b"author,sender,text\na,b,one\n", "several columns.*user_column"),
        (b"user,text\na,one\nb,one,two\n", "line 3.*3 fields"),
        (b'user,text\na,"one\nb,two\n', "line 2.*not valid CSV"),
        (b'{"user": "a", "text": "one"}\n{"user": oops}\n', "line 2"),
        (b"PAR1 and nothing else", "damaged"),
        (b"user,text\n", "None of the 0 rows"),
        (b"", "None of the 0 rows"),
    ],
)
def test_unreadable_files_are_refused_with_cause_and_remedy(content, message, tmp_path):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "data")
    assert not list(preparation.cache_folder().glob("*.partial"))
