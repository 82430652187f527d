"""Releasing a comparison's word-pair tables, each once, after the runs that they stand beside."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from fedpriv.accounting.accountants import Guarantee
from fedpriv.accounting.ledger import Ledger
from fedpriv.durable import reserved_space
from fedpriv.nextword.word_pairs import TOKENS_PER_USER, WordPairTable
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.word_pairs import PairCounter
from fedpriv.reports.runs import StoredRun
from fedpriv.reports.series import Series
from fedpriv.reports.word_pairs import (
    SCORE,
    SCORES_FILE,
    StoredWordPairs,
    WordPairScores,
    WordPairSeries,
    word_pair_label,
)
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.output.progress import Display, format_scores
from fedpriv.runs.simulation import inputs_for
from fedpriv.runs.store.documents import write_document
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.scope import scope_of
from fedpriv.runs.store.shared_ledger import open_shared_ledger
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.text.word_pairs import WordPairData, has_private_vocabulary
from fedpriv.sweeps.folder import SweepFolder
from fedpriv.sweeps.word_pair_plan import table_budget, table_noise


@dataclass(frozen=True)
class WordPairTables:
    """The tables beside some finished series, which share their users and come oldest first."""

    series: Sequence[Series]
    folder: SweepFolder
    inputs: Inputs
    display: Display

    def release(self) -> list[WordPairSeries]:
        """Return a table for each budget and seed, making those that are missing."""
        # If nobody was held out, keep the budget.
        if not any(SCORE in one.first.scores for one in self.series):
            return []
        beside: dict[Guarantee, Series] = {}
        for one in self.series:
            run = one.costliest
            if budget := table_budget(run.settings, run.constants, run.ledger.costs()):
                beside.setdefault(budget, one)
        return [
            WordPairSeries(
                level=one.level,
                tables={seed: self._table(budget, run) for seed, run in one.runs.items()},
            )
            for budget, one in beside.items()
        ]

    def notes(self, word_pairs: Sequence[WordPairSeries]) -> Iterator[str]:
        """Yield what a reader must know of the tables."""
        tables = [table for one in word_pairs for table in one.tables.values()]
        if not tables:
            return
        words = f"the first {tables[0].scores.words:,} words of the vocabulary"
        if has_private_vocabulary(self.series[0].first.ledger):
            words = f"the {tables[0].scores.words:,} most frequent words of the public list"
        yield (
            "The word-pair (bigram) table is a baseline without a neural network. It counts which "
            f"word follows which in each training user's first {TOKENS_PER_USER:,} words, adds "
            f"noise once, and suggests the commonest next word. It covers {words}, and is scored "
            "on the same targets as the runs. Each table spends an ε of its own, as a run does."
        )
        if repeated := sum(len(table.ledger) > 1 for table in tables):
            yield f"{repeated} of the tables were cut off and charged again, as their ε shows."

    @cached_property
    def _data(self) -> WordPairData:
        run = self.series[0].first
        dataset = inputs_for(run.settings, self.inputs).dataset
        return WordPairData.of_run(run.folder, dataset, self.display.rows_read)

    def _table(self, budget: Guarantee, run: StoredRun) -> StoredWordPairs:
        path, label = self.folder.word_pair_folder(run.folder), word_pair_label(budget.epsilon)
        if earlier := (path / SCORES_FILE).exists():
            _join_shared_ledger(StoredWordPairs.read(path).ledger, run)
        else:
            self.display.heading = ""
            self.display.stage(label)
            self._release(path, budget, run)
        table = StoredWordPairs.read(path)
        outcome = "finished earlier" if earlier else format_scores({SCORE: table.scores.top1})
        self.display.announce(f"{label}: {table.guarantee}  {outcome}")
        return table

    def _release(self, path: Path, budget: Guarantee, run: StoredRun) -> None:
        data, randomness = self._data, Randomness(run.settings.running.seed)
        counter = PairCounter(noise_multiplier=table_noise(budget), randomness=randomness)
        ledger = Ledger(RunFolder(path).ledger)
        _join_shared_ledger(ledger, run)
        # It leaves out the same users as the run, but has none of its hooks or public data.
        scope = replace(scope_of(run.manifest, diagnostics=False), caveats=())
        charge = partial(ledger.charge, run=_table_id(run), scope=scope)
        with reserved_space(path, 0):
            table = WordPairTable.train(data.users, data.words, counter, charge)
        scores = WordPairScores(
            target_epsilon=None if budget.epsilon == math.inf else budget.epsilon,
            delta=budget.delta,
            accountant=budget.accountant,
            charges=len(ledger),
            words=data.words,
            top1=table.top1(data.test_set),
        )
        held_out = data.held_out
        if counts := HeldOutCounts.of(map(table.count_top1, held_out.users), held_out.keys):
            counts.write(path)
        write_document(path / SCORES_FILE, scores)


def _join_shared_ledger(own: Ledger, run: StoredRun) -> None:
    """Check that any shared ledger has the table's charges, and take on those that only it has."""
    if run.settings.privacy.ledger is not None:
        own.share_with(open_shared_ledger(run.settings.privacy, own), _table_id(run))


def _table_id(run: StoredRun) -> str:
    """Return the id in a table's charges. It outlasts the table's folder, as the run's id does."""
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{run.manifest.id}/word-pairs").hex
