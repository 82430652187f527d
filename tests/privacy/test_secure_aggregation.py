"""The protocol's logic, against a dishonest server, a dishonest helper and dishonest devices."""

import math
import struct
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.privacy.blt import DpFtrl
from fedpriv.privacy.randomness import Randomness
from fedpriv.privacy.secure_aggregation import helper as helper_module
from fedpriv.privacy.secure_aggregation.description import Description, RefusedError
from fedpriv.privacy.secure_aggregation.device import Upload, to_integers
from fedpriv.privacy.secure_aggregation.helper import EndedError, Helper
from fedpriv.privacy.secure_aggregation.ring import answer_heading, mask_of
from fedpriv.privacy.secure_aggregation.sealing import SEALED_BYTES, unseal
from tests.two_servers import DEVICE_KEYS, HELPER_KEY, NAMES, SHARE, Parties

MANY = 40_001  # coordinates, with which a deviation is known to 0.35%; 2% is then 5.7 errors


@pytest.fixture
def seeded_helper(monkeypatch):
    monkeypatch.setattr(helper_module, "Randomness", lambda: Randomness(1))


def described(**changes):
    """Return the bytes of a description, written out here from the documented layout."""
    values = {"d": 5, "s": 2**20, "z": 1.0, "T": 4, "b": 1, "k": 4} | changes
    floats = [*values.pop("decays", [0.5]), *values.pop("scales", [0.5])]
    head = struct.pack("<QQdQQQ", *values.values())
    return b"fedpriv mechanism 1\0" + head + bytes(32) + struct.pack(f"<{len(floats)}d", *floats)


# The result


def test_the_result_is_the_plain_sum():
    vectors = [[0.5, -0.25, 0, 0.1, SHARE], [0.25, -0.5, 0, -0.7, SHARE], None]
    opened = Parties().round_of(vectors)
    assert opened.finish() == pytest.approx([0.75, -0.75, 0, -0.6], abs=1e-4)
    assert opened.noised_updates == 2


def test_the_noise_is_that_of_two_servers_and_is_correlated_as_charged(seeded_helper):
    parties = Parties(length=MANY, noise=3.0)
    first, second = (parties.round_of([None]).finish() / (3 * math.sqrt(2)) for _ in range(2))
    fresh = second + 0.5 * first  # the second row of C times the noise
    for noise in (first, fresh):
        assert noise.std() == pytest.approx(1, rel=0.02)
        assert stats.kstest(noise, "norm").pvalue > 1e-6
    assert abs(np.corrcoef(first, fresh)[0, 1]) < 5 / math.sqrt(MANY)


def test_a_server_that_adds_no_noise_still_sees_all_that_is_charged(seeded_helper):
    parties = Parties(length=MANY, noise=3.0)
    upload = parties.upload(0)
    assert parties.admits(0, NAMES[0], upload.sealed)
    first, second = parties.helpers_noise(0, upload), parties.helpers_noise(1)
    assert [first.std(), (second + 0.5 * first).std()] == pytest.approx([3, 3], rel=0.02)


def test_both_ledgers_are_charged_for_dp_ftrl_at_one_servers_noise():
    parties = Parties(noise=3.0, steps=3, turns=1)
    for _ in range(3):
        parties.round_of([])
    expected = gaussian_epsilon(math.hypot(1, 0.5, 0.25) / 3, 1e-6)  # C's first column
    spent = [ledger.epsilon(1e-6) for ledger in (parties.ledger, parties.records.ledger)]
    assert spent == pytest.approx([expected] * 2, rel=1e-6)


@pytest.mark.parametrize(("cohort", "noise"), [(1, 0.01), (123, 3.0), (5000, 18.0), (9, 1e5)])
def test_the_scale_is_the_largest_at_which_nothing_wraps(cohort, noise):
    mechanism = DpFtrl(min_separation=1, max_participations=1, decays=[0.5], scales=[0.5])
    scale = Description.for_run(mechanism, noise, length=2, steps=1, cohort=cohort).scale
    reach = cohort + 8 * math.sqrt(2) * noise * math.hypot(1, 0.5)  # C's inverse is 1 - x / 2
    assert scale.bit_count() == 1
    assert scale * reach < 2**31 <= 2 * scale * reach


# The device


def test_a_mask_is_the_aes_stream_from_a_zero_counter():
    block = bytes.fromhex("dc95c078a2408989ad48a21492842087")  # AES-256 of zeros under zeros
    assert mask_of(bytes(32), 3).tolist() == list(struct.unpack("<4I", block))[:3]


def test_an_upload_looks_uniform_and_never_repeats():
    parties = Parties(length=MANY)
    first, second = (parties.upload(0) for _ in range(2))
    counts = np.bincount(np.frombuffer(first.masked, np.uint8), minlength=256)
    assert stats.chisquare(counts).pvalue > 1e-9
    assert (np.frombuffer(first.masked, "<u4") == np.frombuffer(second.masked, "<u4")).sum() < 5


