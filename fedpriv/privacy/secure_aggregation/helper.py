"""The helper's part. It trusts nothing that the server says, and never sees an upload."""

import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from numpy.typing import NDArray

from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.mechanism import Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.release import Release
from fedpriv.privacy.secure_aggregation.description import NONCE_BYTES, Description, RefusedError
from fedpriv.privacy.secure_aggregation.ring import (
    WORD,
    Words,
    answer_heading,
    mask_of,
    rounded_noise,
)
from fedpriv.privacy.secure_aggregation.sealing import unseal

_MOST_DEVICES = 2_000_000  # of one mechanism, which bounds the size of its records


class EndedError(RefusedError):
    """The helper does not have that mechanism, or has lost a part of it. It is never reopened."""


@dataclass(frozen=True, kw_only=True)
class Memory:
    """All that outlasts a step of one mechanism. It is stored whole, or not at all."""

    description: Description
    step: int = 0  # the open one
    answer: bytes = b""  # to the step before it
    buffers: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # of the noise
    # For each device's key, the number of its turns and the step of the latest.
    turns: Mapping[bytes, tuple[int, int]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a mechanism stands."""

    step: int  # the open one
    can_close: bool  # whether the cap and the disk have room for that step


class Records(Protocol):
    """The helper's policy, its capped ledger and its disk."""

    def require_allowed(self, description: Description) -> None:
        """Raise `RefusedError` unless the policy and the cap allow all of a new mechanism."""

    def has_room(self, memory: Memory) -> bool:
        """Say whether the open step could be charged and stored."""

    def charge(self, release: Release) -> None:
        """Durably record a release. Raise if it passes the cap, or repeats a step."""

    def charged_steps(self, digest: bytes) -> int:
        """Return how many steps of a mechanism the ledger has."""

    def load(self, digest: bytes) -> Memory | None:
        """Return what was last stored under this digest, or None if it is missing or damaged."""

    def store(self, memory: Memory) -> None:
        """Replace that, atomically and durably."""


@dataclass
class _OpenStep:
    """A step's admissions. A crash loses them all, which is safe: no answer has their masks."""

    memory: Memory
    masks: Words
    admitted: dict[bytes, bytes] = field(default_factory=dict)


class Helper:
    """Adds up masks, and answers each step once, with noise.

    Assumes: its key is secret, its ledger only ever grows, and devices follow `device`.
    Guarantees: whatever the server sends, all that it learns of one device key's data is a function
    of the noised sums that the ledger is charged for.
    """

    def __init__(self, key: ec.EllipticCurvePrivateKey, records: Records) -> None:
        self._key, self._records = key, records
        self._lock = threading.Lock()  # so that no seed is admitted to a step that is closing
        self._open: _OpenStep | None = None

    def begin(self, proposal: bytes) -> bytes:
        """Begin a mechanism, and return the nonce that completes its description."""
        description = replace(Description.parse(proposal), nonce=os.urandom(NONCE_BYTES))
        with self._lock:
            self._records.require_allowed(description)
            self._records.store(Memory(description=description))
        return description.nonce

    def progress(self, digest: bytes) -> Progress:
        """Say where a mechanism stands. None of that depends on a seed's value."""
        with self._lock:
            current = self._open_step(digest)
            return Progress(
                step=current.memory.step,
                can_close=self._records.has_room(current.memory),
            )

    def admit(self, digest: bytes, step: int, device: bytes, sealed: bytes) -> None:
        """Add a seed's mask to the open step, or raise. The same seed again changes nothing."""
        with self._lock:
            current = self._open_step(digest)
            memory, description = current.memory, current.memory.description
            _require_open(memory, step)
            seed = unseal(sealed, description, memory.step, self._key, device)
            if device in current.admitted:
                if current.admitted[device] != sealed:
                    raise RefusedError("This device has another seed in this step.")
                return
            count, latest = memory.turns.get(device, (0, 0))
            if not description.mechanism.limits.allow(np.array(count), np.array(step - latest)):
                raise RefusedError("This device has had its turns, or had one too lately.")
            if count == 0 and len(memory.turns) + len(current.admitted) >= _MOST_DEVICES:
                raise RefusedError("This mechanism has too many devices.")
            current.masks += mask_of(seed, description.length)
            current.admitted[device] = sealed

    def close(self, digest: bytes, step: int, at_least: int = 0) -> bytes:
        """Return the sum of the step's masks less the noise. Asked again, return the same bytes.

        The step stays open if it has not `at_least` so many seeds, as after a restart.
        """
        with self._lock:
            current = self._open_step(digest)
            if current.memory.answer and step == current.memory.step - 1:
                return current.memory.answer
            _require_open(current.memory, step)
            if len(current.admitted) < at_least:
                raise RefusedError("The helper has lost some of this step's seeds.")
            if not self._records.has_room(current.memory):
                raise RefusedError("The helper's cap or its disk has no room for this step.")
            self._open = None  # after any failure from here on, only the disk is believed
            release, after = _closed(current)
            self._records.charge(release)
            self._records.store(after)
            return after.answer

    def _open_step(self, digest: bytes) -> _OpenStep:
        if self._open is None or self._open.memory.description.digest != digest:
            self._open, memory = None, self._records.load(digest)
            # Memory that is older than the ledger would forget a turn, or answer a step anew.
            if memory is None or memory.step != self._records.charged_steps(digest):
                raise EndedError("The helper does not have this mechanism, or has ended it.")
            self._open = _OpenStep(memory, np.zeros(memory.description.length, WORD))
        return self._open


def next_release(memory: Memory) -> Release:
    """Return the charge for the open step, from the helper's own reading of the description."""
    description = memory.description
    parameters = RoundParameters(
        sampling_rate=1,
        noise_multiplier=description.noise_multiplier,
        clipping=Clipping(description.scale),
        estimator=FixedDenominator(1),
    )
    history = Secrets(id=description.digest.hex(), step=memory.step)
    return description.mechanism.release(parameters, history)


def _require_open(memory: Memory, step: int) -> None:
    if step != memory.step or step >= memory.description.steps:
        raise RefusedError("That step is not open. Steps close in order, once each.")


def _closed(current: _OpenStep) -> tuple[Release, Memory]:
    """Return a step's charge, and the memory after it."""
    memory, description = current.memory, current.memory.description
    secrets = Secrets(id="", step=memory.step, arrays=dict(memory.buffers))
    noise = rounded_noise(
        description,
        lambda fresh: description.mechanism.correlate(fresh, secrets),
        Randomness().stream("noise", memory.step),
    )
    heading = answer_heading(description, memory.step, current.admitted)
    answer = heading + (current.masks - noise).tobytes()
    after = Memory(description=description, step=memory.step + 1, answer=answer)
    if after.step == description.steps:  # the buffers would undo the noise, so they go at once
        return next_release(memory), after
    turns = {key: (memory.turns.get(key, (0, 0))[0] + 1, memory.step) for key in current.admitted}
    return next_release(memory), replace(
        after, buffers=secrets.arrays, turns={**memory.turns, **turns}
    )
