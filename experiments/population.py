"""The paper's population on one machine: python -m experiments.population

It generates 763,430 users of 1,600 words, which needs 5 GB of temporary disk, and runs DP-FedSGD
on them with small and large cohorts.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments import workload
from experiments.watching import memory_samples
from fedpriv.data.origin import ReadOptions
from fedpriv.data.prepare import prepare
from fedpriv.data.vocabulary import Packed, Vocabulary
from fedpriv.data.word_lists import public_vocabulary
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.records import read_records

USERS, DISTINCT_TEXTS = 763_430, 100
ROUNDS_BY_COHORT = {50: 40, 5000: 2}


class Remembering(Vocabulary):
    """Cuts each distinct text only once, which builds the same store in a fraction of the time."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(words)
        self._pack_one = cache(lambda text: Vocabulary.pack(self, [text]))

    def pack(self, texts: Sequence[str]) -> Packed:
        words, lengths = zip(*map(self._pack_one, texts), strict=True)
        return np.concatenate(words), np.concatenate(lengths)


def prepare_population(corpus: Path) -> None:
    vocabulary = Remembering(public_vocabulary(workload.WORDS).words)
    words = np.array(vocabulary.words, dtype=object)
    ranks = (workload.generated_words(n, workload.TOKENS_PER_USER) for n in range(DISTINCT_TEXTS))
    texts = pa.DictionaryArray.from_arrays(
        np.arange(USERS, dtype=np.int32) % DISTINCT_TEXTS, [" ".join(words[row]) for row in ranks]
    )
    pq.write_table(pa.table({"user": np.arange(USERS), "text": texts}), corpus, store_schema=False)
    store = prepare([corpus], ReadOptions(), vocabulary)
    print(f"{len(store):,} generated users, {store.lengths().sum():,} tokens", flush=True)


def measure(corpus: Path, cohort: int, rounds: int) -> None:
    run = RunFolder(corpus.with_name(f"run-{cohort}"))
    command = [sys.executable, "-m", "fedpriv", "simulate", "--preset=paper", "--algorithm=fedsgd"]
    command += [f"--data={corpus}", f"--users-per-round={cohort}", f"--rounds={rounds}"]
    command += ["--held-out=0", "--quiet", f"--out={run.path}"]
    began, first_charge, halfway = time.perf_counter(), 0.0, 0
    process = subprocess.Popen(command, text=True, stdout=subprocess.DEVNULL)
    with memory_samples(process, "Anonymous") as memory:
        while process.poll() is None:
            if not first_charge and len(read_records(run.ledger)) > 1:
                first_charge = time.perf_counter() - began
            if not halfway and len(read_records(run.metrics)) >= rounds // 2:
                halfway = len(memory)
            time.sleep(0.2)
    if process.returncode:
        sys.exit(process.returncode)
    print(
        f"{cohort:,} users a round, {rounds} rounds: the first started after {first_charge:.1f} s; "
        f"peak private memory {max(memory[:halfway]):.2f} GB in the first half, and "
        f"{max(memory[halfway:]):.2f} GB in the second",
        flush=True,
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FEDPRIV_CACHE"] = scratch
        corpus = Path(scratch, "generated.parquet")
        prepare_population(corpus)
        for cohort, rounds in ROUNDS_BY_COHORT.items():
            measure(corpus, cohort, rounds)


if __name__ == "__main__":
    main()
