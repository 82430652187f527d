"""The browser's client masks as the Python device does, for the Python helper and server."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fedpriv.data.vocabulary import Vocabulary
from fedpriv.deploy.certificates import authority_certificate, new_key
from fedpriv.deploy.helper.card import HelperCard
from fedpriv.nextword.shape import ModelShape
from fedpriv.privacy.secure_aggregation.device import Upload, to_integers
from fedpriv.privacy.secure_aggregation.ring import mask_of
from fedpriv.privacy.secure_aggregation.sealing import key_bytes, unseal
from fedpriv.runs.tasks.text.lstm_shape import describe_model
from tests.two_servers import HELPER_KEY, SHARE, Parties

HELPER = key_bytes(HELPER_KEY.public_key()).hex()
UPLOAD = """(async () => {
    const key = await library.newKey(false);
    const description = await library.readMechanism(Uint8Array.from(given.description));
    const vector = Float64Array.from(given.vector);
    const upload = await library.maskedZeros(description, given.step, given.helper, key);
    library.addToMask(upload.update, vector, description.scale);
    return { ...upload, key: new Uint8Array(await crypto.subtle.exportKey("raw", key.publicKey)) };
})()"""
# One device with a helper answers each instruction in turn. Its training gives a fixed update, or
# fails, or never ends. Every wait ends at once, but for its length being noted.
TURNS = """(async () => {
    const key = await library.newKey(false);
    let state = { ...library.newState(key), helper: { public_key: given.helper } };
    const store = { load: async () => state, change: async (next) => void (state = next(state)) };
    performance.now = () => 0;
    const turns = [];
    for (const { records, training } of given.turns) {
        const waits = [];
        globalThis.setTimeout = (act, time) => (waits.push(time), setImmediate(act));
        const update = new Float32Array(given.size).fill(0).fill(1.5, 0, 1);
        const ways = { ends: async (job) => library.masked({ update, weight: 0.5 }, job),
            hangs: () => new Promise(Date), fails: () => Promise.reject(Error("my diary")) };
        let stop;
        const train = (job, signal) => ((stop = signal), ways[training](job));
        const instruction = { records, weights: new Float32Array(given.size) };
        const reply = await library.answer({ store, train, tell() {} }, { id: "c" }, instruction);
        turns.push({ reply, waits, stopped: stop?.aborted });
    }
    return { turns, key: new Uint8Array(await crypto.subtle.exportKey("raw", key.publicKey)) };
})()"""


def test_an_upload_from_javascript_is_admitted_and_unmasked_in_python(in_node):
    parties, vector = Parties(), [0.5, -0.25, 0, -0.7, SHARE]
    parties.round_of([])
    opened = parties.open_round()
    given = {"description": list(parties.description.to_bytes()), "helper": HELPER}
    sent = in_node(UPLOAD, given | {"vector": vector, "step": 1})
    upload = Upload(bytes(sent["update"]), bytes(sent["seed"]))
    opened.add(bytes(sent["key"]), upload, partial(parties.admits, 1))
    opened.accept(parties.helper.close(parties.digest, 1))
    assert opened.finish() == pytest.approx(vector[:-1], abs=2e-4)


def test_both_clients_make_the_same_integers(in_node):
    description = replace(Parties().description, scale=2**30)
    vectors = [[1, 0, 0, 0, 0], [1, 2**-30, 0, 0, 0], [-1.9 * 2**-30, 0.3, -0.7, 0, 0], [0.1] * 4]
    vectors += [
        [0.6] * 5,
        [1e300, 0, 0, 0, 0],
        [-1, 0, 0, 0, 0],
        [0.6, 0.8, 0, 0, 0],
        [0.6, 0.8 + 2**-29, 0, 0, 0],
    ]
    program = "given.map((v) => library.toIntegers(Float64Array.from(v), 5, 2 ** 30))"
    expected = [to_integers(np.array(vector, float), description).tolist() for vector in vectors]
    assert in_node(program, vectors) == expected


def test_a_browser_with_a_helper_sends_a_masked_vector_at_a_fixed_time_or_nothing(in_node):
    shape = ModelShape(vocabulary=5, embedding=2, state=2, unroll=2, input_scale=1.0)
    task, size = describe_model(shape, Vocabulary(["a", "b"]), 1, 9), sum(shape.layout.sizes)
    description = Parties(length=size + 1, noise=1.0, steps=9, turns=9).description

    def turn(step, training="ends", **shard):
        masks = {"description": description.to_bytes().hex(), "step": step, "count_share": 0.2}
        records = {"shard": {"task": task, "clip_norm": 2, "mode": "flat", **shard}}
        if step is not None:
            records |= {"protocol": {"version": 3}, "masks": masks | {"training_seconds": 7}}
        return {"records": records, "training": training}

    turns = [turn(0), turn(1, "fails"), turn(2, "hangs"), turn(3, clip_norm=0.1)]
    turns += [turn(4, task="another"), turn(5, update_transform="f"), turn(5), turn(None)]
    sent = in_node(TURNS, {"turns": turns, "size": size, "helper": HELPER})
    assert [one["stopped"] for one in sent["turns"][:3]] == [True] * 3
    vectors = []
    for step, one in enumerate(sent["turns"][:6]):
        assert (list(one["reply"]), one["waits"]) == (["version", "update", "seed"], [7000, 8000])
        seed = unseal(
            bytes(one["reply"]["seed"]), description, step, HELPER_KEY, bytes(sent["key"])
        )
        masked = np.frombuffer(bytes(one["reply"]["update"]), "<u4")
        vectors.append((masked - mask_of(seed, size + 1)).view("<i4") / description.scale)
    assert vectors[0][[0, 1, -1]] == pytest.approx([0.375 * 0.96**0.5, 0, 0.2], abs=1e-6)
    assert not np.any(vectors[1:])
    assert [one["reply"] for one in sent["turns"][6:]] == [{"version": 1}] * 2


def test_both_clients_show_the_same_fingerprint(in_node):
    authority = authority_certificate(new_key()).decode()
    card = HelperCard(address="a:1", authority=authority, public_key=HELPER, epsilon=8, delta=1e-6)
    assert card.fingerprint in in_node("library.describeHelper(given)", vars(card))
