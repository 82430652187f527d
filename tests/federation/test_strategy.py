"""The strategies in someone else's Flower app: one user a node, and clients that may misbehave."""

import inspect
import io
import logging
import pickle
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg, Strategy
from scipy import stats

import fedpriv
from fedpriv.errors import InputWarning
from fedpriv.federation.populations import user_nodes
from fedpriv.federation.workers.grids import OwnGrid

SIZE = 6
pytestmark = pytest.mark.filterwarnings(
    "ignore:Nothing will score", "ignore:Fewer than half", "ignore:The arrays"
)


class Nodes(OwnGrid):
    """Nodes 100, 101, ..., each a function from a message to its list of replies."""

    def __init__(self, clients):
        self.clients, self.sent = dict(enumerate(clients, start=100)), []

    def get_node_ids(self):
        return list(self.clients)

    def _deliver(self, messages):
        self.sent.append(messages)
        return (r for m in messages for r in self.clients[m.metadata.dst_node_id](m))


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(user_nodes, "_SETTLED_AFTER", 0)


def reply(message, arrays, examples=1):
    metrics = MetricRecord({"num-examples": examples, "loss": 0.123})
    return Message(
        RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics}), reply_to=message
    )


def moves(change, examples=1, times=1):
    def client(message):
        trained = message.content["arrays"]["w"].numpy() + change
        return [reply(message, {"w": Array(trained)}, examples) for _ in range(times)]

    return client


def sends(array):
    return lambda message: [reply(message, {"w": array})]


def raw(data):
    return Array("float64", (SIZE,), "numpy.ndarray", data)


def silent(message):
    return []


def strategy(**changes):
    settings = {"users": 10, "users_per_round": 10, "clip_norm": 1.0, "noise_multiplier": 0}
    return fedpriv.DPFedAvg(**settings | {"accountant": "rdp"} | changes)


def final(clients, rounds=1, size=SIZE, **changes):
    start = ArrayRecord({"w": Array(np.zeros(size))})
    return strategy(**changes).start(Nodes(clients), start, rounds).arrays["w"].numpy()


def test_without_noise_or_clipping_it_is_plain_federated_averaging():
    changes = np.random.default_rng(0).normal(size=(10, SIZE))
    sizes = np.arange(1, 11)
    clients = [moves(change, int(size)) for change, size in zip(changes, sizes, strict=True)]
    assert final(clients, 2, clip_norm=1e6) == pytest.approx(2 * changes.mean(axis=0))
    weighted = final(clients, clip_norm=1e6, weight_cap=10, total_weight=5.5)
    assert weighted == pytest.approx(np.average(changes, axis=0, weights=sizes))


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("a reply was unpickled",)


def npy(shape, descr, body=b""):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": shape}
    )
    return raw(header.getvalue() + body)


UNUSABLE = {
    "failing": lambda message: [Message(Error(2, "boom"), reply_to=message)],
    "empty": lambda message: [Message(RecordDict(), reply_to=message)],
    "nan": moves(np.array([np.nan, 1e6, 0, 0, 0, 0])),
    "infinite": moves(np.inf),
    "broadcastable": sends(Array(np.ones(1))),
    "reshaped": sends(Array(np.ones((2, 3)))),
    "text": sends(Array(np.array(["a"] * SIZE))),
    "other name": lambda message: [reply(message, {"v": Array(np.ones(SIZE))})],
    "garbage": sends(raw(b"garbage")),
    "truncated": sends(npy((SIZE,), "<f8", bytes(8))),
    "terabytes": sends(npy((10**12,), "<f8")),
    "pickle": sends(npy((SIZE,), "|O", pickle.dumps(Explosive()))),
}


@pytest.mark.parametrize("estimator", ["fixed", "clipped"])
@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_reply_is_the_same_as_silence_noise_included(kind, estimator):
    settings = {"noise_multiplier": 1, "seed": 0, "estimator": estimator}
    others = [moves(0.1)] * 9
    expected = final([*others, silent], **settings)
    assert np.array_equal(final([*others, UNUSABLE[kind]], **settings), expected)


@pytest.mark.parametrize(
    "client",
    [moves(1e30), moves(5.0, examples=10**9), moves(5.0, times=7)],
    ids=["huge", "heavy", "repeated"],
)
@pytest.mark.parametrize("others", [moves(-0.1), silent], ids=["crowd", "alone"])
def test_one_user_moves_the_model_by_at_most_the_sensitivity(client, others):
    settings = {"noise_multiplier": 0.1, "seed": 0, "weight_cap": 1}
    moved = final([others] * 9 + [client], **settings) - final([others] * 9, **settings)
    assert 0.0999 < np.linalg.norm(moved) <= 0.1


