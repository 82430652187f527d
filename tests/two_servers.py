"""The three parties of secure aggregation in one process, with no disk and no network."""

from dataclasses import replace
from functools import partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec

import fedpriv
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.clipping import Clipping
from fedpriv.privacy.estimators import FixedDenominator
from fedpriv.privacy.mechanism import Candidates, Secrets
from fedpriv.privacy.parameters import RoundParameters
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.secure_aggregation.description import Description, RefusedError
from fedpriv.privacy.secure_aggregation.device import masked_upload
from fedpriv.privacy.secure_aggregation.helper import Helper
from fedpriv.privacy.secure_aggregation.ring import HEADING_BYTES
from fedpriv.privacy.secure_aggregation.sealing import key_bytes
from fedpriv.privacy.secure_aggregation.server import MaskedRound

HELPER_KEY = ec.generate_private_key(ec.SECP256R1())
DEVICE_KEYS = [ec.generate_private_key(ec.SECP384R1()) for _ in range(4)]
NAMES = [key_bytes(key.public_key()) for key in DEVICE_KEYS]
SHARE = 0.125  # of the count


class MemoryRecords:
    def __init__(self):
        self.ledger, self.stored = fedpriv.Ledger(), {}

    def require_allowed(self, description):
        pass

    def has_room(self, memory):
        return True

    def charge(self, release):
        self.ledger.charge(release, release.history[0])

    def charged_steps(self, digest):
        return sum(charge.run == digest.hex() for charge in self.ledger)

    def load(self, digest):
        return self.stored.get(digest)

    def store(self, memory):
        self.stored[memory.description.digest] = memory


class Parties:
    """One mechanism, whose server has a clip norm of 1 and divides by 1."""

    def __init__(self, length=5, noise=1e-5, steps=4, separation=1, turns=4, records=None, seed=0):
        self.mechanism = DpFtrl(
            min_separation=separation, max_participations=turns, decays=[0.5], scales=[0.5]
        )
        self.records = records or MemoryRecords()
        self.helper = Helper(HELPER_KEY, self.records)
        self.proposal = Description.for_run(
            self.mechanism, noise, length=length, steps=steps, cohort=len(NAMES)
        )
        self.description = replace(self.proposal, nonce=self.helper.begin(self.proposal.to_bytes()))
        self.digest = self.description.digest
        self.ledger, self.secrets = fedpriv.Ledger(), Secrets(id="server")
        self.parameters = RoundParameters(
            sampling_rate=1,
            noise_multiplier=noise,
            clipping=Clipping(1.0),
            estimator=FixedDenominator(1),
            arrivals=ArrivalCount(SHARE),
            randomness=Randomness(seed),
        )

    def upload(self, device, vector=None, step=0, description=None):
        vector = None if vector is None else np.array(vector, float)
        own = (description or self.description, step, HELPER_KEY.public_key(), DEVICE_KEYS[device])
        return masked_upload(vector, *own)

    def admits(self, step, name, sealed):
        try:
            self.helper.admit(self.digest, step, name, sealed)
        except RefusedError:
            return False
        return True

    def helpers_noise(self, step, *uploads):
        """Close a step, and return what a server that adds no noise would see, in clip norms."""
        total = np.zeros(self.description.length, "<u4")
        for upload in uploads:
            total += np.frombuffer(upload.masked, "<u4")
        total -= np.frombuffer(self.helper.close(self.digest, step), "<u4", offset=HEADING_BYTES)
        return total.view("<i4") / self.description.scale

    def open_round(self):
        keys = np.arange(len(NAMES), dtype=np.uint64)
        candidates = Candidates(count=len(NAMES), users_per_round=len(NAMES), keys=keys)
        charged = (self.mechanism, self.parameters, self.ledger.charge, candidates)
        return MaskedRound(self.description, *charged, [self.description.length - 1], self.secrets)

    def round_of(self, vectors):
        """Return a round that has had these devices' uploads and the helper's answer."""
        opened = self.open_round()
        for device, vector in enumerate(vectors):
            upload = self.upload(device, vector, opened.step)
            opened.add(NAMES[device], upload, partial(self.admits, opened.step))
        opened.accept(self.helper.close(self.digest, opened.step))
        return opened
