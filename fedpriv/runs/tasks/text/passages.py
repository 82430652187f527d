"""Public text, cut into passages that each train as one user."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.formats.lines import PLAIN_TEXT
from fedpriv.data.holdout import user_key
from fedpriv.data.rows import NO_AUTHOR
from fedpriv.data.store import TokenStore
from fedpriv.errors import InputError
from fedpriv.nextword.metrics import evaluate, gather_test_set
from fedpriv.nextword.sequences import Passages, UserSequences
from fedpriv.nextword.task import Score
from fedpriv.runs.config.groups import TextSettings
from fedpriv.runs.store.public_ids import NO_KEYS
from fedpriv.runs.tasks.public_users import Entries, PublicUsers
from fedpriv.runs.tasks.text.models import TextModel
from fedpriv.training.task import Task

_FEW_AUTHORS = 10  # with fewer, as in one book, each passage stands for a person


@dataclass(frozen=True, kw_only=True)
class PublicPassages(PublicUsers):
    """The entries are the passages of `authors` that begin at the words `starts`."""

    model: TextModel
    store: TokenStore
    vocabulary: int
    authors: NDArray[np.intp]
    starts: NDArray[np.intp]
    score: Score | None

    def select(self, entries: Entries) -> Task:
        """Return the task on some passages, which are also scored on if nothing else is."""
        settings = self.model.settings
        passages = self.passages(
            entries, settings.text.tokens_per_user, settings.architecture.unroll
        )
        score = self.score or scorer(passages, settings.text)
        return self.model.task(passages, score, self.vocabulary)

    def passages(self, entries: Entries, tokens: int, unroll: int) -> Passages:
        """Return these entries' sequences."""
        return Passages(self.store, self.authors[entries], self.starts[entries], tokens, unroll)


def public_passages(
    store: TokenStore,
    users: NDArray[np.intp],
    vocabulary: int,
    model: TextModel,
    score: Score | None,
) -> PublicPassages:
    """Return all of these users' words, since nothing calls for a limit on a public user's."""
    if len(users) == 0:
        raise InputError("No user falls into the share `public_users`; raise it.")
    length = model.settings.text.tokens_per_user
    counts = (store.lengths()[users] + length - 1) // length
    authors = np.repeat(users, counts)
    nameless = store.keys[authors] == np.uint64(user_key(NO_AUTHOR))
    stands_alone = nameless | (len(users) < _FEW_AUTHORS)
    files = store.sources if len(users) == len(store) else NO_KEYS
    may_be_documents = PLAIN_TEXT in store.tally.detected  # whose names are no user ids
    return PublicPassages(
        owners=np.where(stands_alone, len(store) + np.arange(len(authors)), authors),
        keys=np.union1d(store.keys[authors[~nameless]], files),
        named=not nameless.any() and not may_be_documents,
        self_scored=score is None,
        model=model,
        store=store,
        vocabulary=vocabulary,
        authors=authors,
        starts=length * np.concatenate([np.arange(count) for count in counts]),
        score=score,
    )


def scorer(users: UserSequences, text: TextSettings) -> Score | None:
    """Return the evaluation on the first of these users, if they have any words."""
    test_set = gather_test_set(users, text.eval_tokens)
    if not test_set:
        return None
    return partial(evaluate, test_set=test_set, head_words=text.head_words)
