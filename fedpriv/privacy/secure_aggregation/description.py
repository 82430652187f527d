"""The public constants of one mechanism, as the bytes that all three parties hash."""

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from fedpriv.errors import InputError
from fedpriv.privacy.blt import DpFtrl

NONCE_BYTES = 32
MOST_COORDINATES = 2**25
_LABEL = b"fedpriv mechanism 1\0"
# The label, d, s, z, T, b, k and the nonce. The decays and then the scales follow, as float64.
_HEAD = struct.Struct(f"<{len(_LABEL)}sQQdQQQ{NONCE_BYTES}s")
_MOST_BUFFERS, _LARGEST_SCALE, _LARGEST_LIMIT = 8, 2**30, 10**15
# Less noise would hide little of the rounding. Vast floats are all 0 modulo 2^32, and hide nothing.
_LEAST_NOISE, _MOST_NOISE = 2**10, 2**28
DEVIATIONS = 8  # of the noise, which no coordinate is expected to pass


class RefusedError(InputError):
    """A message is malformed, or the protocol does not allow it now."""


@dataclass(frozen=True, kw_only=True)
class Description:
    """A DP-FTRL mechanism on vectors of integers. No invalid one can be constructed."""

    length: int  # d, the number of coordinates
    scale: int  # s, the clip norm in integer units
    noise_multiplier: float  # z, of each server
    steps: int  # T
    mechanism: DpFtrl  # which has b, k and the noise's parameters, and checks those
    nonce: bytes = bytes(NONCE_BYTES)  # the helper's, so that no two mechanisms have one digest

    def __post_init__(self) -> None:
        mechanism = self.mechanism
        ranges = {
            "number of coordinates": (self.length, 1, MOST_COORDINATES),
            "integer scale": (self.scale, 1, _LARGEST_SCALE),
            "noise, in integer units,": (self.noise_std, _LEAST_NOISE, _MOST_NOISE),
            "number of rounds": (self.steps, 1, DpFtrl.most_rounds),
            "separation of turns": (mechanism.min_separation, 1, _LARGEST_LIMIT),
            "number of turns": (mechanism.max_participations, 1, _LARGEST_LIMIT),
            "number of noise buffers": (len(mechanism.buffer_parameters[0]), 1, _MOST_BUFFERS),
            "length of the nonce": (len(self.nonce), NONCE_BYTES, NONCE_BYTES),
        }
        for name, (value, least, most) in ranges.items():
            if not least <= value <= most:  # as is true of NaN too
                raise RefusedError(
                    f"With a helper the {name} must be between {least:,} and {most:,}, and this "
                    f"run's is {value:,.0f}. Change the model, the noise or the rounds."
                )

    @classmethod
    def for_run(
        cls, mechanism: DpFtrl, noise_multiplier: float, *, length: int, steps: int, cohort: int
    ) -> Self:
        """Return the server's proposal, with the largest scale at which no sum should wrap."""
        reach = cohort + DEVIATIONS * noise_of_both(mechanism, noise_multiplier)
        return cls(
            length=length,
            scale=2 ** max(math.ceil(math.log2(2**31 / reach)) - 1, 0),
            noise_multiplier=noise_multiplier,
            steps=steps,
            mechanism=mechanism,
        )

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Return the description with exactly these bytes, or raise `RefusedError`."""
        buffers, rest = divmod(len(content) - _HEAD.size, 16)
        if rest or not 1 <= buffers <= _MOST_BUFFERS or not content.startswith(_LABEL):
            raise RefusedError("That is no description of a mechanism that this version knows.")
        _, length, scale, noise, steps, separation, turns, nonce = _HEAD.unpack_from(content)
        floats = struct.unpack_from(f"<{2 * buffers}d", content, _HEAD.size)
        try:
            mechanism = DpFtrl(
                min_separation=separation,
                max_participations=turns,
                decays=floats[:buffers],
                scales=floats[buffers:],
            )
        except (ValueError, OverflowError):
            raise RefusedError("The limits or the noise described are not DP-FTRL's.") from None
        return cls(
            length=length,
            scale=scale,
            noise_multiplier=noise,
            steps=steps,
            mechanism=mechanism,
            nonce=nonce,
        )

    def to_bytes(self) -> bytes:
        """Return what `parse` reads."""
        mechanism = self.mechanism
        limits = (self.steps, mechanism.min_separation, mechanism.max_participations)
        head = (_LABEL, self.length, self.scale, self.noise_multiplier, *limits, self.nonce)
        floats = (values.astype("<f8").tobytes() for values in mechanism.buffer_parameters)
        return _HEAD.pack(*head) + b"".join(floats)

    @cached_property
    def digest(self) -> bytes:
        """The mechanism's name everywhere: the SHA-256 of its bytes."""
        return hashlib.sha256(self.to_bytes()).digest()

    @property
    def noise_std(self) -> float:
        """The standard deviation of each server's fresh noise, in integer units."""
        return self.noise_multiplier * self.scale


def noise_of_both(mechanism: DpFtrl, noise_multiplier: float) -> float:
    """Return the deviation of one step's noise from the two servers together, in clip norms."""
    return math.sqrt(2) * noise_multiplier * mechanism.noise_gain()
