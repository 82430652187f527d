"""Tokenising text into words, normalised as in `wordfreq`'s word lists."""

import html
import re
import unicodedata
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import regex


# Part of the token store's cache key: change it whenever any text would get other tokens.
TOKENIZER_VERSION = 1

BREAK = "\n"  # stands between sentences in a list of tokens
_LINK = re.compile(r"(?:https?://|www\.)[^\s<>]*[^\s<>.,;:!?)\]\"']")
_SENTENCE_END = re.compile(r"[.!?](?![a-z0-9])|[\r\u3002\u0964\u061f\u06d4]")
_ASCII_TOKEN = re.compile(r"\w+(?:'\w+)*|<\w+>|\n")
# The standard library's \w leaves out combining marks, and with them most Indic vowels.
_WORD = r"[\p{L}\p{N}_][\p{L}\p{N}\p{M}_\u200c]*"
_TOKEN = rf"{_WORD}(?:'{_WORD})*|<\w+>|\n"
_SPELLING = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'") | dict.fromkeys("\u00ad\u200d\ufe0f", "")
)
_ELIDING = ("fr", "it", "ca")
_ELISION = re.compile(r"\b(\w{1,2})'(?=[aeiouyhàâèéêíîòóôúœ])")
_UNSPACED = ("zh", "ja", "ko")
_UNSPACED_RUN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\u30fc]+"
_LEXICON_SIZE, _LONGEST_WORD = 50_000, 8


def tokenize(text: str, language: str = "en") -> list[str]:
    """Return lower-case words, with BREAK where a sentence or a line ends.

    Punctuation is dropped. A link becomes "<url>", which like any <placeholder> is one token.
    """
    if "&" in text:
        text = html.unescape(text.replace("&amp;", "&"))  # Reddit's dumps escape twice
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_SPELLING))
    text = text.casefold() if language == "en" else _fold(text, language)
    if "://" in text or "www." in text:
        text = _LINK.sub("<url>", text)
    text = _SENTENCE_END.sub(BREAK, text)
    return _ASCII_TOKEN.findall(text) if text.isascii() else _compiled(_TOKEN).findall(text)


def portable_rules(language: str) -> dict[str, Any]:
    """Return the tokeniser's rules as JSON values for an export; docs/export.md has their order."""
    substitutions = [[_LINK.pattern, "<url>"], [_SENTENCE_END.pattern, BREAK]]
    if language in _ELIDING:
        substitutions.insert(0, [_ELISION.pattern, r"\1 "])
    return {
        "language": language,
        "spelling": {chr(code): spelt for code, spelt in _SPELLING.items()},
        "substitutions": substitutions,
        "token": _TOKEN,
        "sentence_break": BREAK,
        "unspaced": _UNSPACED_RUN if language in _UNSPACED else None,
    }


@cache
def _compiled(pattern: str) -> "regex.Pattern[str]":
    import regex  # not at the top, so that a host which only trains does not need it

    return regex.compile(pattern)


def _fold(text: str, language: str) -> str:
    """Apply a language's rules for case and accents, and split elided or unspaced words."""
    from wordfreq.preprocess import preprocess_text

    text = preprocess_text(text, language)  # type: ignore[arg-type]
    if language in _ELIDING:
        return _ELISION.sub(r"\1 ", text)
    if language in _UNSPACED:
        return _compiled(_UNSPACED_RUN).sub(lambda run: _segment(run[0], _lexicon(language)), text)
    return text


@cache
def _lexicon(language: str) -> frozenset[str]:
    from wordfreq import top_n_list

    return frozenset(top_n_list(language, _LEXICON_SIZE))


def _segment(run: str, lexicon: frozenset[str]) -> str:
    """Split text without spaces into words, by greedy longest match against the lexicon."""
    words, at = [], 0
    while at < len(run):
        candidates = (run[at : at + size] for size in range(_LONGEST_WORD, 1, -1))
        words.append(next((word for word in candidates if word in lexicon), run[at]))
        at += len(words[-1])
    return f" {' '.join(words)} "
