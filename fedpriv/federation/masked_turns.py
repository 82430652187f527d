"""A device's turn once it has a helper's key: a masked upload at a fixed time, or nothing.

Whether it uploads, when, and how much never depends on its data.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from fedpriv.errors import InputError
from fedpriv.federation import wire
from fedpriv.federation.turns import Owner, Turn, TurnLimits
from fedpriv.privacy.secure_aggregation.device import masked_upload

# Seconds between the end of training's time and the upload, so that masking need not show in it.
MASKING_SECONDS = 1.0

Vector = NDArray[np.float64]
Train = Callable[[], Vector]  # returns the weighted, clipped update, in clip norms


@dataclass(kw_only=True)
class MaskedTurns:
    """Answers every instruction of a device that has been given a helper's key."""

    helper: ec.EllipticCurvePublicKey
    device: ec.EllipticCurvePrivateKey
    owner: Owner
    limits: TurnLimits
    _training: threading.Lock = field(default_factory=threading.Lock)

    def reply(self, message: Message, train: Train) -> RecordDict:
        """Return the masked update or zeros. An unmasked or repeated request gets nothing."""
        began, name = time.monotonic(), f"Round {message.metadata.group_id}"
        try:
            request = wire.read_mask_request(message.content)
            self._record_step(request)
        except Exception as error:
            self.owner.tell(f"{name}: sending nothing. {_cause(error)}")
            return wire.write_nothing()
        ends = began + request.training_seconds
        try:
            self._record_turn(message, request)
            update = self._within_time(train, ends)
            count = request.arrivals
            vector = np.append(update * count.update_factor, count.share)
            news = "sending the masked update."
        except Exception as error:
            vector, news = None, f"sending masked zeros. {_cause(error)}"
        _sleep_until(ends)  # so that what follows begins at the same time, whatever the data
        upload = masked_upload(vector, request.description, request.step, self.helper, self.device)
        self.owner.tell(f"{name}: {news}")
        reply = wire.write_upload(upload)
        _sleep_until(ends + MASKING_SECONDS)
        return reply

    def _record_step(self, request: wire.MaskRequest) -> None:
        """Durably note the step, or raise if this device has been asked for it before."""
        description = request.description
        step = {"id": description.digest.hex(), "step": request.step}
        never_repeated = os.urandom(16).hex()
        self.owner.admit(step | vars(description.mechanism.limits), never_repeated)

    def _record_turn(self, message: Message, request: wire.MaskRequest) -> None:
        """Check the owner's policy. A turn counts before training, so whatever the data are."""
        clipping = wire.read_instruction(message.content)[0].recipe.clipping
        turn = Turn(
            round=message.metadata.group_id,
            call=wire.call_of(message.content),
            clip_norm=clipping.clip_norm,
            noise_multiplier=request.description.noise_multiplier,  # which the helper does add
            values=request.description.length,
            fingerprint=f"{request.description.digest.hex()} {request.step}",
        )
        self.limits.check(turn)
        self.limits.record(turn)

    def _within_time(self, train: Train, ends: float) -> Vector:
        """Train in a thread, and stop waiting for it when the time is up."""
        if not self._training.acquire(blocking=False):
            raise InputError("An earlier turn's training has still not finished.")
        result: Future[Vector] = Future()

        def work() -> None:
            try:
                update = train()
            except BaseException as error:
                self._training.release()
                result.set_exception(RuntimeError(_cause(error)))
            else:
                self._training.release()
                result.set_result(update)

        threading.Thread(target=work, daemon=True).start()
        try:
            return result.result(max(ends - time.monotonic(), 0))
        except TimeoutError:
            raise InputError("Training took longer than the server allows.") from None


def _sleep_until(moment: float) -> None:
    time.sleep(max(moment - time.monotonic(), 0))


def _cause(error: BaseException) -> str:
    return str(error) or repr(error)
