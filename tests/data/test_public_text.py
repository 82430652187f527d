"""Public text, which needs no authors."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedpriv import InputError
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import SENTENCE_START, Vocabulary, unpack
from fedpriv.nextword.sequences import Passages
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.text.models import Lstm
from fedpriv.runs.tasks.text.passages import public_passages

TEXTS = ["one, two", "three one two"]
WORDS, IDS = Vocabulary(["one", "two", "three"]), [3, 4, 5, 3, 4]
FILES = {
    "one-column.csv": b'\xef\xbb\xbfText\r\n"one, two"\r\nthree one two\r\n',
    "unquoted.csv": b"text\none, two\nthree one two\n",
    "titled.csv": b"Export\nid;content\n1;one, two\n2;three one two\n",
    "no-authors.csv": b'user,text\n,"one, two"\n,three one two\n',
    "lines.jsonl": "\n".join(json.dumps({"id": 1, "text": text}) for text in TEXTS).encode(),
    "plain.txt": "\n".join(TEXTS).encode("utf-16"),
    "plain.txt.gz": gzip.compress("\n".join(TEXTS).encode()),
    "table.txt": b"id\ttext\n1\tone, two\n2\tthree one two\n",
    "table.parquet": None,
}


def read(path, **options):
    return prepare([str(path)], ReadOptions(public=True, **options), WORDS)


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_words(tmp_path, name):
    if FILES[name] is None:
        pq.write_table(pa.table({"title": ["a", "b"], "text": TEXTS}), tmp_path / name)
    else:
        (tmp_path / name).write_bytes(FILES[name])
    store = read(tmp_path / name)
    assert (len(store), unpack(store.words(0))[0].tolist()) == (1, IDS)


def test_authors_are_kept_where_there_are_some_and_a_misspelt_column_is_refused(tmp_path):
    (path := tmp_path / "chat.csv").write_text("Comment\nuser,text\na,one\nb,two\n")
    assert len(read(path)) == len(read(path, user_column="nick", hints=True)) == 2
    with pytest.raises(InputError, match="nick"):
        read(path, user_column="nick")


def test_passages_hold_every_word_once_and_authors_are_held_out_whole(tmp_path):
    rows = "".join(f"u{n},{'one two three ' * (n + 1)}\n" for n in range(12))
    (path := tmp_path / "chat.csv").write_text("user,text\n" + rows)
    store, settings = read(path), Settings.from_flat({"tokens_per_user": 4, "unroll": 4})
    public = public_passages(store, store.keys.argsort(), len(WORDS), Lstm(settings), None)
    passages = public.everyone().data
    assert isinstance(passages, Passages)
    assert sum(int((targets > 0).sum()) for _, targets in passages) == 3 * sum(range(1, 13))
    assert {int(inputs[0, 0]) for inputs, _ in passages} == {SENTENCE_START}
    assert len(public.one_each().data) == 12
    training, held = (set(public.owners[entries]) for entries in public.split(0.25))
    assert (len(training), len(held), training & held) == (9, 3, set())
