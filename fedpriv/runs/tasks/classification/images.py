"""A run's training and scored users of images, and the public facts that its model needs."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from fedpriv.classification.images import ImageModel, ImageUsers
from fedpriv.data.holdout import split_users
from fedpriv.data.images.labels import found_classes, numbered, parse_classes
from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.images.store import ImageStore, prepare_images
from fedpriv.data.partitions import parse_partition
from fedpriv.errors import InputError
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.data import ClassificationData
from fedpriv.runs.tasks.classification.overlap import Side, check_overlap
from fedpriv.runs.tasks.classification.sources import reading_test_data, run_sources
from fedpriv.runs.tasks.family import Inputs, OnRows
from fedpriv.training.task import Task


def open_images(run: RunStore, inputs: Inputs, on_rows: OnRows) -> ClassificationData:
    """Return a run's users, and record its model's classes and size and where they came from."""
    settings, (sources, test_sources) = run.settings, run_sources(run, inputs)
    size = ImageSize.parse(settings.images.image_size)
    facts = run.manifest.model_facts
    if settings.start.init is not None:
        facts = facts or RunFolder(settings.start.init).started_manifest().model_facts
        size = ImageSize.of(ImageModel.from_json(facts or {}).shape)
    store = prepare_images(sources.items, sources.options, size, on_rows) if sources.items else None
    test_store = None
    if test_sources is not None:
        with reading_test_data():
            test_store = prepare_images(test_sources.items, test_sources.options, size, on_rows)
    model = _new_model(run, store, test_store) if facts is None else ImageModel.from_json(facts)
    for name, read in (("data", store), ("test data", test_store)):
        if read is not None and read.shape != model.shape:
            raise InputError(
                f"The images of the {name} are {ImageSize.of(read.shape)}, but the model takes "
                f"{ImageSize.of(model.shape)}. Convert them all with `image_size`."
            )
    run.record(model_facts=asdict(model))
    if store is None:  # on devices, where the server needs no more than test data
        assert test_store is not None
        tested = ImageUsers.of(test_store, model)
        task = model.task(tested, tested, per_user=test_store.has_ids)
        return ClassificationData(task, tested.keys, "images", asdict(model))

    everyone = _all_users(store, model, settings)
    training, scored = _split(everyone, settings)
    per_user = True
    if test_store is not None:
        is_partition = settings.benchmark.partition is not None
        check_overlap(
            run,
            Side(None if is_partition else training.keys, store, store.digests[training.images()]),
            Side(test_store.keys if test_store.has_ids else None, test_store, test_store.digests),
        )
        with reading_test_data():
            tested = _test_users(test_store, everyone, settings)
        if settings.holdout.score_on == "held-out":
            scored, per_user = tested, is_partition or test_store.has_ids
    task = model.task(training, scored, per_user=per_user)
    return ClassificationData(task, everyone.keys, "images", asdict(model), store.folder)


def described_task(description: Mapping[str, Any], settings: Settings) -> Task:
    """Return the task that `describe_for_nodes` describes, from this machine's cache."""
    model = ImageModel.from_json(description["model"])
    everyone = _all_users(ImageStore(Path(description["store"])), model, settings)
    return model.task(_split(everyone, settings)[0])


def _new_model(run: RunStore, store: ImageStore | None, test: ImageStore | None) -> ImageModel:
    """Take the classes and the size from what is declared or public, and disclose any others."""
    settings, stores = run.settings, [one for one in (store, test) if one is not None]
    read_off = set()
    classes = parse_classes(settings.images.classes)
    named = next((one.class_names for one in stores if one.class_names), None)
    if named and len(named) > 1 and classes in (None, numbered(len(named))):
        classes = named
    elif classes is None:
        classes = found_classes(label for one in stores for label in one.labels)
        read_off.add("classes")
    # Test data are not protected, and training images of another size than theirs are refused.
    size = ImageSize.parse(settings.images.image_size)
    if test is None and (size is None or size.channels is None):
        read_off.add("image_size")
    if not run.manifest.on_devices:  # whose data the server never reads
        run.record(counted=sorted({*run.manifest.counted, *read_off}))
    return ImageModel(
        network=settings.architecture.network,
        shape=stores[0].shape,
        classes=classes,
        pixel_mean=settings.images.pixel_mean,
        pixel_std=settings.images.pixel_std,
    )


def _all_users(store: ImageStore, model: ImageModel, settings: Settings) -> ImageUsers:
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


def _test_users(store: ImageStore, everyone: ImageUsers, settings: Settings) -> ImageUsers:
    """Return the test data's own users, or under a partition, users like those who train."""
    own = ImageUsers.of(store, everyone.model)
    if settings.benchmark.partition is None:
        return own
    partition = parse_partition(settings.benchmark.partition)
    users = round(len(everyone) * len(store.pixels) / len(everyone.store.pixels))
    users = max(users, partition.fewest_users(len(np.unique(own.targets))))
    return ImageUsers.of(store, everyone.model, partition, users)
