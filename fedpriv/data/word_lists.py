"""Public vocabularies: a language's most frequent words, or a file of the user's."""

from collections.abc import Iterable
from pathlib import Path

from fedpriv.data.encoding import decode
from fedpriv.data.tokens import Vocabulary, tokenize
from fedpriv.durable import replace_file
from fedpriv.errors import InputError


def public_vocabulary(size: int | None) -> Vocabulary:
    """Return the most frequent English words according to `wordfreq`."""
    from wordfreq import iter_wordlist
    from wordfreq.numbers import has_digit_sequence

    # Its list spells all longer numbers with zeros, as patterns rather than words.
    entries = (entry for entry in iter_wordlist("en") if not has_digit_sequence(entry))
    return _first_words(entries, size)


def read_vocabulary(path: Path, size: int | None = None) -> Vocabulary:
    """Return the first words of a file that has one a line; a count after the word is ignored."""
    try:
        with path.open("rb") as file:
            lines = [line.replace(",", " ").replace(";", " ").split() for line in decode(file)]
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Set `vocabulary` to public, or to a file with "
            "one word a line."
        ) from None
    vocabulary = _first_words((line[0].strip('"') for line in lines if line), size)
    if not vocabulary.words:
        raise InputError(f"{path} holds no word; `vocabulary` needs a file with one word a line.")
    return vocabulary


def save_words(path: Path, vocabulary: Vocabulary) -> None:
    """Write a model's vocabulary, one word a line in the order of their ids."""
    replace_file(path, "".join(f"{word}\n" for word in vocabulary.words).encode())


def load_words(path: Path) -> Vocabulary:
    """Read what `save_words` wrote, word for word."""
    try:
        return Vocabulary(path.read_text("utf-8-sig").split())
    except (OSError, UnicodeError):
        raise InputError(f"{path} is missing or damaged; restore it from a copy.") from None


def _first_words(entries: Iterable[str], size: int | None) -> Vocabulary:
    """Keep the entries that the tokeniser can yield, spelt as it spells them."""
    words: dict[str, None] = {}
    for entry in entries:
        tokens = tokenize(entry)
        if len(tokens) == 1 and tokens[0][0] not in "<\n":
            words[tokens[0]] = None
        if len(words) == size:
            break
    return Vocabulary(list(words))