@given(arrays(np.float64, st.integers(4, 6), elements=st.floats() | st.floats(-0.7, 0.7)))
def test_no_vector_passes_the_bound(vector):
    whole = to_integers(vector, Description.parse(described(s=2**30, z=0.1))).tolist()
    assert len(whole) == 5
    assert sum(value**2 for value in whole) <= 2**60


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        ([1, 0, 0, 0, 0], [2**30, 0, 0, 0, 0]),
        ([1, 2**-30, 0, 0, 0], [0] * 5),  # too long by one in 2^60, which float64 would not see
        ([-1.9 * 2**-30, 1.9 * 2**-30, 0, 0, 0], [-1, 1, 0, 0, 0]),
    ],
)
def test_the_norm_is_checked_exactly_after_truncation(vector, expected):
    description = Description.parse(described(s=2**30, z=0.1))
    assert to_integers(np.array(vector, float), description).tolist() == expected


def test_squares_that_would_overflow_are_refused():
    description = Description.parse(described(d=16, s=2**30, z=0.1))  # 16 times 2^60 is 0 in int64
    assert not to_integers(np.ones(16), description).any()


# A dishonest server


def test_a_seed_cannot_be_replayed_in_another_step():
    parties = Parties()
    sealed = parties.upload(0).sealed
    assert parties.admits(0, NAMES[0], sealed)
    parties.helper.close(parties.digest, 0)
    assert [parties.admits(step, NAMES[0], sealed) for step in (0, 1)] == [False, False]


def test_a_seed_cannot_be_replayed_in_another_mechanism_with_the_same_constants():
    first = Parties()
    second = Parties(records=first.records)
    assert first.proposal == second.proposal
    assert not second.admits(0, NAMES[0], first.upload(0).sealed)


def test_a_device_that_is_told_a_larger_scale_seals_a_useless_seed():
    parties = Parties(noise=1.0)
    told = replace(parties.description, scale=2 * parties.description.scale)
    assert not parties.admits(0, NAMES[0], parties.upload(0, description=told).sealed)


def test_a_seed_cannot_be_relabelled_and_signed_by_another_key():
    parties = Parties()
    ciphertext = parties.upload(0).sealed[:113]
    assert not parties.admits(0, NAMES[1], parties.upload(0).sealed)
    info = b"fedpriv seed 1\0\0" + parties.digest + bytes(8)

    def signed_by(device):
        message = b"fedpriv upload 1" + info + NAMES[device] + ciphertext
        r, s = decode_dss_signature(DEVICE_KEYS[device].sign(message, ec.ECDSA(hashes.SHA256())))
        return ciphertext + r.to_bytes(48) + s.to_bytes(48)

    assert [parties.admits(0, NAMES[one], signed_by(one)) for one in (1, 0)] == [False, True]


def test_a_key_has_one_spelling():
    parties, key = Parties(), DEVICE_KEYS[0].public_key()
    sealed = parties.upload(0).sealed
    compressed = key.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
    hybrid = bytes([compressed[0] + 4]) + NAMES[0][1:]
    spellings = [compressed, compressed.ljust(97, b"\0"), hybrid, NAMES[0] + b"\0", NAMES[0]]
    assert [parties.admits(0, name, sealed) for name in spellings] == [False] * 4 + [True]


def test_a_repeated_seed_counts_once_and_a_second_seed_never():
    parties = Parties()
    upload = parties.upload(0, [1, 0, 0, 0, 0])
    assert [parties.admits(0, NAMES[0], upload.sealed) for _ in range(3)] == [True] * 3
    assert not parties.admits(0, NAMES[0], parties.upload(0, [1, 0, 0, 0, 0]).sealed)
    assert parties.helpers_noise(0, upload) == pytest.approx([1, 0, 0, 0, 0], abs=1e-4)


def test_a_withheld_seed_leaves_its_upload_masked():
    parties = Parties(length=MANY)
    forwarded, withheld = parties.upload(0), parties.upload(1)
    parties.admits(0, NAMES[0], forwarded.sealed)
    seen = parties.helpers_noise(0, forwarded, withheld) * parties.description.scale
    assert stats.kstest(seen, stats.uniform(-(2**31), 2**32).cdf).pvalue > 1e-9
    assert not parties.admits(1, NAMES[1], withheld.sealed)


def test_the_helper_keeps_the_limits_on_turns_itself():
    parties = Parties(steps=9, separation=3, turns=2)
    admitted = []
    for step in range(9):
        if parties.admits(step, NAMES[0], parties.upload(0, step=step).sealed):
            admitted.append(step)
        parties.helper.close(parties.digest, step)
        parties.helper = Helper(HELPER_KEY, parties.records)  # it restarts after every step
    assert admitted == [0, 3]


