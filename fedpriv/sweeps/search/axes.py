"""The directions in which a search moves the learning rates and the clip norm.

Moving one setting at a time would waste trials. Once every update is clipped, `client_lr` no longer
sets its length, and `clip_norm` does the same as `server_lr`. So each direction here changes one
thing that the model feels, and moves the other settings along to keep the rest as it is.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fedpriv.federation.optimizers import BUILT_IN
from fedpriv.runs.config.settings import Settings
from fedpriv.sweeps.plan import Values

_SERVER_STEP, _UPDATE_STEP = 2.0, 3.0


@dataclass(frozen=True)
class Axis:
    """One direction of a search."""

    knob: str  # the setting that it is named after
    factors: dict[str, float]  # what a step multiplies each setting by


def axes_for(settings: Settings, knobs: Collection[str]) -> list[Axis]:
    """Return the directions in which the open `knobs` matter, the most telling first."""
    training, clipping = settings.training, settings.privacy.clipping
    moves_clip_norm = "clip_norm" in knobs and clipping != "adaptive"
    same_server_step = {}
    if "server_lr" in knobs and not BUILT_IN[training.server_optimizer].normalizes:
        same_server_step = {"server_lr": 1 / _UPDATE_STEP}
    axes = []
    if "server_lr" in knobs:  # how far the server steps
        axes.append(Axis("server_lr", {"server_lr": _SERVER_STEP}))
    if moves_clip_norm:  # how many of the updates are clipped
        axes.append(Axis("clip_norm", {"clip_norm": _UPDATE_STEP, **same_server_step}))
    if "client_lr" not in knobs:
        return axes
    if not moves_clip_norm and clipping in ("flat", "per-layer"):  # the same, from the other side
        axes.append(Axis("client_lr", {"client_lr": _UPDATE_STEP}))
    elif training.algorithm == "fedavg" or not axes:  # how far local steps stray; FedSGD has none
        same_share_clipped = {"clip_norm": _UPDATE_STEP} if moves_clip_norm else {}
        factors = {"client_lr": _UPDATE_STEP, **same_share_clipped, **same_server_step}
        axes.append(Axis("client_lr", factors))
    return axes


def values_at(point: Sequence[float], axes: Sequence[Axis], start: Values) -> Values:
    """Return the settings that lie so many steps from the start along each axis."""
    values = {}
    for name, value in start.items():
        moves = zip(axes, point, strict=True)
        factor = math.prod(axis.factors.get(name, 1) ** steps for axis, steps in moves)
        values[name] = value if factor == 1 else float(f"{value * factor:.3g}")
    return values
