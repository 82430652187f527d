import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import zipfile
from xml.sax.saxutils import quoteattr

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedpriv import InputError
from fedpriv.data import encoding
from fedpriv.data.compression import zstd
from fedpriv.data.formats import lines
from fedpriv.data.prepare import cache_folder
from fedpriv.errors import InputWarning
from fedpriv.runs.config.layers import gather

ROWS = [("007", 'One, "two";\nthree'), ("NA", "Café don’t"), ("7", "two"), ("007", "one zzz")]
WORDS = {"007": "one two three one ?", "NA": "café don't", "7": "two"}
COLUMNS = {"author": [user for user, _ in ROWS], "body": [text for _, text in ROWS]}
RECORDS = [{"author": user, "body": text} for user, text in ROWS]


def as_csv(header=("user", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *ROWS])
    return text.getvalue()


def as_jsonl(records=RECORDS):
    return "".join(json.dumps(record) + "\n" for record in records)


def as_leaf(sample):
    samples = {user: [sample(t) for u, t in ROWS if u == user] for user in WORDS}
    user_data = {user: {"x": x, "y": [0] * len(x)} for user, x in samples.items()}
    return json.dumps({"users": list(WORDS), "num_samples": [2, 1, 1], "user_data": user_data})


def as_xml(user, text, wrap="{}", rows=ROWS):
    body = (f"<row Id='1' {user}='{u}' {text}={quoteattr(wrap.format(t))} />" for u, t in rows)
    return f'<?xml version="1.0" encoding="utf-8"?>\n<all><row {text}="one"/>{"".join(body)}</all>'


