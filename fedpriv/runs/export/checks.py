"""What an export's files compute: their test vectors, and their scores on the run's test set."""

import math
from typing import Any

import torch
from torch import nn

from fedpriv.errors import InputError
from fedpriv.runs.engine.scoring import score
from fedpriv.runs.simulation import inputs_for
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.records import last_scores, read_records
from fedpriv.runs.store.run_store import ReadOnlyStore
from fedpriv.runs.tasks.exporting import Example, Exported
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.registry import family_of

_LARGEST = 5  # logits in a test vector
# Of a logit. Another runtime may round an 8-bit model's inputs the other way.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 0.25


def vectors_of(exported: Exported) -> dict[str, Any]:
    """Return the content of test_vectors.json: each example, with each file's largest logits."""
    networks = exported.networks
    return {
        "format": "fedpriv-test-vectors",
        "version": 1,
        "tolerance": {n: _QUANTIZED_TOLERANCE if ".int8." in n else _TOLERANCE for n in networks},
        "vectors": [
            example.described
            | {"expected": {name: _largest(network, example) for name, network in networks.items()}}
            for example in exported.examples
        ],
    }


def _largest(network: nn.Module, example: Example) -> dict[str, list[Any]]:
    last = network(example.batch).flatten(0, -2)[-1]
    logits, ids = torch.topk(last, min(_LARGEST, len(last)))
    return {"ids": ids.tolist(), "logits": [round(logit, 5) for logit in logits.tolist()]}


def scores_of(
    exported: Exported, folder: RunFolder, manifest: Manifest, *, measure: bool
) -> dict[str, Any]:
    """Return the run's last scores, and those of each converted file, or else why not."""
    own = last_scores(read_records(folder.metrics))
    scores: dict[str, Any] = {"run": own, "files": {}, "not_measured": None}
    if not exported.networks:
        return scores
    if not measure:
        return scores | {"not_measured": "Measuring was turned off."}
    if not own:
        return scores | {"not_measured": "The run has no scores to compare with."}
    try:
        return scores | {"files": _measure(exported, folder, manifest, own)}
    except InputError as error:
        return scores | {"not_measured": f"The run's test data are not at hand. {error}"}


def _measure(
    exported: Exported, folder: RunFolder, manifest: Manifest, own: dict[str, float]
) -> dict[str, dict[str, float]]:
    family, run = family_of(manifest), ReadOnlyStore(manifest, folder)
    data = family.open_data(run, inputs_for(run.settings, Inputs()), lambda _: None)
    task = data.private_task()
    files = {name: score(task, network, "cpu") for name, network in exported.networks.items()}
    # A trivial guess's score depends on the test set alone. Another set might hold training users.
    guesses = [name for name, metric in family.metrics.items() if metric.is_baseline]
    for scores in files.values():
        if not all(math.isclose(scores.get(name, -1), own.get(name, -2)) for name in guesses):
            raise InputError("Its files have changed since the run.")
    return files
