"""The same three users, for every reader to find."""

import pytest

from fedpriv.data.holdout import user_key
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import Vocabulary


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def words_in():
    """Read data, and return each named user's text as the model would see it."""
    vocabulary = Vocabulary(["one", "two", "three", "café", "don't", "мир"])

    def read(*data, users=("007", "NA", "7"), **options):
        store = prepare(data, ReadOptions(**options), vocabulary)
        names = {user_key(user): user for user in users}
        return {
            names[int(key)]: " ".join(
                vocabulary.spell(w >> 1) or "?" for w in store.words(index).tolist()
            )
            for index, key in enumerate(store.keys)
        }

    return read
