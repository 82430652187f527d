"""The workload as a user would run it: `fedpriv simulate --preset paper`, watched from outside.

A round includes Ray, reading the data, clipping after every batch, secret noise, accounting, the
ledger and the checkpoint.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from experiments import workload
from fedpriv.data.word_lists import public_vocabulary
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.records import read_records


def write_corpus(path: Path, users: int, vocabulary_size: int) -> None:
    """Write generated users of 1,600 words each."""
    words = np.array(public_vocabulary(vocabulary_size).words, dtype=object)
    ranks = (
        workload.generated_words(user, workload.TOKENS_PER_USER, vocabulary_size)
        for user in range(users)
    )
    texts = [" ".join(words[user]) for user in ranks]
    pq.write_table(pa.table({"user": list(map(str, range(users))), "text": texts}), path)


def main() -> None:
    arguments = workload.peer_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        corpus, run = Path(scratch, "generated.parquet"), RunFolder(Path(scratch, "run"))
        write_corpus(corpus, 3 * arguments.users, arguments.words)
        settings = {
            "preset": "paper",
            "data": corpus,
            "vocabulary-size": arguments.words,
            "sampled-softmax": arguments.sampled_softmax,
            "held-out": 0,
            "algorithm": arguments.algorithm,
            "users-per-round": arguments.users,
            "rounds": arguments.rounds + 1,
            "noise-multiplier": workload.NOISE_STD * arguments.users / workload.CLIP_NORM,
            "workers": arguments.workers,
            "backend": arguments.backend,
            "out": run.path,
        }
        command = [sys.executable, "-m", "fedpriv", "simulate", "--quiet", "--diagnostics"]
        command += [f"--{name}={value}" for name, value in settings.items() if value is not None]
        ends: list[float] = []
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                ends += [time.perf_counter()] * (len(read_records(run.metrics)) - len(ends))
                time.sleep(0.02)
        if process.returncode:
            sys.exit(process.returncode)
        # Cohorts vary in size, so count the users who were really trained.
        users = sum(line["nonprivate_usable_updates"] for line in read_records(run.diagnostics)[1:])
    print(f"users_per_second={users / (ends[-1] - ends[0]):.3f}")


if __name__ == "__main__":
    main()
