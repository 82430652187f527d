"""One person is one user, and one user's rows never change how another's are read."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedpriv import InputError
from fedpriv.errors import InputWarning

pytestmark = pytest.mark.filterwarnings("error::fedpriv.errors.InputWarning")
OTHERS = {f"u{number}": "one two" for number in range(500)}


@pytest.mark.parametrize("spellings", [("7", "7.0"), ("7.0", "7"), ("7,00", "7.0")])
def test_a_number_spelt_in_two_ways_is_refused(save, words_in, spellings):
    files = [save(f"user;text\n{user};one\n", f"{n}.csv") for n, user in enumerate(spellings)]
    with pytest.raises(InputError, match=r"one person would count as two.*`user_column`"):
        words_in(*files)


def test_ids_that_are_all_floats_keep_their_spelling_and_so_their_group(save, words_in):
    assert words_in(save("user,text\n7.0,one\n"), users=["7.0"]) == {"7.0": "one"}


@pytest.mark.parametrize("user", ["1.23457E+17", "1,23457E+17", "1.2345678901234568e+17"])
def test_rounded_ids_are_refused(save, words_in, user):
    with pytest.raises(InputError, match=r"rounded.*as text"):
        words_in(save(f"user;text\n{user};one\n"))


def test_long_ids_are_exact_as_integers_and_refused_as_floats(save, words_in, tmp_path):
    user = 2**70 + 1
    array = save(json.dumps([{"user": user, "text": "one"}, {"user": 7.0, "text": "two"}]))
    assert words_in(array, users=[str(user), "7"]) == {str(user): "one", "7": "two"}
    pq.write_table(pa.table({"user": [float(2**53 + 1)], "text": ["one"]}), tmp_path / "table")
    with pytest.raises(InputError, match="rounded"):
        words_in(tmp_path / "table")


def test_spellings_of_a_missing_value_are_no_users_but_na_is(save, words_in):
    rows = "".join(f"{user},one\n" for user in ["NULL", r"\N", "nan", "None", "#N/A", "NA"])
    with pytest.warns(InputWarning, match="missing value"):
        assert words_in(save("user,text\n" + rows)) == {"NA": "one"}


def test_where_a_format_has_its_own_null_such_a_name_is_a_doubtful_user(save, words_in):
    with pytest.warns(InputWarning, match="NULL, None or nan"):
        assert words_in(save('{"user": "None", "text": "one"}'), users=["None"]) == {"None": "one"}


def test_ids_that_differ_only_in_case_are_doubtful(save, words_in):
    with pytest.warns(InputWarning, match="only in case"):
        assert len(words_in(save("user,text\nAnn,one\nann,two\n"), users=["Ann", "ann"])) == 2


@pytest.mark.parametrize(
    "line",
    [
        "12/01/2024, 10:11 - {}: one",
        "1/2/24, 9:05\u202fPM - {}: one",
        "\u200e[12.01.24, 10:11:59] {}: one",
        "[10:11] <{}> one",
    ],
)
def test_a_chat_among_several_people_is_not_taken_for_a_user(save, words_in, tmp_path, line):
    save("\n".join(map(line.format, ["Ann", "Bob", "Ann"])), "7.txt")
    with pytest.raises(InputError, match=r"chat among several people.*`format`"):
        words_in(tmp_path)
    with pytest.warns(InputWarning, match="chat among several people"):
        assert list(words_in(tmp_path, format="text")) == ["7"]


def between(first, last, delimiter="\t", quote=""):
    rows = [f"{quote}{user}{quote}{delimiter}{text}\n" for user, text in OTHERS.items()]
    return "".join([f"user{delimiter}text\n", first, *rows, last])


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("padding", [0, 1 << 20])
def test_two_stray_quotes_never_swallow_the_rows_between(save, words_in, delimiter, padding):
    first = f'7{delimiter}{"!" * padding}\n7{delimiter}"one\n'
    path = save(between(first, f'7{delimiter}two"\n', delimiter))
    with pytest.raises(InputError, match=r"lines 3 and 504.*`format` to unquoted"):
        words_in(path)
    assert words_in(path, users=[*OTHERS, "7"], format="unquoted") == OTHERS | {"7": "one two"}


def test_a_short_text_that_could_be_rows_is_read_with_a_warning(save, words_in):
    with pytest.warns(InputWarning, match=r"lines 2 and 3.*`format`"):
        assert words_in(save('user,text\n7,"one\n1,000 two"\n')) == {"7": "one ? ? two"}


@pytest.mark.parametrize("delimiter", "\t,")
def test_a_pasted_table_is_one_text_once_the_file_has_shown_that_it_quotes(
    save, words_in, delimiter
):
    rows = 'user,text\nNA,"one,two"\n7,"three\n' + "one,two\n" * 4 + 'one,two"\n'
    found = words_in(save(rows.replace(",", delimiter)))
    assert found == {"NA": "one two", "7": "three" + " one two" * 5}
    with pytest.warns(InputWarning, match="lines 3 and 204"):
        words_in(save(rows.replace("one,two\n", "one,two\n" * 50).replace(",", delimiter)))


def test_stray_quotes_are_text_once_a_tsv_has_shown_that_it_has_them(save, words_in):
    path = save(between('7\t"one" two\n7\t"one\n', '7\ttwo"\n'))
    assert words_in(path, users=[*OTHERS, "7"]) == OTHERS | {"7": "one two one two"}


def test_an_unclosed_quote_leaves_the_others_quoted_ids_alone(save, words_in):
    path = save(between('"7"\t"one\n', "", quote='"'))
    assert words_in(path, users=[*OTHERS, "7"]) == OTHERS | {"7": "one"}


@settings(
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    parts=st.lists(st.sampled_from(['"', "\t", ",", ";", "\n", "NA", " ", "one", "é"]), max_size=9),
    delimiter=st.sampled_from("\t,;"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, None]),
    header=st.booleans(),
)
@pytest.mark.filterwarnings("ignore::fedpriv.errors.InputWarning")
def test_whatever_one_user_writes_the_others_read_the_same_or_it_stops(
    save, words_in, parts, delimiter, quoting, header
):
    text, others = "".join(parts), {"NA": "café", "007": "one two", "8": "three"}
    if quoting is None:  # such a writer must take out what would end the field
        text = text.replace(delimiter, " ").replace("\n", " ")
    rows = [("user", "text")] * header + [("7", text), *others.items(), ("7", text[::-1])]
    content = io.StringIO()
    if quoting is None:
        content.writelines(delimiter.join(row) + "\n" for row in rows)
    else:
        csv.writer(content, delimiter=delimiter, quoting=quoting).writerows(rows)
    columns = {} if header else {"user_column": "1", "text_column": "2"}
    try:
        found = words_in(save(content.getvalue()), users=[*others, "7"], **columns)
    except InputError:
        return
    assert {user: words for user, words in found.items() if user != "7"} == others
