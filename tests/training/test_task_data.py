"""A Task's data in the forms that people have them."""

import pickle

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import fedpriv
from fedpriv.training.user_data import count_examples, take_batch

ROWS = {
    "user": ["b", "a", "b", "c", "b"],
    "x": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [7.0, 8.0], [9.0, 10.0]],
    "y": [0, 1, 2, 3, 4],
}
FRAME = pd.DataFrame(ROWS, index=[4, 4, 0, 1, 9])
DATASET = datasets.Dataset.from_dict(ROWS)
PARTS = [DATASET.remove_columns("user").select(rows) for rows in ([1], [0, 2, 4], [3])]
QUICK = {"rounds": 1, "noise_multiplier": 0, "clip_norm": 100, "workers": 0, "quiet": True}


class Partitioner:
    """What fedpriv uses of a partitioner of flwr-datasets."""

    num_partitions = 3

    def is_dataset_assigned(self):
        return True

    def load_partition(self, number):
        return PARTS[number]


class NaturalIdPartitioner(Partitioner):
    partition_id_to_natural_id = dict(enumerate("abc"))  # noqa: RUF012


class VerticalEvenPartitioner(Partitioner):
    pass


class FederatedDataset:
    partitioners = {"test": None, "train": Partitioner()}  # noqa: RUF012

    def load_partition(self, number):
        raise AssertionError("this call sends telemetry")


def batch(task, user, *indices):
    return take_batch(task.user_data(user), np.array(indices))


def pad(examples):
    return pad_sequence(examples, batch_first=True)


@pytest.mark.parametrize(
    "given",
    [
        {"data": FRAME, "user_column": "user"},
        {"data": FRAME.groupby("user")},
        {"data": FRAME.assign(note="text").groupby("user")[["x", "y"]]},
        {"data": DATASET.shuffle(seed=0).sort("y"), "user_column": "user"},
        {"data": DATASET.with_format("torch", ["x", "y"]), "user_column": "user"},
        *({"data": [p.with_format(f) for p in PARTS]} for f in (None, "numpy", "pandas", "arrow")),
        {"data": Partitioner()},
        {"data": NaturalIdPartitioner()},
        {"data": FederatedDataset()},
    ],
)
def test_every_form_of_a_table_gives_the_same_users_and_batches(regression, given):
    task = regression(**given, model=nn.Identity, loss=print)
    task = pickle.loads(pickle.dumps(task))
    assert [task.user_size(user) for user in range(len(task.data))] == [1, 3, 1]
    found = {name: column.tolist() for name, column in batch(task, 1, 2, 0).items()}
    assert found == {"x": [[9, 10], [1, 2]], "y": [4, 0]}


def test_users_whom_a_partitioner_made_up_are_disclosed(regression):
    def statement(data):
        task = regression(data=data, loss=lambda net, batch: net(batch["x"]).mean())
        return fedpriv.simulate(task, **QUICK | {"noise_multiplier": 5}).statement()

    made_up, real = statement(Partitioner()), statement(NaturalIdPartitioner())
    assert ("partition" in made_up.caveats, "partition" in real.caveats) == (True, False)
    assert all("real person" in text for text in (made_up.unit, made_up.summary))


def test_images_become_bytes_with_the_channels_first(regression):
    user = datasets.Dataset.from_dict({"image": [Image.new("RGB", (5, 4), (1, 2, 3))] * 2})
    images = batch(regression(data=[user]), 0, 0, 1)["image"]
    assert (images.shape, images[0, :, 0, 0].tolist()) == ((2, 3, 4, 5), [1, 2, 3])


def test_parts_of_a_data_set_in_memory_do_not_each_carry_all_of_it(regression):
    whole = datasets.Dataset.from_dict({"x": np.zeros((2000, 50))})
    users = regression(data=[whole.shard(10, part) for part in range(10)]).data
    assert len(pickle.dumps(users)) < 1.5 * len(pickle.dumps(whole))


