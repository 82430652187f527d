"""A run's training and scored users of images, and the public facts that its model needs."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.classification.images import ImageModel, ImageUsers
from fedpriv.data.holdout import split_users
from fedpriv.data.images.labels import found_classes, parse_classes, require_same_numbers
from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.images.store import ImageStore, prepare_images
from fedpriv.data.partitions import parse_partition
from fedpriv.data.spellings import Spellings
from fedpriv.errors import InputError
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.data import ClassificationData
from fedpriv.runs.tasks.classification.overlap import Side, check_test_data, training_side
from fedpriv.runs.tasks.classification.sources import Sources, reading_test_data, run_sources
from fedpriv.runs.tasks.family import Inputs, OnRows
from fedpriv.training.task import Task


def open_images(run: RunStore, inputs: Inputs, on_rows: OnRows) -> ClassificationData:
    """Return a run's users, and record its model's classes and size and where they came from."""
    settings, (sources, test_sources) = run.settings, run_sources(run, inputs)
    size, model = ImageSize.parse(settings.images.image_size), _earlier_model(run)
    if model is not None and settings.start.init is not None:
        size = ImageSize.of(model.shape)

    def read(part: Sources) -> ImageStore:
        return prepare_images(part.items, part.options, size, on_rows)

    with reading_test_data():
        test = None if test_sources is None else read(test_sources)
    # On devices the server needs no more than test data.
    store = read(sources) if sources.items or test is None else test
    if model is None:
        model, read_off = new_model(settings, store, test)
        if not run.manifest.on_devices:  # whose data the server never reads
            run.record(counted=sorted({*run.manifest.counted, *read_off}))
    for name, part in (("data", store), ("test data", test)):
        if part is not None and part.shape != model.shape:
            raise InputError(
                f"The images of the {name} are {ImageSize.of(part.shape)}, but the model takes "
                f"{ImageSize.of(model.shape)}. Convert them all with `image_size`."
            )
    if test is not None:
        require_same_numbers(store.class_names, test.class_names, model.classes)
    run.record(model_facts=asdict(model))

    everyone = all_users(store, model, settings)
    training, scored = _split(everyone, settings)
    if test is not None:
        tested = Side(ids=Spellings.load(test.folder), sources=test.sources, images=test.digests)

        def trained_in(earlier: Settings, part: Sources) -> Side:
            return _side(_split(all_users(read(part), model, earlier), earlier)[0], earlier)

        check_test_data(run, _side(training, settings), tested, trained_in)
        if settings.holdout.score_on == "held-out":
            with reading_test_data():
                scored = _test_users(test, everyone, settings)
    return ClassificationData(
        run=run,
        task=model.task(training, scored),
        model=asdict(model),
        store=store.folder,
        scored_ids=Spellings.load(scored.store.folder).among(scored.keys),
    )


def described_task(description: Mapping[str, Any], settings: Settings) -> Task:
    """Return the task that `describe_for_nodes` describes, from this machine's cache."""
    model = ImageModel.from_json(description["model"])
    everyone = all_users(ImageStore(Path(description["store"])), model, settings)
    return model.task(_split(everyone, settings)[0])


def _earlier_model(run: RunStore) -> ImageModel | None:
    """Return the model of a run that resumes, or of the one that it starts from."""
    facts, init = run.manifest.model_facts, run.settings.start.init
    if facts is None and init is not None:
        facts = RunFolder(init).started_manifest().model_facts
    return None if facts is None else ImageModel.from_json(facts)


def new_model(
    settings: Settings, store: ImageStore, test: ImageStore | None
) -> tuple[ImageModel, set[str]]:
    """Return the model for these images, and the settings that had to be read off private ones."""
    stores = [store] if test is None else [store, test]
    read_off = set()
    classes = parse_classes(settings.images.classes)
    named = next((one.class_names for one in stores if one.class_names), None)
    if classes is None and named and len(named) > 1:
        classes = named
    elif classes is None:
        classes = found_classes(label for one in stores for label in one.labels)
        read_off.add("classes")
    # Test data are not protected, and training images of another size than theirs are refused.
    size = ImageSize.parse(settings.images.image_size)
    if test is None and (size is None or size.channels is None):
        read_off.add("image_size")
    model = ImageModel(
        network=settings.architecture.network,
        shape=store.shape,
        classes=classes,
        pixel_mean=settings.images.pixel_mean,
        pixel_std=settings.images.pixel_std,
    )
    return model, read_off


def all_users(store: ImageStore, model: ImageModel, settings: Settings) -> ImageUsers:
    """Return the store's own users, or those of the settings' partition."""
    partition, users = settings.benchmark.partition, settings.benchmark.partitions
    if partition is None or users is None:
        return ImageUsers.of(store, model)
    return ImageUsers.of(store, model, parse_partition(partition), users)


def _split(everyone: ImageUsers, settings: Settings) -> tuple[ImageUsers, ImageUsers]:
    """Return the users who train, and those of the others who are scored on."""
    holdout = settings.holdout
    training, held_out, validation = split_users(everyone, holdout.held_out, 1, holdout.validation)
    if len(training) == 0:
        raise InputError("Every user is held out; lower `held_out`, or give more users.")
    scored = validation if holdout.score_on == "validation" else held_out
    return everyone.select(training), everyone.select(scored)


def _side(training: ImageUsers, settings: Settings) -> Side:
    store = training.store
    return training_side(store, training.keys, settings, store.digests[training.images()])


def _test_users(store: ImageStore, everyone: ImageUsers, settings: Settings) -> ImageUsers:
    """Return the test data's own users, or under a partition, users like those who train."""
    own = ImageUsers.of(store, everyone.model)
    if settings.benchmark.partition is None:
        return own
    partition = parse_partition(settings.benchmark.partition)
    users = round(len(everyone) * len(store.pixels) / len(everyone.store.pixels))
    users = max(users, partition.fewest_users(len(np.unique(own.targets))))
    return ImageUsers.of(store, everyone.model, partition, users)
