"""Time `fedpriv data` on generated text: python -m experiments.preparation [MILLIONS ...]

Each row is by a random user, which is the worst order for grouping rows by user.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.workload import WORDS, generated_words
from fedpriv.data.word_lists import public_vocabulary

WORDS_PER_ROW, ROWS_PER_USER, DISTINCT_ROWS = 25, 8, 100_000


def write_rows(path: Path, tokens: int) -> None:
    words = np.array(public_vocabulary(WORDS).words, dtype=object)
    ranks = generated_words(0, DISTINCT_ROWS * WORDS_PER_ROW).reshape(-1, WORDS_PER_ROW)
    texts = [json.dumps(" ".join(row)) for row in words[ranks]]
    rows = tokens // WORDS_PER_ROW
    with path.open("w") as file:
        for row, user in enumerate(
            np.random.default_rng(0).integers(rows // ROWS_PER_USER, size=rows)
        ):
            file.write(f'{{"author": "user{user}", "body": {texts[row % DISTINCT_ROWS]}}}\n')


def measure(path: Path) -> str:
    # Started from a bare shell, so that its peak memory does not begin at this process's.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", _MEASURED, "data", str(path)]
    began = time.perf_counter()
    done = subprocess.run(
        [*command, "--json", "--quiet"],
        env={**os.environ, "FEDPRIV_CACHE": str(path.parent)},
        capture_output=True,
        check=True,
    )
    seconds, facts = time.perf_counter() - began, json.loads(done.stdout)
    return (
        f"{facts['tokens']:,} generated tokens, {facts['users']:,} users: {seconds:.1f} s, "
        f"peak memory {int(done.stderr) / 1024:.0f} MiB"
    )


_MEASURED = """
import atexit, resource, sys
from fedpriv.cli.main import main
atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr))
main()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("millions", type=int, nargs="*", default=[10, 100], help="of tokens")
    for millions in parser.parse_args().millions:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "generated.jsonl")
            write_rows(path, millions * 10**6)
            print(measure(path), flush=True)


if __name__ == "__main__":
    main()