def as_table(write):
    sink, table = io.BytesIO(), pa.table(COLUMNS)
    with write(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def long_window_zstd(content):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(content) + packer.flush()


JSONL = as_jsonl().encode()
SAVED = {
    "csv": as_csv(lineterminator="\n").encode(),
    "bom": as_csv().encode("utf-8-sig"),
    "utf-16 tsv": as_csv(delimiter="\t").encode("utf-16"),
    "utf-16 without a mark": as_csv().encode("utf-16-le"),
    "windows-1252": ("sep=;\r\n" + as_csv(delimiter=";")).encode("cp1252"),
    "title": ("Export, March\r\n\r\n" + as_csv((" User ID", "TEXT")) + ",\r\n\r\n").encode(),
    "bare tsv": 'user\ttext\n007\t"One two\nNA\t"café" don\'t\n7\ttwo\n007\tthree one z'.encode(),
    "jsonl": JSONL,
    "jsonl from windows": ("\n" + as_jsonl() + "\n").replace("\n", "\r\n").encode("utf-16"),
    "jsonl with a first record that lacks its author": b'{"body": "one"}\n\x00\x00' + JSONL,
    "jsonl joined without a line break": JSONL.replace(b"\n", b"", 1),
    "json array": json.dumps(RECORDS, indent=2).encode(),
    "json array from pandas": json.dumps(
        [{**r, "body": r["body"] + " \ude0a \ud83d", "score": float("nan")} for r in RECORDS]
    ).encode(),
    "json objects over several lines": "".join(json.dumps(r, indent=1) for r in RECORDS).encode(),
    "json in an indented wrapper": json.dumps({"data": RECORDS}, indent=2).encode(),
    "pushshift submissions": as_jsonl(
        {"author": u, "author_id": "t2_1", "subreddit": "a", "selftext": t} for u, t in ROWS
    ).encode(),
    "telegram": json.dumps(
        {
            "name": "Family",
            "messages": [{"type": "service", "actor_id": "x", "action": "pin", "text": ""}] * 20
            + [
                {"from": "Ann", "from_id": u, "text": [t[:2], {"type": "bold", "text": t[2:]}]}
                for u, t in ROWS
            ],
        },
        indent=1,
    ).encode(),
    "comments with forbidden characters": as_xml("UserId", "Text", "{}&")
    .replace("&amp;", "&#x0E;&#8;\x0b&#xFFFF;")
    .encode(),
    "json in a wrapper": json.dumps({"count": 4, "data": RECORDS}).encode(),
    "pushshift": as_jsonl(
        {**r, "author_flair_text": None, "media": {"a": 1}} for r in RECORDS
    ).encode(),
    "convokit": as_jsonl({"speaker": u, "text": t, "meta": {"text": 1}} for u, t in ROWS).encode(),
    "leaf sent140": as_leaf(lambda text: ["1", "Mon", "NO_QUERY", "name", text, "train"]).encode(),
    "leaf reddit": as_leaf(
        lambda t: [["<BOS>", *t.split()[:1]], [*t.split()[1:], "<EOS>", "<PAD>"]]
    ).encode(),
    "posts": as_xml("OwnerUserId", "Body", '<p><a href="http://a.b/one">{}</a></p>').encode(
        "utf-8-sig"
    ),
    "comments": as_xml("UserId", "Text", rows=[*ROWS, ("-1", "one")]).encode("utf-16"),
    "parquet": as_table(pq.ParquetWriter),
    "arrow file": as_table(pa.ipc.new_file),
    "arrow stream": as_table(pa.ipc.new_stream),
    "gzip": gzip.compress(as_csv().encode("utf-16")),
    "gzip of parquet": gzip.compress(as_table(pq.ParquetWriter)),
    "bzip2": bz2.compress(JSONL),
    "xz": lzma.compress(JSONL),
    "zstd in two frames": zstd.compress(JSONL[:50]) + zstd.compress(JSONL[50:]),
    "long-window zstd": long_window_zstd(JSONL),
}


@pytest.mark.filterwarnings("ignore:.*read as cp1252")
@pytest.mark.parametrize("form", SAVED)
def test_every_format_gives_the_same_users_and_words(form, save, words_in):
    assert words_in(save(SAVED[form])) == WORDS


@pytest.mark.parametrize(
    "form",
    ["json array from pandas", "leaf sent140", "posts", "comments with forbidden characters"],
)
def test_records_may_straddle_the_readers_chunks(form, save, words_in, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE", 7)
    assert words_in(save(SAVED[form] + b"  \n")) == WORDS  # the spaces keep it out of the cache


def test_leafs_sliding_windows_count_each_word_once(save, words_in):
    text = "one two three one two"
    windows = [text[i : i + 12] for i in range(len(text) - 11)]
    assert words_in(save(json.dumps({"user_data": {"7": {"x": windows}}}))) == {"7": text}


def test_columns_and_encodings_can_be_named(save, words_in):
    nested = as_jsonl({"by": {"id": user}, "Says": text} for user, text in ROWS)
    assert words_in(save(nested), user_column="by.id", text_column="says") == WORDS
    russian = save(("user,text\n7,мир" + ",\n,привет" * 3).replace(",\n", "\n").encode("cp1251"))
    with pytest.raises(InputError, match="`encoding`"):
        words_in(russian)
    unicode = save("user,text\n7,мир one\n", "more")
    assert words_in(russian, unicode, encoding="cp1251") == {"7": "мир мир one"}


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_table_without_a_header_is_read_by_column_numbers(delimiter, save, words_in):
    rows = as_csv(delimiter=delimiter).partition("\n")[2]
    assert words_in(save(rows), user_column="1", text_column="2") == WORDS
    with pytest.raises(InputError, match="by number"):
        words_in(save(rows))
    with pytest.raises(InputError, match="fewer than 9 columns"):
        words_in(save(rows), user_column="1", text_column="9")


def test_column_numbers_neither_make_a_header_a_user_nor_hide_numeric_names(save, words_in):
    assert words_in(save(as_csv()), user_column="1", text_column="2") == WORDS
    unnamed = save("0,1,2\nx,7,one\n")
    assert words_in(unnamed, user_column="1", text_column="2") == {"7": "one"}
    assert gather(None, {"user_column": 1})["user_column"] == "1"


def test_a_slack_export_is_read_without_its_bots(save, words_in, tmp_path):
    bot = {"type": "message", "subtype": "bot_message", "username": "ci", "text": "one"}
    people = [{"type": "message", "user": user, "text": text} for user, text in ROWS]
    save('[{"id": "C1", "name": "general"}]', "channels.json")
    save('[{"id": "7", "name": "ann"}]', "users.json")
    save(json.dumps([bot, *people], indent=4), "general/2024-01-01.json")
    save(json.dumps([bot | {"bot_id": "B1"}]), "general/2024-01-02.json")
    assert words_in(tmp_path) == WORDS


BROKEN = {
    "jsonl": b'{"user": "7", "text": "one"}\n{"user": "NA", "te\n[1]\n{"user": "7", "text": "two"}',
    "csv": b'user,text\n7,one\nNA,"one\nNA,one,two\n7,"two"\n',
    "bytes": b"user,text\n7,one\nNA,\xff\nNA,\xe9\n7,two\n",
    "xml": b'<a>\n<row UserId="7" Text="one"/>\n<row UserId="8" Te\n<row Text="&"/>\n'
    b'<row UserId="7" Text="two"/>\n</a>',
}


@pytest.mark.parametrize("form", BROKEN)
def test_broken_lines_are_skipped_on_request_and_counted(form, save, words_in):
    with pytest.raises(InputError, match="`skip_broken`"):
        words_in(save(BROKEN[form]), encoding="utf-8")
    with pytest.warns(InputWarning, match="broken lines: 2 skipped"):
        assert words_in(save(BROKEN[form]), encoding="utf-8", skip_broken=True) == {"7": "one two"}


def test_one_person_in_several_files_and_spellings_is_one_user(save, words_in, tmp_path):
    save("user,text\n7 ,one\n", "a.csv")
    save(gzip.compress(as_jsonl([{"user": 7, "text": "two"}]).encode()), "more/b.jsonl.gz")
    pq.write_table(
        pa.table({"user": [7.0, None], "text": ["three", "one"]}), tmp_path / "z.parquet"
    )
    save("About these files", "README.md")
    assert words_in(tmp_path) == {"7": "one two three"}
    assert words_in(tmp_path / "**/[ab].*", tmp_path / "a.csv") == {"7": "one two"}


@pytest.mark.filterwarnings("ignore:.*read as cp1252")
def test_a_folder_may_have_a_file_or_a_subfolder_for_each_user(save, words_in, tmp_path):
    save("One two\r\n\r\nthree".encode("utf-16"), "007/2020/a.txt")
    save(gzip.compress(b"one zzz"), "007/b.txt.gz")
    save("Café don’t".encode("cp1252"), "NA.txt")
    save("two", "7.md")
    for clutter in ("empty.txt", ".DS_Store", "__MACOSX/7.txt", "007/photo.jpg"):
        save("" if clutter == "empty.txt" else "one", clutter)
    assert words_in(tmp_path) == WORDS
    assert words_in(tmp_path / "N*.txt", format="text") == {"NA": "café don't"}
    save(as_csv(), "table.csv")
    with pytest.raises(InputError, match=r"both tables.*`format`"):
        words_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "form", "other"),
    [("utterances.jsonl", "convokit", "index.json"), ("Posts.xml", "posts", "Votes.xml")],
)
def test_a_corpus_folder_is_read_for_its_text_alone(save, words_in, tmp_path, name, form, other):
    save(SAVED[form], name)
    save("{}", other)
    assert words_in(tmp_path) == WORDS


