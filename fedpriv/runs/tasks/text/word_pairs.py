"""What a word-pair table is counted and scored on: the users of a run that it stands beside."""

from dataclasses import dataclass
from typing import Any, Self

from fedpriv.accounting.ledger import Ledger
from fedpriv.data.prepare import prepare
from fedpriv.data.word_lists import load_words, public_vocabulary
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import gather_test_set
from fedpriv.nextword.sequences import Pair, UserSequences
from fedpriv.nextword.word_pairs import MOST_WORDS, TOKENS_PER_USER
from fedpriv.runs.config.constants import require_same_population
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.tasks.family import OnRows
from fedpriv.runs.tasks.revisions import at_revisions
from fedpriv.runs.tasks.text.corpus import read_options, training_users
from fedpriv.runs.tasks.text.data import held_out_users, scored_sequences
from fedpriv.training.per_user import HeldOutUsers


@dataclass(frozen=True, kw_only=True)
class WordPairData:
    """A run's training users with the table's own limit on their words, and the run's test set."""

    users: UserSequences
    test_set: Pair
    held_out: HeldOutUsers  # the test set again, user by user
    words: int  # how many of the vocabulary's first words the table covers

    @classmethod
    def of_run(cls, folder: RunFolder, dataset: Any, on_rows: OnRows) -> Self:
        """Read the data of a run of the LSTM again, or the `dataset` that stood for them."""
        manifest = folder.started_manifest()
        settings = manifest.run_settings
        if has_private_vocabulary(folder.existing_ledger()):
            # Its words would bring their cost along, and the public ones are free.
            size = settings.text.vocabulary_size or MOST_WORDS
            vocabulary = public_vocabulary(size, settings.text.language)
        else:
            vocabulary = load_words(folder.vocabulary, settings.text.language)
        sources = at_revisions(settings.reading.data, manifest) if dataset is None else [dataset]
        store = prepare(sources, read_options(settings.reading), vocabulary, on_rows)
        users = training_users(store, settings)
        require_same_population(settings, manifest.constants, len(users))
        test_set = gather_test_set(scored_sequences(store, settings), settings.text.eval_tokens)
        if test_set is None:
            raise InputError(f"The users whom {folder.path} scored on are gone; restore the data.")
        return cls(
            users=UserSequences(store, users, TOKENS_PER_USER, settings.architecture.unroll),
            test_set=test_set,
            held_out=held_out_users(store, settings),
            words=min(len(vocabulary.words), MOST_WORDS),
        )


def has_private_vocabulary(ledger: Ledger) -> bool:
    """Say whether a run paid for its words, itself or through the run that it took them from."""
    return any(charge.release.kind == "vocabulary" for charge in ledger)
