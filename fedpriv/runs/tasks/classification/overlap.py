"""Finding test users who also train: in this run, in one that it starts from, or on a device."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fedpriv.accounting.ledger import Ledger
from fedpriv.data.spellings import Spellings
from fedpriv.data.store import MappedStore
from fedpriv.errors import InputError, warn
from fedpriv.runs.config.settings import IN_MEMORY, Settings
from fedpriv.runs.store.ancestry import lineage, origins
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.store.public_ids import NO_KEYS, Keys
from fedpriv.runs.store.run_store import RunStore, Status
from fedpriv.runs.tasks.classification.sources import Sources, training_sources
from fedpriv.runs.tasks.revisions import at_revisions

_CHANCE_COPIES = 0.05  # the share of test images that may equal training images by accident


@dataclass(frozen=True, kw_only=True)
class Side:
    """The users who train, or those who are scored on, as hashes."""

    ids: Spellings  # as the data have them, also under a partition
    is_made_up: bool = False  # by a partition
    sources: Keys = field(default_factory=NO_KEYS.copy)  # of their files
    images: Keys = field(default_factory=NO_KEYS.copy)

    def digest(self) -> str:
        """Return one hash of all the ids, or where some are lacking, of the files too."""
        parts = [self.ids.normal] if self.ids.are_complete else [self.ids.normal, self.sources]
        return hashlib.sha256(np.unique(np.concatenate(parts)).astype(">u8").tobytes()).hexdigest()[
            :16
        ]


def training_side(
    store: MappedStore, keys: Keys, settings: Settings, images: Keys = NO_KEYS
) -> Side:
    """Return a store's users with these keys. Under a partition, any of its authors may train."""
    ids, is_made_up = Spellings.load(store.folder), settings.benchmark.partition is not None
    return Side(
        ids=ids if is_made_up else ids.among(keys),
        is_made_up=is_made_up,
        sources=store.sources,
        images=images,
    )


def check_test_data(
    run: RunStore, training: Side, test: Side, read: Callable[[Settings, Sources], Side]
) -> None:
    """Check the test users against this run's training users, and those that `read` finds again.

    From now on the run's charges say which test data it has.
    """
    if not run.manifest.on_devices:  # where the server's data train nothing
        check_overlap(run, training, test)
    digest = test.digest()
    # A run with the same test data has checked them, and this one has taken over its caveats.
    unchecked = [one for one in lineage(origins(run.settings)) if one.test_digest != digest]
    for earlier in unchecked:
        if _has_same_data(run, earlier):
            continue
        if (trained := _trained_in(earlier, read)) is None:
            _assume_apart(
                run,
                "The data of a run that this one builds on cannot be read, so its users cannot be "
                "checked against the test data.",
            )
        else:
            check_overlap(run, trained, test, " in a run that this one builds on")
    _record_test_data(run, digest, unchecked)


def check_overlap(run: RunStore, training: Side, test: Side, where: str = "") -> None:
    """Refuse test users who also train, unless the run has no guarantee or gives it up."""
    if (evidence := _evidence(training, test)) is None:
        if (doubt := _doubt(training, test)) is not None:
            _assume_apart(run, doubt)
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
    run.add_caveat("test-overlap")


def _evidence(training: Side, test: Side) -> str | None:
    if np.isin(training.sources, test.sources).any():
        return "the same file or split is given for both"
    if shared := test.ids.count_in(training.ids):
        return (
            f"{shared:,} of the {len(test.ids.exact):,} have the id of a training user, as in "
            "LEAF's usual split"
        )
    # An image that the test data repeat, such as a blank one, is nobody's own.
    images, repeats = np.unique(test.images, return_counts=True)
    copies = int(np.isin(images[repeats == 1], training.images).sum())
    if copies > _CHANCE_COPIES * len(test.images):
        return f"{copies:,} of the {len(test.images):,} test images are also training images"
    return None


def _doubt(training: Side, test: Side) -> str | None:
    if alike := test.ids.count_in(training.ids, ignore_case=True):
        return (
            f"The ids of {alike:,} test users differ from those of training users only in case, "
            "and are taken for other people's."
        )
    if training.is_made_up and len(training.images):  # such a user is no more than their images
        return None
    if not (training.ids.are_complete and test.ids.are_complete):
        lacking = "training" if test.ids.are_complete else "test"
        return f"The {lacking} data lack user ids, so the test users cannot be checked."
    return None


def _assume_apart(run: RunStore, cause: str) -> None:
    warn(f"{cause} ε does not hold for anyone who both trains and is in the test data.")
    run.add_caveat("unnamed-test")


def _has_same_data(run: RunStore, earlier: Manifest) -> bool:
    reading = run.settings.reading
    is_by_path = not (run.manifest.on_devices or earlier.on_devices or IN_MEMORY in reading.data)
    return is_by_path and earlier.run_settings.reading == reading


def _trained_in(earlier: Manifest, read: Callable[[Settings, Sources], Side]) -> Side | None:
    """Return the training users of an earlier run, if its data can be read again."""
    settings = earlier.run_settings
    if earlier.on_devices or IN_MEMORY in settings.reading.data:
        return None
    try:
        data = at_revisions(settings.reading.data, earlier)
        return read(settings, training_sources(settings, data))
    except InputError:
        return None


def _record_test_data(run: RunStore, digest: str, unchecked: list[Manifest]) -> None:
    """Record the test data, and warn if runs that add up with this one had others."""
    if digest == run.manifest.test_digest:
        return
    others = {run.manifest.test_digest, *(one.test_digest for one in unchecked)} - {None}
    if (shared := run.settings.privacy.ledger) is not None:
        others |= {charge.scope.test_data if charge.scope else None for charge in Ledger(shared)}
    if others - {digest}:
        warn(
            "Earlier releases that add up with this run's had other test data, or none. Their "
            "total ε, and any cap, will not hold for anyone who trained in one run and is a test "
            "user of another."
        )
    run.record(test_digest=digest)
    if run.status is not Status.NEW:
        run.save_manifest()