def test_documents_and_dumps_are_never_taken_for_users(save, words_in, tmp_path):
    save("one", "people/7/1.txt")
    save("two", "people/NA/2.txt")
    with pytest.raises(InputError, match="who the users are"):
        words_in(tmp_path / "people/*")
    save(JSONL, "unpacked/RC_2015-01")
    assert words_in(tmp_path / "unpacked") == WORDS


def test_datasets_objects_and_their_saved_folders(words_in, tmp_path):
    table = datasets.Dataset.from_dict(COLUMNS)
    splits = datasets.DatasetDict({"art": table, "law": table.select([2])})
    splits.save_to_disk(tmp_path)
    assert words_in(table) == words_in(table.to_iterable_dataset()) == WORDS
    assert words_in(table.select([2])) == words_in(tmp_path, split="law") == {"7": "two"}
    with pytest.raises(InputError, match="`split` to one of art, law"):
        words_in(splits)


def test_a_data_sets_folder_is_loaded_by_split_and_configuration(save, words_in, tmp_path):
    configs = [
        {"config_name": name, "data_files": [{"split": "art", "path": f"{name}.parquet"}]}
        for name in ("small", "large")
    ]
    save(f"---\nconfigs: {json.dumps(configs)}\n---\n", "repo/README.md")
    pq.write_table(pa.table(COLUMNS), tmp_path / "repo/large.parquet")
    pq.write_table(pa.table(COLUMNS).slice(2, 1), tmp_path / "repo/small.parquet")
    assert words_in(tmp_path / "repo", dataset_config="small") == {"7": "two"}
    with pytest.raises(InputError, match="dataset_config"):
        words_in(tmp_path / "repo", dataset_config="medium")


