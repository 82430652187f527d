"""What `fedpriv data` shows of images."""

from typing import Any

import numpy as np

from fedpriv.data.holdout import split_users
from fedpriv.data.images.pixels import ImageSize
from fedpriv.data.images.store import prepare_images
from fedpriv.labelled_lines import format_rows
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.tasks.classification.images import all_users, new_model
from fedpriv.runs.tasks.classification.sources import training_sources
from fedpriv.runs.tasks.family import OnRows
from fedpriv.runs.tasks.survey import Survey, describe_spread, reading_facts, reading_rows, spread

_MOST_NAMED = 12  # classes


def survey_images(settings: Settings, on_rows: OnRows) -> Survey:
    """Return exact facts about the training images, and about the users that a run would have."""
    sources, holdout = training_sources(settings, settings.reading.data), settings.holdout
    size = ImageSize.parse(settings.images.image_size)
    store = prepare_images(sources.items, sources.options, size, on_rows)
    model = new_model(settings, store, None)[0]
    users = all_users(store, model, settings)
    training = split_users(users, holdout.held_out, 1, holdout.validation)[0]
    counts = np.bincount(users.targets, minlength=len(model.classes)).tolist()
    classes_each = [len(np.unique(users.targets[users.order[a:b]])) for a, b in users.bounds]
    facts: dict[str, Any] = {
        **reading_facts(store.tally),
        "users": len(users),
        "images": len(store.pixels),
        "image_size": str(ImageSize.of(store.shape)),
        "images_by_percentile": spread(users.lengths()),
        "images_by_class": dict(zip(model.classes, counts, strict=True)),
        "classes_by_percentile": spread(classes_each),
        "held_out_users": len(users) - len(training),
        "training_users": len(training),
        "training_images": int(users.lengths()[training].sum()),
    }
    named = [f"{name} ({count:,})" for name, count in facts["images_by_class"].items()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = ["…"]
    rows = [
        *reading_rows(facts),
        ("Images", f"{facts['images']:,} of {facts['image_size']}"),
        ("  a user", describe_spread(facts["images_by_percentile"])),
        ("Classes", f"{len(model.classes):,}: {', '.join(named)}"),
        ("  a user", describe_spread(facts["classes_by_percentile"])),
        ("Held out", f"{facts['held_out_users']:,} users (--held-out {holdout.held_out:g})"),
        ("Training", f"{facts['training_users']:,} users, {facts['training_images']:,} images"),
    ]
    return Survey(facts, format_rows(rows))
