"""Finding test users who also train."""

from dataclasses import dataclass

import numpy as np

from fedpriv.data.store import MappedStore
from fedpriv.errors import InputError, warn
from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.sources import record_caveat

_CHANCE_COPIES = 0.05  # the share of test images that may equal training images by accident


@dataclass(frozen=True)
class Side:
    """The users who train, or those of the test data."""

    keys: Keys | None  # None if they have no ids of their own
    store: MappedStore
    digests: Keys | None = None  # of their examples


def check_overlap(run: RunStore, training: Side, test: Side) -> None:
    """Refuse test users who also train, unless the run has no guarantee or gives it up."""
    if run.manifest.on_devices:  # where the server's data train nothing
        return
    if (evidence := _evidence(training, test)) is None:
        if training.keys is not None and test.keys is None:
            warn(
                "The test data lack user ids, so they cannot be checked against the training "
                "users. ε does not hold for anyone who is in both."
            )
        return
    privacy = run.settings.privacy
    has_noise = 0 not in (privacy.noise_multiplier, privacy.noise_std)
    if has_noise and not run.settings.benchmark.allow_test_overlap:
        raise InputError(
            f"Test users also train: {evidence}. Their scores are exact, so no ε would protect "
            "them. Give `test_data` of other users, or only the training files as `data`, so that "
            "`held_out` users are scored. To repeat a published figure, set `noise_multiplier` to "
            "0, or give `allow_test_overlap`, which voids the guarantee."
        )
    record_caveat(run, "test-overlap")


def _evidence(training: Side, test: Side) -> str | None:
    if np.isin(training.store.sources, test.store.sources).any():
        return "the same file or split is given for both"
    if training.keys is not None and test.keys is not None:
        shared = int(np.isin(test.keys, training.keys).sum())
        if shared:
            return (
                f"{shared:,} of the {len(test.keys):,} test users have the id of a training user, "
                "as in LEAF's usual split"
            )
    elif training.digests is not None and test.digests is not None:
        distinct = np.unique(test.digests)
        copies = int(np.isin(distinct, training.digests).sum())
        if copies > _CHANCE_COPIES * len(distinct):
            return f"{copies:,} of the {len(distinct):,} test images are also training images"
    return None