def test_one_person_is_one_user_however_their_id_is_written(regression):
    table = pd.DataFrame({"user": [7, "7", 7.0, " 7", "8"], "x": range(5)})
    for task in (
        regression(data=table, user_column="user"),
        regression(data=table.groupby("user")),
    ):
        assert sorted(map(count_examples, task.data.values())) == [1, 4]


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, " "])
def test_a_row_without_an_id_is_refused(regression, missing):
    table = pd.DataFrame({"user": ["a", missing], "x": [1, 2]})
    for data in (table.groupby("user"), table.groupby("user", dropna=False)):
        with pytest.raises(fedpriv.InputError, match=r"Row 1 .* no user id"):
            regression(data=data)
    with pytest.raises(fedpriv.InputError, match=r"Row 1 .* no user id"):
        regression(data=table, user_column="user")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": DATASET}, "user_column='user'"),
        ({"data": DATASET, "user_column": "who"}, "has the columns user, x, y"),
        ({"data": datasets.DatasetDict(train=DATASET, test=DATASET)}, "are not users"),
        ({"data": PARTS, "user_column": "user"}, "leave it out"),
        ({"data": PARTS, "public": PARTS[:1]}, "in both"),
        ({"data": FRAME, "public": FRAME[:1], "user_column": "user"}, "in both"),
        ({"data": VerticalEvenPartitioner()}, "every person is in every partition"),
        ({"collate": "pad"}, "function of a list of examples"),
    ],
)
def test_data_that_are_not_users_are_refused(regression, given, message):
    with pytest.raises(fedpriv.InputError, match=message):
        regression(**given)


@pytest.mark.parametrize(
    ("user", "example"),
    [
        ([torch.tensor([1, 2]), torch.tensor([3, 4])], "tensor([3, 4])"),
        (([[1], [2, 3]], [0, 1]), "([2, 3], 1)"),
        ((([1], 0), ([2, 3], 1)), "([2, 3], 1)"),
        ({"x": [[1], [2, 3]]}, "{'x': [2, 3]}"),
        (pd.DataFrame({"x": [[1], [2, 3]]}, index=[1, 0]), "{'x': [2, 3]}"),
        (datasets.Dataset.from_dict({"x": [[1], [2, 3]]}), "{'x': [2, 3]}"),
    ],
)
def test_collate_gets_a_list_of_examples(regression, user, example):
    task = regression(data=[user], collate=repr)
    assert (task.user_size(0), batch(task, 0, 1)) == (2, f"[{example}]")


@pytest.mark.parametrize("backend", ["pytorch", "batched"])
def test_examples_of_unequal_length_train(backend):
    def model():
        return nn.Embedding.from_pretrained(torch.zeros(4, 1), freeze=False)

    users = [[torch.tensor([1]), torch.tensor([2, 2, 3])], [torch.tensor([3, 3])], None]
    parts = (model, users, lambda net, ids: -(net(ids)[..., 0] * (ids > 0)).sum())
    settings = QUICK | {"users_per_round": 3, "client_lr": 3, "backend": backend}
    run = fedpriv.simulate(fedpriv.Task(*parts, collate=pad), **settings)
    assert run.summary["backend"].startswith(backend)
    assert run.model.weight.flatten().tolist() == pytest.approx([0, 1, 2, 3])  # each id's count


def test_examples_of_unequal_length_ask_for_collate(regression):
    task = regression(data=[[{"x": torch.ones(1)}, {"x": torch.ones(2)}]])
    with pytest.raises(fedpriv.InputError, match="give the task a collate function"):
        fedpriv.simulate(task, **QUICK)


class Counting:
    calls = 0

    def __call__(self, examples):
        self.calls += 1
        return self.calls


def test_collate_carries_nothing_from_one_user_to_the_next(regression):
    task = regression(collate=Counting())
    assert [batch(task, user, 0) for user in range(3)] == [1, 1, 1]
    count = Counting()

    def leaky(examples):
        inputs, targets = torch.utils.data.default_collate(examples)
        return inputs, targets + count(examples)

    with pytest.raises(fedpriv.InputError, match="carries over"):
        fedpriv.simulate(regression(collate=leaky), **QUICK)


def test_ids_that_only_look_different_are_one_user_and_never_on_both_sides(regression):
    frame = pd.DataFrame({"user": ["Jos\u00e9", "Jose\u0301"], "x": [1.0, 2.0]})
    assert len(regression(data=frame, user_column="user").data) == 1
    with pytest.raises(fedpriv.InputError, match="both"):
        regression(data={7: None}, public={"7.0": None})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": datasets.Dataset.from_dict({"ids": [[1, 2], [3, 4]]})}, "Each row"),
        ({"data": {7: None, "7": None}}, "join their data"),
        ({"data": pd.DataFrame({"u": ["NULL"], "x": [1]}), "user_column": "u"}, "missing authors"),
    ],
)
def test_data_whose_users_may_not_be_people_get_a_warning(regression, given, message):
    with pytest.warns(UserWarning, match=message):
        regression(**given)


def test_splits_and_rounded_ids_are_refused(regression):
    one = datasets.Dataset.from_dict({"u": [2.0**60], "x": [1]})
    with pytest.raises(fedpriv.InputError, match="one split"):
        regression(data=datasets.DatasetDict(train=one, other=one), user_column="u")
    with pytest.raises(fedpriv.InputError, match="rounded"):
        regression(data=one, user_column="u")
