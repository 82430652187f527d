"""Public vocabularies: a language's most frequent words, or a file of the user's."""

from collections.abc import Iterable
from pathlib import Path

from fedpriv.data.encoding import read_text
from fedpriv.data.tokens import tokenize
from fedpriv.data.vocabulary import Vocabulary
from fedpriv.durable import replace_file
from fedpriv.errors import InputError, require_choice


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


def read_vocabulary(path: Path, size: int | None = None, language: str = "en") -> Vocabulary:
    """Return the first words of a file that has one a line; a count after the word is ignored."""
    try:
        text = read_text(path).replace(",", " ").replace(";", " ")
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Set `vocabulary` to public, private or a "
            "file with one word a line."
        ) from None
    lines = map(str.split, text.split("\n"))
    vocabulary = _first_words((line[0].strip('"') for line in lines if line), size, language)
    if not vocabulary.words:
        raise InputError(f"{path} holds no word; `vocabulary` needs a file with one word a line.")
    return vocabulary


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
    """Keep the entries that the tokeniser can yield, spelt as it spells them."""
    words: dict[str, None] = {}
    for entry in entries:
        tokens = tokenize(entry, language)
        if len(tokens) == 1 and tokens[0][0] not in "<\n":
            words[tokens[0]] = None
        if len(words) == size:
            break
    return Vocabulary(list(words), language)
