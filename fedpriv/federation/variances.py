"""Finding BatchNorm's running variances among the arrays of someone else's model.

Noise can make a variance negative, and the model's outputs are then NaN. The search looks only at
the first model, which is public, so acting on it costs no privacy.
"""

import re
from itertools import groupby
from typing import Any

from numpy.typing import NDArray

from fedpriv.errors import warn
from fedpriv.training.layout import Arrays

# As PyTorch, Keras, Flax and Paddle name them.
_VARIANCE = re.compile(r"((running|moving)_|[./]_?)var(iance)?(_\d+)?(:\d+)?$")
_PARAMETER = re.compile(r"weight|kernel|bias|gamma|beta|scale")


def find_variances(arrays: Arrays) -> list[str]:
    """Return the arrays that are named as variances, or else those that stand where one would."""
    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    if named := list(filter(_VARIANCE.search, floats)):
        return named
    guessed = []
    for shape, neighbours in groupby(arrays, lambda name: arrays[name].shape):
        names = [name for name in neighbours if name in floats]
        vectors = [floats[name] for name in names]
        guessed += [
            name
            for place, name in enumerate(names)
            if len(shape) == 1 and not _PARAMETER.search(name) and _is_variance(vectors, place)
        ]
    if guessed:
        warn(
            f"The arrays {', '.join(map(repr, guessed))} look like BatchNorm's running variances, "
            "so they are kept positive after the noise. To decide this yourself, name the arrays, "
            "as in 'norm.moving_variance' and 'norm.weight'."
        )
    return guessed


def _is_variance(vectors: list[NDArray[Any]], place: int) -> bool:
    """Say whether one of some adjacent vectors of equal length ends [scale, shift, mean, variance].

    The scale and the shift are optional, and other layers' vectors may stand on either side.
    """
    if place == 0 or not _is_positive(vectors[place]):
        return False
    is_last = place == len(vectors) - 1
    if place == 1:
        return is_last and not vectors[0].any()  # a mean starts at zero
    return is_last or not _is_positive(vectors[place - 2])  # a shift, and not LayerNorm's scale


def _is_positive(vector: NDArray[Any]) -> bool:
    return bool((vector >= 0).all() and vector.any())