def test_a_node_cannot_pass_its_update_off_as_a_sum_of_many_users():
    def boastful(message):
        (answer,) = moves(100.0)(message)
        answer.content["sum"] = ArrayRecord({"total": Array(np.full(SIZE, 100.0))})
        answer.content["counts"] = MetricRecord({"weight": 50.0})
        return [answer]

    assert np.linalg.norm(final([boastful])) == pytest.approx(0.1, rel=1e-5)


def test_replies_to_an_earlier_round_or_from_unsampled_nodes_are_ignored():
    grid, chosen = Nodes([moves(1.0)] * 200), strategy(users=200, users_per_round=100, seed=0)
    start = ArrayRecord({"w": Array(np.zeros(SIZE))})
    late = list(grid.send_and_receive(chosen.configure_train(1, start, ConfigRecord(), grid)))
    grid.send_and_receive(chosen.configure_train(2, start, ConfigRecord(), grid))
    assert not chosen.aggregate_train(2, late)[0]["w"].numpy().any()


def test_noise_covers_every_coordinate_at_the_declared_scale_and_is_new_each_round():
    models = []
    start = ArrayRecord({name: Array(np.zeros(100_000, np.float32)) for name in "wv"})
    strategy(users=1000, users_per_round=50, clip_norm=2.0, noise_multiplier=1.5, seed=0).start(
        Nodes([silent] * 3), start, 2, evaluate_fn=lambda _, a: models.append(a.to_numpy_ndarrays())
    )
    first, second = np.diff([np.concatenate(model) for model in models], axis=0)
    for noise in (first, second):
        assert stats.kstest(noise, "norm", args=(0, 1.5 * 2 / 50)).pvalue > 1e-6
        assert stats.kstest(noise, "norm", args=(0, 0.95 * 1.5 * 2 / 50)).pvalue < 1e-6
    assert abs(np.corrcoef(first, second)[0, 1]) < 5 / np.sqrt(len(first))


def test_empty_cohorts_are_noised_and_charged_and_never_redrawn():
    grid, models = Nodes([moves(0.0)] * 5), []
    chosen = strategy(users=5, users_per_round=0.05, noise_multiplier=1, seed=0)
    start = ArrayRecord({"w": Array(np.zeros(1))})
    chosen.start(grid, start, 50, evaluate_fn=lambda _, a: models.append(a["w"].numpy()[0]))
    assert len(grid.sent) == 50
    assert sum(not messages for messages in grid.sent) > 40
    assert len(set(models)) == 51
    assert chosen.ledger.epsilon(delta=1e-5) == pytest.approx(0.583, abs=1e-3)


def test_connected_nodes_are_sampled_at_the_declared_rate_however_many_there_are():
    grid = Nodes([silent] * 100)
    start = ArrayRecord({"w": Array(np.zeros(1))})
    strategy(users=1000, users_per_round=100, seed=0).start(grid, start, 400)
    sizes = [len(messages) for messages in grid.sent]
    assert np.mean(sizes) == pytest.approx(10, abs=0.75)
    assert np.var(sizes) == pytest.approx(9, rel=0.4)


def test_the_charge_is_on_disk_before_any_node_hears_of_the_round(tmp_path):
    seen = []

    def watcher(message):
        seen.append(len(fedpriv.Ledger(tmp_path / "ledger.jsonl")))
        return []

    final([watcher], rounds=3, ledger=tmp_path / "ledger.jsonl")
    assert seen == [1, 2, 3]


def test_an_aggregate_that_was_not_charged_is_refused():
    chosen = strategy()
    chosen.start(Nodes([silent] * 10), ArrayRecord([np.zeros(2)]), 1)
    with pytest.raises(RuntimeError, match="configure_train"):
        chosen.aggregate_train(1, [])


def test_integer_arrays_keep_the_servers_values_and_floats_their_types():
    def client(message):
        return [reply(message, {"w": Array(np.ones(2, np.float32)), "steps": Array(np.array(99))})]

    start = ArrayRecord({"w": Array(np.zeros(2, np.float32)), "steps": Array(np.array(7))})
    arrays = strategy(noise_multiplier=1).start(Nodes([client] * 10), start, 1).arrays
    assert (arrays["steps"].numpy(), arrays["w"].numpy().dtype) == (7, np.float32)


