import pytest

from fedpriv.data.tokens import Vocabulary, tokenize, unpack
from fedpriv.data.word_lists import public_vocabulary, read_vocabulary


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Hello, World! It's 3.5", ["hello", "world", "\n", "it's", "3", "5"]),
        ("don’t don&#39;t R&amp;D", ["don't", "don't", "r", "d"]),
        ("see https://a.b/c?d=1. <user> ok", ["see", "<url>", "\n", "<user>", "ok"]),
        ("cafe\u0301 CAFÉ \ufb01n", ["café", "café", "fin"]),
    ],
)
def test_tokenising(text, tokens):
    assert tokenize(text) == tokens


def test_a_vocabulary_beyond_sixteen_bits_keeps_its_ids():
    packed, _ = Vocabulary([f"w{i}" for i in range(40_000)]).pack(["w39999 w0"])
    assert [part.tolist() for part in unpack(packed)] == [[40_002, 3], [True, False]]


def test_the_public_vocabulary_is_frequent_words_that_the_tokeniser_yields():
    words = public_vocabulary(10_000).words
    assert (words[0], len(set(words))) == ("the", 10_000)
    assert all(tokenize(word) == [word] for word in words)


def test_a_word_list_may_have_counts_capitals_and_repeats(tmp_path):
    (tmp_path / "words").write_text("The\t90\r\n\r\n<unk>\r\ndon’t,5\r\nthe\r\ncat", "utf-16")
    assert read_vocabulary(tmp_path / "words").words == ("the", "don't", "cat")
    assert read_vocabulary(tmp_path / "words", 2).words == ("the", "don't")
