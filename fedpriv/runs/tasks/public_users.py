"""The users who need no protection: a task's own, or public text cut into passages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.formats.lines import PLAIN_TEXT
from fedpriv.data.holdout import user_key
from fedpriv.data.rows import NO_AUTHOR
from fedpriv.data.store import TokenStore
from fedpriv.errors import InputError
from fedpriv.nextword.sequences import Passages
from fedpriv.nextword.task import Score
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.public_ids import NO_KEYS, Keys, id_keys
from fedpriv.runs.tasks.text.task import next_word_task, scorer
from fedpriv.training.task import Task

Entries = NDArray[np.intp]
_FEW_AUTHORS = 10  # with fewer, as in one book, each passage stands for a person


@dataclass(frozen=True, kw_only=True)
class PublicUsers:
    """Entries that each train as one user. One author may own several."""

    owners: NDArray[np.intp]  # of each entry
    keys: Keys  # what no private side may have too
    named: bool  # whether all of them can be told from private users by their ids
    select: Callable[[Entries], Task]
    self_scored: bool = False  # a selection's evaluation is on its own entries

    @property
    def caveats(self) -> set[str]:
        """What a model that has seen them must disclose."""
        return {"public"} if self.named else {"public", "unnamed-public"}

    def everyone(self) -> Task:
        """Return the task on all entries."""
        return self.select(np.arange(len(self.owners)))

    def one_each(self) -> Task:
        """Return the task on each owner's first entry, which is what a private user trains on."""
        return self.select(np.unique(self.owners, return_index=True)[1])

    def split(self, share: float) -> tuple[Entries, Entries]:
        """Return the entries to train on, and in a fixed shuffle those of a share of the owners."""
        rng, owners = np.random.default_rng(0), np.unique(self.owners)
        count = min(int(np.ceil(share * len(owners))), len(owners) - 1)
        held = np.isin(self.owners, rng.permutation(owners)[:count])
        return np.flatnonzero(~held), rng.permutation(np.flatnonzero(held))


def public_passages(
    store: TokenStore,
    users: NDArray[np.intp],
    vocabulary: int,
    settings: Settings,
    score: Score | None,
) -> PublicUsers:
    """Return all of these users' words, since nothing calls for a limit on a public user's."""
    if len(users) == 0:
        raise InputError("No user falls into the share `public_users`; raise it.")
    counts = -(-store.lengths()[users] // settings.tokens_per_user)
    authors = np.repeat(users, counts)
    starts = settings.tokens_per_user * np.concatenate([np.arange(count) for count in counts])
    nameless = store.keys[authors] == np.uint64(user_key(NO_AUTHOR))
    alone = nameless | (len(users) < _FEW_AUTHORS)

    def select(entries: Entries) -> Task:
        passages = Passages(
            store, authors[entries], starts[entries], settings.tokens_per_user, settings.unroll
        )
        return next_word_task(passages, score or scorer(passages, settings), vocabulary, settings)

    return PublicUsers(
        owners=np.where(alone, len(store) + np.arange(len(authors)), authors),
        keys=np.union1d(
            store.keys[authors[~nameless]], store.sources if len(users) == len(store) else NO_KEYS
        ),
        named=not nameless.any()
        and PLAIN_TEXT not in store.tally.detected,  # files may be documents
        select=select,
        self_scored=score is None,
    )


def task_users(task: Task, users: Sequence[Any] | Mapping[Any, Any]) -> PublicUsers:
    """Return a task's public users, or for an analysis that is not private, its others."""
    ids = list(users) if isinstance(users, Mapping) else range(len(users))
    return PublicUsers(
        owners=np.arange(len(ids)),
        keys=id_keys(users),
        named=isinstance(users, Mapping) and isinstance(task.data, Mapping),
        select=lambda entries: task.with_users(_Selection(users, [ids[i] for i in entries])),
    )


@dataclass(frozen=True)
class _Selection(Sequence[Any]):
    """Some users of data that may load lazily."""

    users: Any
    ids: list[Any]

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, user: Any) -> Any:
        return self.users[self.ids[user]]