def test_steps_close_in_order_and_once():
    parties = Parties(steps=2)
    close = partial(parties.helper.close, parties.digest)

    def outcome(step):
        with suppress(RefusedError):
            return close(step)

    assert [outcome(step) for step in (-1, 1, 2)] == [None] * 3
    first = close(0)
    assert not parties.admits(0, NAMES[0], parties.upload(0).sealed)
    assert close(0) == first
    last = close(1)
    assert [outcome(step) for step in (0, 1, 2)] == [None, last, None]
    assert len(parties.records.ledger) == 2
    assert not parties.records.stored[parties.digest].buffers


def test_no_seed_is_admitted_while_its_step_closes():
    parties, outcomes = Parties(), []
    sealed, charge = parties.upload(0).sealed, parties.records.charge
    late = threading.Thread(target=lambda: outcomes.append(parties.admits(0, NAMES[0], sealed)))
    parties.records.charge = lambda release: (late.start(), late.join(0.2), charge(release))
    parties.helper.close(parties.digest, 0)
    late.join()
    assert outcomes == [False]


def test_the_helper_charges_and_then_stores_before_it_answers():
    parties, events = Parties(), []
    for name in ("charge", "store"):
        real = getattr(parties.records, name)
        setattr(parties.records, name, lambda one, n=name, r=real: (events.append(n), r(one)))
    answer = parties.helper.close(parties.digest, 0)
    assert events == ["charge", "store"]
    assert parties.records.stored[parties.digest].answer == answer


def test_memory_from_before_an_answer_ends_the_mechanism():
    parties = Parties()
    before = dict(parties.records.stored)
    parties.helper.close(parties.digest, 0)
    parties.records.stored = before
    with pytest.raises(EndedError):
        parties.helper.close(parties.digest, 0)


@pytest.mark.parametrize(
    "change",
    [
        *({"z": z} for z in (1e30, 2.0**8 + 1, 2.0**-11, 0.0, -1.0, math.inf, math.nan)),
        *({"d": d} for d in (0, 2**25 + 1)),
        *({"s": s, "z": 0.01} for s in (0, 2**31)),
        *({"T": steps} for steps in (0, 10**6 + 1)),
        *({name: value} for name in "bk" for value in (0, 2**63)),
        *({"decays": [decay]} for decay in (0.0, 1.0, -0.5, math.nan)),
        *({"scales": [scale]} for scale in (-0.1, 1.1, math.nan, math.inf)),
        {"decays": [0.5, 0.5], "scales": [0.6, 0.6]},
        {"decays": [0.5, 0.5], "scales": [1e308, 1e308]},
        {"decays": [0.5] * 9, "scales": [0.1] * 9},
        {"decays": [], "scales": []},
    ],
    ids=str,
)
def test_vast_noise_and_other_unsound_descriptions_are_refused(change):
    helper = Parties().helper
    assert len(helper.begin(described())) == 32
    with pytest.raises(RefusedError):
        helper.begin(described(**change))


def test_the_most_noise_that_is_allowed_still_hides_the_low_bits(seeded_helper):
    helper = Parties().helper
    proposal = described(d=MANY, z=2.0**8, decays=[1e-300], scales=[1.0])
    digest = replace(Description.parse(proposal), nonce=helper.begin(proposal)).digest
    lowest = np.frombuffer(helper.close(digest, 0), np.uint8, offset=72)[::4]
    assert stats.chisquare(np.bincount(lowest, minlength=256)).pvalue > 1e-6


# A dishonest helper


def answered_with(offset, vector, seed=0):
    """Return the result for one device, if the helper answers with its mask less `offset`."""
    parties = Parties(length=len(vector), noise=1.0, seed=seed)
    opened, upload = parties.open_round(), parties.upload(0, vector)
    opened.add(NAMES[0], upload, lambda *_: True)
    seed = unseal(upload.sealed, parties.description, 0, HELPER_KEY, NAMES[0])
    words = mask_of(seed, len(vector)) - np.array(offset, "<u4")
    opened.accept(answer_heading(parties.description, 0, opened.admitted) + words.tobytes())
    return opened.finish()


def test_a_helper_that_adds_no_noise_still_sees_all_that_is_charged():
    assert answered_with(0, np.zeros(MANY)).std() == pytest.approx(1, rel=0.02)


def test_an_answer_at_the_edge_of_the_ring_does_not_show_an_updates_signs():
    vector = np.random.default_rng(0).choice([-1e-4, 1e-4], MANY)
    wrapped = answered_with(2**31, vector) < 0  # without noise, just where the update is positive
    assert (wrapped == (vector[:-1] > 0)).mean() == pytest.approx(0.5, abs=5 / math.sqrt(4 * MANY))


