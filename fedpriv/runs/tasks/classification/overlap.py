"""Finding test users who also train: in this run, in one that it starts from, or on a device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedpriv.data.holdout import user_key
from fedpriv.data.rows import NO_AUTHOR
from fedpriv.errors import InputError, warn
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.ancestry import lineage, origins
from fedpriv.runs.store.public_ids import NO_KEYS, Keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.sources import Sources, record_caveat, training_sources
from fedpriv.runs.tasks.revisions import at_revisions

_CHANCE_COPIES = 0.05  # the share of test images that may equal training images by accident


@dataclass(frozen=True, kw_only=True)
class Side:
    """The users who train, or those who are scored on, as hashes."""

    keys: Keys  # of their ids
    is_made_up: bool = False  # by a partition, so that the ids mean nothing
    sources: Keys = field(default_factory=NO_KEYS.copy)  # of their files
    images: Keys = field(default_factory=NO_KEYS.copy)

    @property
    def has_ids(self) -> bool:
        """Whether all of the data are under the ids of real users."""
        return not self.is_made_up and np.uint64(user_key(NO_AUTHOR)) not in self.keys


def check_test_data(
    run: RunStore, training: Side, test: Side, read: Callable[[Settings, Sources], Side]
) -> None:
    """Check the test users against this run's training users, and those that `read` finds again."""
    if not run.manifest.on_devices:  # where the server's data train nothing
        check_overlap(run, training, test)
    for earlier in lineage(origins(run.settings)):
        settings = earlier.run_settings
        is_checked = settings.reading == run.settings.reading and not run.manifest.on_devices
        if earlier.on_devices or is_checked:
            continue
        data = at_revisions(settings.reading.data, earlier)
        try:
            trained = read(settings, training_sources(settings, data))
        except InputError:
            warn(
                "The data of a run that this one builds on cannot be read, so its users cannot be "
                "checked against the test data. ε does not hold for anyone who is in both."
            )
            continue
        check_overlap(run, trained, test, " in a run that this one builds on")


def check_overlap(run: RunStore, training: Side, test: Side, where: str = "") -> None:
    """Refuse test users who also train, unless the run has no guarantee or gives it up."""
    if (evidence := _evidence(training, test)) is None:
        if training.has_ids and not test.has_ids:
            warn(
                "The test data lack user ids, so they cannot be checked against the training "
                "users. ε does not hold for anyone who is in both."
            )
        return
    privacy = run.settings.privacy
    has_noise = 0 not in (privacy.noise_multiplier, privacy.noise_std)
    if has_noise and not run.settings.benchmark.allow_test_overlap:
        raise InputError(
            f"Test users also train{where}: {evidence}. Their scores are exact, so no ε would "
            "protect them. Give `test_data` of other users, or only the training files as `data`, "
            "so that `held_out` users are scored. To repeat a published figure, set "
            "`noise_multiplier` to 0, or give `allow_test_overlap`, which voids the guarantee."
        )
    record_caveat(run, "test-overlap")


def _evidence(training: Side, test: Side) -> str | None:
    if np.isin(training.sources, test.sources).any():
        return "the same file or split is given for both"
    shared = 0 if training.is_made_up else int(np.isin(test.keys, training.keys).sum())
    if shared:
        return (
            f"{shared:,} of the {len(test.keys):,} have the id of a training user, as in LEAF's "
            "usual split"
        )
    if training.has_ids and test.has_ids:
        return None
    # An image that the test data repeat, such as a blank one, is nobody's own.
    images, repeats = np.unique(test.images, return_counts=True)
    copies = int(np.isin(images[repeats == 1], training.images).sum())
    if copies > _CHANCE_COPIES * len(test.images):
        return f"{copies:,} of the {len(test.images):,} test images are also training images"
    return None
