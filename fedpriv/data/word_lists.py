"""Public vocabularies: a language's most frequent words, or a word list in a file."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fedpriv.data.compression import open_bytes
from fedpriv.data.encoding import decode
from fedpriv.data.formats.lines import bounded_lines
from fedpriv.data.origin import Origin, ReadOptions
from fedpriv.data.tokens import tokenize
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, require_choice, warn

_NUMBER = re.compile(r"[-+#]?\d[\d.]*(?:[eE][-+]?\d+)?[%:)]?")


def require_language(language: str) -> None:
    """Refuse a language that `wordfreq` has no words or spelling rules for."""
    if language != "en":
        from wordfreq import available_languages

        require_choice("language", language, sorted(available_languages()))


def public_vocabulary(size: int | None, language: str = "en") -> Vocabulary:
    """Return the language's most frequent words according to `wordfreq`."""
    from wordfreq import iter_wordlist
    from wordfreq.numbers import has_digit_sequence

    # Its list spells all longer numbers with zeros, as patterns rather than words.
    entries = (entry for entry in iter_wordlist(language) if not has_digit_sequence(entry))
    return _first_words(entries, size, language)


def read_vocabulary(
    path: Path, size: int | None = None, language: str = "en", encoding: str | None = None
) -> Vocabulary:
    """Return the first words of a file that has one a line, or of a JSON list or object.

    Ranks, counts and a header beside the words are ignored.
    """
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on impossible names)
        raise InputError(
            f"Cannot read {path}: there is no such file. Set `vocabulary` to public, private or "
            "a file with one word a line."
        )
    origin = Origin(str(path), ReadOptions(encoding=encoding), Counter())
    with open_bytes(path) as file, decode(file, origin) as content:
        lines = list(bounded_lines(content, origin))
    for warning in origin.warnings:
        warn(f"{path} {warning}")
    text = "".join(lines)
    try:
        entries = (
            _words_in_json(text) if re.match(r'\s*[\[{]\s*"', text) else _words_in_table(lines)
        )
        vocabulary = _first_words(entries, size, language)
        if not vocabulary.words:
            raise ValueError("holds no word")
    except ValueError as error:
        raise InputError(
            f"{path} {error}; `vocabulary` needs a file with one word a line."
        ) from None
    return vocabulary


def _words_in_json(text: str) -> list[str]:
    """Return a list's words, or an object's keys in the order of their ids or counts."""
    try:
        words = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON") from None
    if isinstance(words, dict) and all(isinstance(n, int | float) for n in words.values()):
        numbers = sorted(words.values())
        are_ids = numbers[0] in (0, 1) and len(set(numbers)) == len(numbers) > numbers[-1] / 2
        words = sorted(words, key=words.__getitem__, reverse=not are_ids)
    if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise ValueError("is JSON, but neither a list of words nor a number for each word")
    if any(word.startswith("\u0120") for word in words):
        raise ValueError("holds a tokeniser's pieces of words")
    return words


def _words_in_table(lines: list[str]) -> list[str]:
    """Return the first column that is not mostly numbers."""
    rows = [cells for line in lines if (cells := re.sub(r'[,;|"]', " ", line).split())]
    if len(rows) == 1 and sum(not _NUMBER.fullmatch(cell) for cell in rows[0]) > 1:
        raise ValueError("has all its words on one line")
    numeric = [[bool(_NUMBER.fullmatch(cell)) for cell in row] for row in rows]
    if rows[1:] and rows[0][1:] and not any(numeric[0]) and all(map(any, numeric[1:10])):
        rows, numeric = rows[1:], numeric[1:]  # a header
    firsts = Counter(row.index(False) for row in numeric if not all(row))
    if rows and not firsts:
        raise ValueError("holds only numbers")
    column = max(firsts, key=firsts.__getitem__, default=0)
    return [row[column] for row in rows if len(row) > column]


def save_words(path: Path, vocabulary: Vocabulary) -> None:
    """Write a model's vocabulary, one word a line in the order of their ids."""
    replace_file(path, "".join(f"{word}\n" for word in vocabulary.words).encode())


def load_words(path: Path, language: str) -> Vocabulary:
    """Read what `save_words` wrote, word for word."""
    try:
        return Vocabulary(path.read_text("utf-8-sig").split(), language)
    except (OSError, UnicodeError):
        raise InputError(f"{path} is missing or damaged; restore it from a copy.") from None


def _first_words(entries: Iterable[str], size: int | None, language: str) -> Vocabulary:
    """Return a vocabulary of the first `size` entries that tokenise to a single word."""
    words: dict[str, None] = {}
    for entry in entries:
        tokens = tokenize(entry, language)
        if len(tokens) == 1 and tokens[0][0] not in "<\n":
            words[tokens[0]] = None
        if len(words) == size:
            break
    return Vocabulary(list(words), language)