def test_logs_and_results_say_epsilon_and_nothing_about_the_users(caplog):
    def observed(clients):
        caplog.clear()
        grid = Nodes(clients)
        chosen = strategy(users_per_round=5, noise_multiplier=1)
        with caplog.at_level(logging.DEBUG, "flwr"):
            result = chosen.start(grid, ArrayRecord({"w": Array(np.zeros(SIZE))}), 5)
        assert len(grid.sent) == 5  # no evaluation was asked of the users
        assert not result.evaluate_metrics_clientapp
        return caplog.messages, {t: dict(m) for t, m in result.train_metrics_clientapp.items()}

    lines, metrics = observed([moves(0.1)] * 10)
    assert (lines, metrics) == observed([UNUSABLE["failing"], UNUSABLE["nan"], moves(50.0)])
    assert sum("ε =" in line and "(rdp)" in line for line in lines) == 6
    assert metrics[5].keys() == {"epsilon", "delta"}


def test_diagnostics_are_labelled_as_not_private():
    grid = Nodes([moves(0.1), moves(9.0), UNUSABLE["nan"], silent])
    result = strategy(diagnostics=True).start(grid, ArrayRecord({"w": Array(np.zeros(SIZE))}), 1)
    metrics = result.train_metrics_clientapp[1]
    names = ("cohort", "usable_updates", "clipped_updates")
    assert [metrics[f"nonprivate_{name}"] for name in names] == [4, 2, 1]


def test_unseeded_runs_differ_and_nodes_never_see_a_seed():
    assert not np.any(final([silent], noise_multiplier=1) == final([silent], noise_multiplier=1))
    grid = Nodes([silent] * 10)
    strategy(seed=123).start(
        grid, ArrayRecord([np.zeros(1)]), 1, train_config=ConfigRecord({"lr": 1})
    )
    assert dict(grid.sent[0][0].content["config"]) == {"lr": 1, "server-round": 1}


