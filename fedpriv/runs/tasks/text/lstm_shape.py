"""The LSTM's dimensions, from a run's settings and in the description that devices get."""

import json
from typing import Any

from fedpriv.data.vocabulary import Vocabulary
from fedpriv.errors import InputError
from fedpriv.nextword.shape import ModelShape
from fedpriv.runs.config.groups import ArchitectureSettings

# The description is a part of the messages; `fedpriv.federation.wire` says how they may change.
_SHAPE = ("vocabulary", "embedding", "state", "unroll", "input_scale")


def lstm_shape(architecture: ArchitectureSettings, vocabulary: int) -> ModelShape:
    """Return the dimensions for a vocabulary of so many ids."""
    return ModelShape(
        vocabulary=vocabulary,
        embedding=architecture.embedding_size,
        state=architecture.state_size,
        unroll=architecture.unroll,
        input_scale=architecture.input_scale,
    )


def require_room_for_bigrams(architecture: ArchitectureSettings) -> None:
    """Refuse an embedding that cannot hold the three parts of the bigram start."""
    if architecture.embedding_size < 3:
        raise InputError(
            "The bigram `initialization` needs an `embedding_size` of at least 3. Raise that, or "
            "set `initialization` to short-memory."
        )


def describe_model(
    shape: ModelShape,
    vocabulary: Vocabulary,
    least: int,
    most: int,
    sampled_softmax: int | None = None,
) -> str:
    """Return what a device needs to know of the next-word model, and of a user's amount of text."""
    words = {"words": vocabulary.words, "language": vocabulary.language}
    dimensions = {name: getattr(shape, name) for name in _SHAPE}
    facts = {"shape": dimensions, **words, "least": least, "most": most}
    if sampled_softmax is not None:  # a device that ignores it is only slower
        facts["sampled_softmax"] = sampled_softmax
    return json.dumps(facts)


def read_description(description: str) -> tuple[ModelShape, dict[str, Any]]:
    """Return the dimensions in a description, and all of its facts."""
    model = json.loads(description)
    return ModelShape(**{name: model["shape"][name] for name in _SHAPE}), model