def test_a_mistyped_path_is_never_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["owner/REDDIT_comments", "data/coments", "dta/comments.csv", "./dta/comments"]
    found = gather(None, {"data": names})["data"]
    assert [name.startswith("hf:") for name in found] == [True, False, False, False]


def zipped():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("a.csv", as_csv())
    return archive.getvalue()


REFUSED = {
    "no user column.*'who', 'what'.*user_column": b"who,what\na,one\n",
    "several columns.*user_column": b"author,user,text\na,b,one\n",
    "line 3.*3 fields": b"user,text\na,one\nb,one,two\n",
    "line 2.*not valid CSV.*unquoted": b'user,text\na,"one\nb,two\n',
    "line 2.*JSON": b'{"user": "a", "text": "one"}\n{"user": oops}\n',
    "line 1.*JSON": b"// exported today\n" + JSONL,
    "line 4.*JSON": JSONL[:-9],
    "nested values.*author.id": b'{"user": {"id": 1}, "text": "one"}',
    "nested more than 100": b'{"user": "a", "text": "one", "x": ' + b"[" * 101 + b"]" * 101 + b"}",
    "line 1, is nested": b"[" * 1_000_000,
    "100 levels": b"<a>" * 1000,
    "line 1, is nested more": b"[" + b'{"a":' * 200,
    "not valid JSON at or below line 1": SAVED["json array"][:-9],
    "not an object": b"[[1, 2]]",
    "not text": b'{"users": ["a"], "user_data": {"a": {"x": [[0.1, 0.2]]}}}',
    "no user_data": b'{"users": ["a"], "messages": []}',
    "entities": b'<!DOCTYPE a [<!ENTITY b "c">]><a><row UserId="1" Text="&b;"/></a>',
    "not valid XML": SAVED["posts"][:-20],
    "damaged": b"PAR1 and nothing else",
    "cut short": long_window_zstd(JSONL * 100)[:-5],
    "damaged or cut": SAVED["gzip"][:-12],
    "ZIP": zipped(),
    "pickle": pickle.dumps(ROWS),
    "None of the 0 rows": b"user,text\n",
    "None of the 0": b"",
}


@pytest.mark.parametrize("message", REFUSED)
def test_unreadable_files_are_refused_with_cause_and_remedy(message, save, words_in):
    with pytest.raises(InputError, match=message):
        words_in(save(REFUSED[message]))
    assert not list(cache_folder().glob("*.partial"))


@pytest.mark.parametrize(
    "start", ["user,text\na,", '{"user": "a", "text": "', '[{"text": "', '<a><row Text="']
)
def test_an_endless_record_is_refused_before_it_is_read_to_its_end(
    start, save, words_in, monkeypatch
):
    monkeypatch.setattr(lines, "LONGEST_RECORD", 100_000)
    monkeypatch.setattr(encoding, "_BLOCKS", 2)
    # The stream is cut short, so a reader that got to its end would report that instead.
    endless = gzip.compress((start + "one " * 2_000_000).encode())[:-20]
    with pytest.raises(InputError, match="record of more than"):
        words_in(save(endless))
