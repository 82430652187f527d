"""Properties on generated cases. The cases are the same on every run."""

import contextlib
import math

import numpy as np
import pytest
import tomli_w
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import fedpriv
from fedpriv.accounting.accountants import account
from fedpriv.federation.populations.devices import Devices
from fedpriv.federation.populations.user_nodes import UserNodes
from fedpriv.federation.workers.grids import OwnGrid
from fedpriv.privacy.clipping import Clipping
from fedpriv.runs.config.layers import gather
from fedpriv.runs.config.settings import FIELDS, NOISE_SETTINGS, Settings
from fedpriv.runs.tasks.defaults import complete
from fedpriv.sweeps.plan import read_plan
from fedpriv.training.recipe import Recipe
from tests.serving import serve_round

RECIPE = Recipe(
    client_lr=1,
    batch_size=1,
    local_epochs=1,
    single_step=True,
    clipping=Clipping(1),
    clip_every_batch=False,
)
NUMBERS = st.floats(-3, 3) | st.floats() | st.sampled_from([1e30, -1e30])
USERS = st.tuples(arrays(np.float64, 3, elements=NUMBERS), NUMBERS)
SCALARS = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text(max_size=8)


class Answering(OwnGrid):
    """Eight nodes, each with the content of its reply, or None."""

    def __init__(self, contents):
        self._contents = dict(enumerate(contents, start=1))

    def get_node_ids(self):
        return range(1, 9)

    def _deliver(self, messages):
        contents = ((m, self._contents.get(m.metadata.dst_node_id)) for m in messages)
        return (Message(RecordDict(c), reply_to=m) for m, c in contents if c is not None)


def as_flower_client(update, examples):
    record = ArrayRecord({"a": Array(update[:1]), "b": Array(update[1:])})
    return {"arrays": record, "metrics": MetricRecord({"num-examples": examples})}


def as_device(update, weight):
    with np.errstate(over="ignore"):
        values = {"update": update.astype("<f4").tobytes(), "weight": weight, "within": weight > 0}
    return {"reply": ConfigRecord(values)}


def one_round(contents, devices, **choices):
    """Return the model after a round with a fixed cohort and noise, and its other results."""
    population = UserNodes(8, "arrays", "config", "num-examples")
    if devices:
        population = Devices(lambda: range(1, 9), RECIPE, "")
    constants = {"users": 8, "noise_multiplier": 0.01, "weight_cap": 2, "seed": 0} | choices
    start = {"a": np.zeros(1), "b": np.zeros(2)}
    served = serve_round(population, Answering(contents), start, **constants)
    return np.concatenate([served.arrays["a"], served.arrays["b"]]), served


@pytest.mark.parametrize("clipping", ["flat", "per-layer", "adaptive"])
@pytest.mark.parametrize("estimator", ["fixed", "clipped"])
@settings(max_examples=40)
@given(
    users=st.lists(USERS, min_size=1, max_size=8),
    devices=st.booleans(),
    clip_norm=st.floats(0.01, 10),
    cohort=st.sampled_from([8, 6.5]),
    floor=st.floats(0.1, 8),
)
def test_neighbours_differ_by_no_more_than_the_charge_allows(
    clipping, estimator, users, devices, clip_norm, cohort, floor
):
    choices = {"clipping": clipping, "estimator": estimator, "clip_norm": clip_norm}
    choices |= {"users_per_round": cohort, "min_total_weight": floor, "clip_count_noise": 0.02}
    contents = [(as_device if devices else as_flower_client)(*user) for user in users]
    (first, one), (second, other) = (
        one_round([own, *contents[1:]], devices, **choices) for own in (contents[0], None)
    )
    (charge,) = one.ledger
    # In units of the noise, the model and the count together move by at most 1 / z.
    model = np.linalg.norm(first - second) / charge.release.noise_std
    ratio = one.clip_norm / other.clip_norm
    count = math.log(ratio) / 0.2 * cohort / 0.02
    assert math.hypot(model, count) <= (1 + 1e-4) / charge.release.noise_multiplier


@pytest.mark.parametrize(("accountant", "examples"), [("moments", 60), ("rdp", 8), ("auto", 4)])
def test_epsilon_rises_with_rounds_and_rate_and_falls_with_noise_and_delta(accountant, examples):
    @settings(max_examples=examples)
    @given(
        st.floats(1e-3, 0.03),
        st.floats(1, 8),
        st.integers(1, 300),
        st.floats(1e-9, 1e-4),
        st.floats(1.05, 2),
    )
    def check(rate, noise, rounds, delta, more):
        def epsilon(rate=rate, noise=noise, rounds=rounds, delta=delta, others=None):
            return account({(rate, noise): rounds} | (others or {}), delta, accountant).epsilon

        assert epsilon(noise=noise * more) <= epsilon() <= epsilon(rate=rate * more)
        assert epsilon(delta=delta * more) <= epsilon() <= epsilon(rounds=math.ceil(rounds * more))
        assert epsilon() <= epsilon(others={(1.0, 20.0): 1})

    check()


VALUES = st.recursive(
    SCALARS
    | st.sampled_from([1, 2, 0.5, "adaptive", "ftrl", "2:clip_norm=1", "paper", "~nobody/x"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["round", "rounds", "x"]), inner)
    ),
    max_leaves=4,
)
KEYS = st.sampled_from([*FIELDS, "sweep", "variants", "epsilons", "seeds", "trials", "base"])


@settings(max_examples=400)
@example(b"\0")
@example(b'base = "\\u0000"')
@given(st.dictionaries(KEYS, VALUES, max_size=3).map(tomli_w.dumps).map(str.encode) | st.binary())
def test_any_configuration_gives_valid_settings_or_a_clear_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "generated.toml"
    path.write_bytes(content)
    with contextlib.suppress(fedpriv.InputError):
        found = complete(gather(path, {}))
        assert Settings.from_flat(found.flat()) == found
        assert list(found.flat(NOISE_SETTINGS).values()).count(None) == 2
    with contextlib.suppress(fedpriv.InputError):
        assert list(read_plan(path, {})[0].cells())


def corrupted(array, at, junk):
    return Array(
        array.dtype, array.shape, array.stype, array.data[:at] + junk + array.data[at + len(junk) :]
    )


ARRAYS = st.builds(
    corrupted,
    st.sampled_from([Array(np.ones(1)), Array(np.ones(2))]),
    st.integers(0, 150),
    st.binary(max_size=6),
)
RECORDS = st.fixed_dictionaries({"a": ARRAYS, "b": ARRAYS}).map(ArrayRecord) | st.dictionaries(
    st.sampled_from(["update", "weight", "within"]), SCALARS | st.binary(min_size=11, max_size=12)
).map(ConfigRecord)


@settings(max_examples=200)
@given(st.dictionaries(st.sampled_from(["arrays", "reply"]), RECORDS), st.booleans())
def test_any_message_moves_the_model_by_at_most_one_users_share(content, devices):
    choices = {"users_per_round": 8, "clip_norm": 1, "noise_multiplier": 0, "weight_cap": None}
    assert np.linalg.norm(one_round([content], devices, **choices)[0]) <= 1 / 8
