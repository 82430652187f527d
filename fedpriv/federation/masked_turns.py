"""A device's turn once it has a helper's key: a masked upload at a fixed time, or nothing.

Whether it uploads, when, and how much never depends on its data.
"""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message, RecordDict
from numpy.typing import NDArray

from fedpriv.federation import time_limit, wire
from fedpriv.federation.turns import Owner, Turn, TurnLimits
from fedpriv.privacy.secure_aggregation.device import Upload, masked_upload
from fedpriv.privacy.secure_aggregation.sealing import SEALED_BYTES

# Seconds between the end of training's time and the upload, in which cut-off training dies down.
SETTLING_SECONDS = 1.0

Vector = NDArray[np.float64]
Train = Callable[[], Vector]  # returns the weighted, clipped update, in clip norms


@dataclass(frozen=True, kw_only=True)
class MaskedTurns:
    """Answers every instruction of a device that has been given a helper's key."""

    helper: ec.EllipticCurvePublicKey
    device: ec.EllipticCurvePrivateKey
    owner: Owner
    limits: TurnLimits

    def reply(self, message: Message, train: Train) -> RecordDict:
        """Return the masked update or zeros. An unmasked or repeated request gets nothing."""
        name = f"Round {message.metadata.group_id}"
        try:
            request = wire.read_mask_request(message.content)
            self._record_step(request)
        except Exception as error:
            self.owner.tell(f"{name}: sending nothing. {_cause(error)}")
            return wire.write_nothing()

        def masked(vector: Vector | None) -> bytes:
            own = (request.description, request.step, self.helper, self.device)
            upload = masked_upload(vector, *own)
            return upload.sealed + upload.masked

        def masked_update() -> bytes | None:
            try:
                count = request.arrivals
                return masked(np.append(train() * count.update_factor, count.share))
            except Exception as error:
                self.owner.tell(f"{name}: training has failed. {_cause(error)}")
                return None

        # All that the server can make slow is done before the clock starts, or is cut off by it.
        sent, news = masked(None), "masked zeros, since training failed or did not end in time."
        ends = time.monotonic() + request.training_seconds
        try:
            self._record_turn(message, request)
            sent, is_trained = time_limit.by_deadline(masked_update, sent, ends)
            news = "the masked update." if is_trained else news
        except Exception as error:
            news = f"masked zeros. {_cause(error)}"
        self.owner.tell(f"{name}: sending {news}")
        time_limit.sleep_until(ends + SETTLING_SECONDS)
        return wire.write_upload(Upload(masked=sent[SEALED_BYTES:], sealed=sent[:SEALED_BYTES]))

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


def _cause(error: BaseException) -> str:
    return str(error) or repr(error)
