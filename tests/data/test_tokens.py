import pytest

from fedpriv import InputError
from fedpriv.data.tokens import tokenize
from fedpriv.data.vocabulary import Vocabulary, unpack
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


@pytest.mark.parametrize(
    "content",
    [
        "rank,word,count\n1,the,500\n2,of,400\n3,2,300\n",
        "word;count\nthe;1,500\nof;400\n2;300\n",
        "    500 the\n    400 of\n    300 2\n",
        "1. the\n2. of\n3. 2\n",
        "the DET\nof ADP\n2 NUM\n",
        '{"of": 1, "the": 0, "2": 2}',
        '{\n "of": 400,\n "the": 500,\n "2": 1\n}',
        '["the", "of", "2"]',
    ],
)
def test_a_word_list_gives_its_words_wherever_its_numbers_stand(save, content):
    assert read_vocabulary(save(content)).words == ("the", "of", "2")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1\n2,400\n", "only numbers"),
        ("the, of, and", "on one line"),
        ('{"model": {"vocab": {"the": 0}}}', "neither a list"),
        ('{"the": 0, "\\u0120of": 1}', "pieces of words"),
        ('{"the": 0,', "not valid JSON"),
        ("", "no word"),
    ],
)
def test_a_file_that_lists_no_words_is_refused(save, content, cause):
    with pytest.raises(InputError, match=f"{cause}.*`vocabulary`"):
        read_vocabulary(save(content))


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("fr", "L’homme qu'il a vu aujourd'hui", "l homme qu il a vu aujourd'hui"),
        ("de", "Die Straße ist GROSS", "die strasse ist gross"),
        ("tr", "İyi KADIN", "iyi kadın"),  # noqa: RUF001
        ("ru", "Привет, МИР", "привет мир"),
        ("hi", "यह नहीं है", "यह नहीं है"),
        ("ar", "مِنْ هذا", "من هذا"),
        ("zh", "我们是中国的朋友", "我们 是 中国 的 朋友"),
        ("ja", "学校です", "学校 です"),
    ],
)
def test_other_languages_are_cut_into_their_public_words(language, text, words):
    assert tokenize(text, language) == words.split()
    assert set(words.split()) <= set(public_vocabulary(5000, language).words)


def test_emoji_and_broken_characters_are_no_words():
    assert tokenize("ok \u2764\ufe0f \ud83d fine &amp;gt; x") == ["ok", "fine", "x"]