def test_fedsgd_asks_for_a_single_step():
    grid = Nodes([silent])
    chosen = fedpriv.DPFedSGD(users=1, users_per_round=1, clip_norm=1, noise_multiplier=0)
    chosen.start(grid, ArrayRecord([np.zeros(1)]), 1)
    assert isinstance(chosen, Strategy)
    assert grid.sent[0][0].content["config"]["local-steps"] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"users": 0},
        {"users_per_round": 11},
        {"clipping": "some"},
        {"estimator": "mean"},
        {"weight_cap": 0},
        {"total_weight": -1},
        {"delta": 0},
        {"accountant": "prv"},
        {"server_optimizer": "lion"},
        {"server_momentum": 1},
    ],
)
def test_bad_arguments_are_refused_at_construction(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        strategy(**change)


def positive_after_noise(arrays):
    """Return the names of the arrays that overwhelming noise leaves positive."""
    if isinstance(arrays, dict):
        arrays = {name: Array(values) for name, values in arrays.items()}
    chosen = strategy(noise_multiplier=1000, seed=0)
    after = chosen.start(Nodes([silent] * 10), ArrayRecord(arrays), 2).arrays
    return [name for name, array in after.items() if array.numpy().min() > 0]


KERNEL, ZEROS, ONES = np.zeros((3, 64)), np.zeros(64), np.ones(64)
MIXED, POSITIVE = np.linspace(-1, 1, 64), np.linspace(0, 2, 64)


@pytest.mark.parametrize(
    "name", ["norm.running_var", "moving_variance", "bn_1/moving_variance:0", "stats/bn/var"]
)
def test_noise_never_makes_a_named_variance_negative(name):
    arrays = {"norm.weight": ONES, "norm.bias": ZEROS, "log_var": ONES, name: ZEROS}
    assert positive_after_noise(arrays) == [name]


@pytest.mark.parametrize(
    ("arrays", "variances"),
    [
        ([KERNEL, ZEROS, ONES, ZEROS, ZEROS, ONES, KERNEL], ["5"]),
        ([KERNEL, ONES, ZEROS, ZEROS, ONES, np.array(0), ONES, ZEROS, ZEROS, ONES], ["4", "9"]),
        ([KERNEL, MIXED, POSITIVE, MIXED, POSITIVE, POSITIVE], ["5"]),
        ([ONES, ZEROS, ZEROS, ONES, ZEROS], ["3"]),
        ([KERNEL, ZEROS, ONES], ["2"]),
    ],
    ids=["keras", "pytorch", "pretrained", "before PReLU", "no scale or shift"],
)
def test_unnamed_variances_are_found_by_their_place_and_named(arrays, variances):
    with pytest.warns(InputWarning, match=f"'{variances[-1]}' look like BatchNorm"):
        assert positive_after_noise(arrays) == variances


@pytest.mark.parametrize(
    "arrays",
    [
        [KERNEL, ONES],
        [ONES, ONES],
        [KERNEL, ZEROS, ONES, ZEROS, ONES, ZEROS],
        {"linear.bias": ZEROS, "rms.weight": ONES},
    ],
    ids=["bias", "two vectors", "LayerNorms", "named"],
)
def test_other_positive_arrays_may_turn_negative(arrays):
    assert positive_after_noise(arrays) == []


@pytest.mark.parametrize("server_names", [True, False])
@pytest.mark.parametrize("counter", [[], [np.array(9)]], ids=["floats only", "all"])
@pytest.mark.parametrize("client_names", [True, False])
def test_arrays_without_names_are_matched_by_position(server_names, counter, client_names):
    def record(names, arrays):
        return dict(zip(names, map(Array, arrays), strict=True)) if names else arrays

    trained = [np.full(2, 1.0), *counter, np.full(2, 2.0)]
    names = ["z", *["steps"] * len(counter), "a"]
    answer = record(names if client_names else None, trained)
    first = [np.zeros(2), np.array(7), np.zeros(2)]
    start = record(["z", "steps", "a"] if server_names else None, first)
    grid = Nodes([lambda message: [reply(message, answer)]] * 10)
    after = strategy(clip_norm=99).start(grid, ArrayRecord(start), 1).arrays.to_numpy_ndarrays()
    assert [array.tolist() for array in after] == [[1, 1], 7, [2, 2]]


class Leaving(Nodes):
    """Nodes that are away for some looks before each round, and note what was charged by then."""

    def __init__(self, ledger):
        super().__init__([moves(0.1)] * 10)
        self.ledger, self.charged_while_away = ledger, []

    def get_node_ids(self):
        if len(self.charged_while_away) < 3 * (len(self.sent) + 1):
            self.charged_while_away.append(len(self.ledger))
            return []
        return super().get_node_ids()


def test_nothing_is_charged_while_no_node_is_connected(monkeypatch, caplog):
    monkeypatch.setattr(user_nodes, "_LONGEST_WAIT", 0)
    chosen = strategy()
    grid = Leaving(chosen.ledger)
    with caplog.at_level(logging.INFO, "flwr"):
        chosen.start(grid, ArrayRecord({"w": Array(np.zeros(SIZE))}), 2)
    assert grid.charged_while_away == [0, 0, 0, 1, 1, 1]
    assert [len(messages) for messages in grid.sent] == [10, 10]
    assert sum("Waiting for nodes" in line for line in caplog.messages) == 2


@pytest.mark.parametrize(("nodes", "warnings"), [(2, 1), (49, 1), (50, 0)])
def test_far_fewer_nodes_than_users_get_one_warning(nodes, warnings, recwarn):
    final([silent] * nodes, rounds=3, users=100)
    assert sum("half of the 100 `users`" in str(one.message) for one in recwarn) == warnings


@pytest.mark.parametrize("name", inspect.signature(FedAvg).parameters)
def test_each_argument_of_fedavg_is_taken_or_told_its_replacement(name):
    if name not in inspect.signature(fedpriv.DPFedAvg).parameters:
        with pytest.raises(fedpriv.InputError, match=f"`{name}`: .*give"):
            fedpriv.DPFedSGD(**{name: 1})
    else:
        assert isinstance(strategy(**{name: "key"}), Strategy)


@pytest.mark.parametrize(("evaluate_fn", "warnings"), [(None, 1), (lambda *_: None, 0)])
def test_a_run_that_nothing_scores_says_so(evaluate_fn, warnings, recwarn):
    strategy().start(Nodes([silent] * 10), ArrayRecord([np.zeros(1)]), 1, evaluate_fn=evaluate_fn)
    assert sum("`evaluate_fn`" in str(one.message) for one in recwarn) == warnings


def test_an_app_can_still_change_the_noise_and_keep_the_optimisers_state():
    strategy = fedpriv.DPFedAvg(users=2, users_per_round=1, clip_norm=1, noise_multiplier=1)
    strategy.mechanism = replace(strategy.mechanism, noise_multiplier=3)
    assert (strategy.costs(2), strategy.optimizer.state) == ({(0.5, 3): 2}, {})