@pytest.mark.parametrize(
    "forged",
    [
        lambda parties, opened: answer_heading(parties.description, 0, {}) + bytes(20),
        lambda parties, opened: answer_heading(parties.description, 1, opened.admitted) + bytes(20),
        lambda parties, opened: answer_heading(parties.proposal, 0, opened.admitted) + bytes(20),
        lambda parties, opened: answer_heading(parties.description, 0, opened.admitted) + bytes(4),
        lambda parties, opened: b"",
    ],
)
def test_an_answer_for_other_devices_discards_the_step_for_good(forged):
    parties = Parties()
    opened = parties.open_round()
    opened.add(NAMES[0], parties.upload(0), partial(parties.admits, 0))
    for answer in (forged(parties, opened), parties.helper.close(parties.digest, 0)):
        with pytest.raises(RefusedError, match="discarded"):
            opened.accept(answer)
    with pytest.raises(RuntimeError, match="no result"):
        opened.finish()


def test_the_server_adds_only_what_was_admitted_and_that_once():
    parties = Parties()
    opened, upload = parties.open_round(), parties.upload(0, [1, 0, 0, 0, 0])
    for _ in range(2):
        opened.add(NAMES[0], upload, partial(parties.admits, 0))
    opened.add(NAMES[1], parties.upload(1, step=1), partial(parties.admits, 0))
    opened.accept(parties.helper.close(parties.digest, 0))
    assert opened.finish() == pytest.approx([1, 0, 0, 0], abs=1e-4)


def test_the_server_charges_no_round_that_differs_from_its_description():
    parties = Parties()
    parties.parameters = replace(parties.parameters, noise_multiplier=1.0)
    with pytest.raises(RuntimeError, match="differs"):
        parties.open_round()
    assert len(parties.ledger) == 0


# A dishonest device


@pytest.mark.parametrize("masked", [bytes(4 * 1000), b"\xff" * 4000, b"\0\0\0\x80" * 1000])
def test_garbage_from_one_device_leaves_the_result_finite_and_bounded(masked):
    parties = Parties(length=1000, noise=0.01)
    opened = parties.open_round()
    opened.add(NAMES[0], Upload(masked, parties.upload(0).sealed), partial(parties.admits, 0))
    opened.accept(parties.helper.close(parties.digest, 0))
    reach = 4 + 0.01 * math.sqrt(2) * math.hypot(1, 0.5) * (math.sqrt(1000) + 8)
    assert 0.99 * reach < np.linalg.norm(opened.finish()) <= reach * (1 + 1e-6)
    assert (opened.is_spoilt, opened.noised_updates) == (True, 0)


def test_a_full_cohort_that_agrees_is_not_taken_for_garbage():
    opened = Parties().round_of([[1, 0, 0, 0, 0]] * 4)
    assert opened.finish()[0] == pytest.approx(4, abs=1e-3)
    assert not opened.is_spoilt


# Fuzzing


def mutations(valid):
    """Return a strategy for bytes that are near a valid message, or anything at all."""
    edits = st.tuples(st.integers(0, len(valid)), st.integers(0, 9), st.binary(max_size=9))
    overwritten = st.tuples(st.integers(0, len(valid) - 8), st.binary(min_size=8, max_size=8))
    return st.one_of(
        edits.map(lambda edit: valid[: edit[0]] + edit[2] + valid[edit[0] + edit[1] :]),
        overwritten.map(lambda edit: valid[: edit[0]] + edit[1] + valid[edit[0] + 8 :]),
        st.binary(max_size=300),
    )


@given(mutations(described(decays=[0.9, 0.1], scales=[0.3, 0.2])))
def test_fuzzed_descriptions_are_refused_or_have_those_very_bytes_and_a_finite_cost(content):
    try:
        description = Description.parse(content)
    except RefusedError:
        return
    assert description.to_bytes() == content
    assert 1 <= description.mechanism.sensitivity(min(description.steps, 50)) < math.inf


FUZZED = Parties()
ENVELOPE = NAMES[0] + FUZZED.upload(0).sealed


@given(mutations(ENVELOPE))
def test_fuzzed_seeds_are_refused(content):
    assert FUZZED.admits(0, content[:97], content[97:]) == (content == ENVELOPE)


@given(st.binary(max_size=24), st.sampled_from([0, 1, SEALED_BYTES - 1, SEALED_BYTES]))
def test_fuzzed_uploads_reach_the_helper_only_if_they_are_whole(masked, sealed):
    opened, forwarded = Parties().open_round(), []
    opened.add(NAMES[0], Upload(masked, bytes(sealed)), lambda *seed: forwarded.append(seed))
    assert len(forwarded) == (len(masked) == 20 and sealed == SEALED_BYTES)
