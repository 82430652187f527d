"""Whole runs on generated images and text."""

import json
import math
import re
import shlex
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch

import fedpriv
from fedpriv import InputError
from fedpriv.classification.task import Objective
from fedpriv.data.origin import ReadOptions
from fedpriv.deploy.device.local_data import LocalData
from fedpriv.deploy.device.own_data import OwnData
from fedpriv.errors import InputWarning
from fedpriv.runs.config.layers import gather
from fedpriv.runs.opening import open_run
from fedpriv.runs.output.progress import format_scores
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest
from fedpriv.runs.tasks.family import Inputs
from fedpriv.runs.tasks.registry import family_of, summary_scores
from fedpriv.training.hooks.spec import NO_HOOKS


def without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


def opened(settings, **facts):
    """Return a new run and its data, before any training."""
    with open_run(gather(None, settings)) as run:
        run.record(**facts)
        return run, family_of(run.manifest).open_data(run, Inputs(), lambda rows: None)


def test_scores_by_hand():
    logits = torch.tensor([[0.1, 0.6, 0.2, 0.1]] * 4).log()  # padding, unknown and two classes
    batch, objective = (logits, torch.tensor([2, 3, 1, 0])), Objective(padding=0, first_class=2)
    assert objective.count_correct(torch.nn.Identity(), batch) == (1, 3)
    assert objective.evaluate(lambda: [batch], torch.nn.Identity()) == pytest.approx(
        {"accuracy": 1 / 3, "loss": -math.log(0.2 * 0.1 * 0.6) / 3, "baseline_accuracy": 1 / 3}
    )


def test_an_own_tasks_accuracy_is_shown_as_any_other_of_its_scores():
    assert format_scores({"accuracy": 93.0}) == "accuracy 93"
    assert "accuracy" not in summary_scores({"accuracy": 93.0})
    assert format_scores({"accuracy": 0.93, "baseline_accuracy": 0.1}) == "accuracy 93.0%"


def test_images_are_learnt_predicted_and_exported(images, cli, png, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    changes = {"rounds": 8, "noise_multiplier": 0.3, "pixel_mean": 0.2, "pixel_std": 0.4, "seed": 0}
    run = fedpriv.simulate(**images | changes, client_lr=0.5, clip_norm=1, out=tmp_path / "run")
    assert (run.summary["users"], run.summary["baseline_accuracy"]) == (20, 1 / 3)
    assert run.summary["accuracy"] > 0.9

    pixels = np.full((6, 6), 51)
    pixels[1] = 255
    (tmp_path / "new.png").write_bytes(png(pixels))
    answer = json.loads(cli("predict", "run", "new.png", "--json")[1])
    assert answer["suggestions"][0] == "second"
    assert cli("predict", "run", "run/run.json")[0] == 2

    assert cli("export", "run", "--out", "app")[0] == 0
    facts = json.loads((tmp_path / "app/model.json").read_text())
    assert facts["scores"]["files"]["model.onnx"] == pytest.approx(run.metrics, rel=1e-4)
    vector = json.loads((tmp_path / "app/test_vectors.json").read_text())["vectors"][1]
    image = torch.arange(36.0).reshape(1, 1, 6, 6) * vector["step"] % 256
    expected = vector["expected"]["model.onnx"]
    logits = run.model((image / 255 - 0.2) / 0.4)[0, expected["ids"]]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-3)
    inputs = (np.stack([pixels[None]] * 2) / 255 - facts["pixel_mean"]) / facts["pixel_std"]
    session = onnxruntime.InferenceSession(tmp_path / "app/model.onnx")
    logits = session.run(None, {"images": inputs.astype(np.float32)})[0][1]
    chances = dict(zip(facts["classes"], np.exp(logits) / np.exp(logits).sum(), strict=True))
    assert answer["probabilities"] == pytest.approx(
        [chances[name] for name in answer["suggestions"]], abs=1e-5
    )


def test_characters_are_predicted_and_exported(characters, cli, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    fedpriv.simulate(**characters, alphabet="aehiot ", out=tmp_path / "run")
    answer = json.loads(cli("predict", "run", "a Z", "--top=9", "--json")[1])
    assert sorted(answer["suggestions"]) == sorted("aehiot ")
    cli("export", "run", "--out", "app")
    facts = json.loads((tmp_path / "app/model.json").read_text())
    session = onnxruntime.InferenceSession(tmp_path / "app/model.onnx")
    assert facts["scores"]["files"]["model.onnx"] == pytest.approx(facts["scores"]["run"], rel=1e-4)
    logits = session.run(None, {"ids": np.array([[2, 3, 9, 1]])})[0][0, -1]
    chances = np.exp(logits[facts["ids"]["first_character"] :]) / np.exp(logits).sum()
    assert answer["probabilities"] == pytest.approx(sorted(chances, reverse=True), abs=1e-5)


def test_validation_users_neither_train_nor_come_from_the_test_data(images):
    task = opened(images | {"validation": 0.3, "score_on": "validation"})[1].private_task()
    trained, scored = set(task.users.keys), set(task.held_out.users.keys)
    assert scored and len(trained | scored) == len(trained) + len(scored) == 20  # noqa: PT018


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label_column": "digit"}, "has no column 'digit'; choose among 'image'"),
        ({"image_column": "writer_id", "user_column": "image"}, "where the image itself should be"),
        ({"classes": 2}, "label 2 is not among the model's 2 classes"),
        ({"classes": ["a,b", "c"]}, "none of which has a comma"),
        ({"pixel_std": "0.2,0.2,0.2"}, "has 3 numbers, but the images are 6x6x1"),
        ({"pixel_mean": 128}, "divide it by 255"),
        ({"partition": "iid"}, "go together"),
        ({"test_split": "test"}, "these data have none"),
        ({"unroll": 5}, "leave it out with an image classifier"),
    ],
)
def test_bad_input_is_refused_before_any_charge(images, changes, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        fedpriv.simulate(**images | changes, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_classes_and_size_are_declared_public_or_disclosed(images, drawings, parquet):
    bare = without(images, "test_data") | {"data": parquet(drawings(range(20))), "users": 20}
    assert opened(images | {"users": 20})[0].manifest.counted == []
    assert opened(bare | {"classes": 3, "image_size": "6x6x1"})[0].manifest.counted == []
    run = fedpriv.simulate(**bare)
    assert run.summary["caveats"] == ["counted"]
    assert "classes and size came from the private data" in run.ledger.caveats()["counted"]


def test_a_partition_overrides_ids_and_its_caveat_travels_with_the_charges(images, tmp_path):
    images |= {"partition": "shards:2", "partitions": 12}
    assert len(opened(images)[1].private_task().held_out.users) == 3
    run = fedpriv.simulate(**images, ledger=tmp_path / "shared.jsonl")
    assert run.summary["users"] == 12
    assert "partition" in run.summary["ledger_caveats"]
    assert "no unit is common" not in run.ledger.caveats()["partition"]
    fedpriv.simulate(**images | {"partitions": 15}, ledger=tmp_path / "shared.jsonl")
    assert "no unit is common" in fedpriv.Ledger(tmp_path / "shared.jsonl").caveats()["partition"]


def test_test_users_who_train_are_refused(images, characters, drawings, parquet):
    some_again, nameless = drawings(range(18, 22)), without(drawings(range(4)), "writer_id")
    cases = {
        "2 of the 4 have the id": images | {"test_data": parquet(some_again, "again.parquet")},
        "24 of the 24 test images": images | {"test_data": parquet(nameless)},
        "the same file": characters | {"test_data": characters["data"]},
    }
    for evidence, settings in cases.items():
        with pytest.raises(InputError, match=f"also train: {evidence}.*`allow_test_overlap`"):
            opened(settings)


def test_test_data_without_ids_get_a_caveat(images, drawings, parquet):
    images |= {"test_data": parquet(without(drawings([30]), "writer_id"))}
    with pytest.warns(InputWarning, match="cannot be checked"):
        run = fedpriv.simulate(**images, user_column="writer_id")
    assert run.summary["per_user"] is None
    assert "assumed free of training users" in run.ledger.caveats()["unnamed_test"]


@pytest.mark.filterwarnings("ignore:The test data lack user ids")
def test_users_with_ids_are_scored_beside_rows_without(images, characters, drawings, parquet):
    drawn = drawings([30, 31])
    drawn["writer_id"][0] = None
    written = {"user": ["new", None, "newer"], "text": ["some words"] * 3}
    for settings, columns in ((images, drawn), (characters, written)):
        task = opened(settings | {"test_data": parquet(columns)})[1].private_task()
        assert len(task.held_out.users) == 2


def test_test_users_are_recognised_however_their_ids_are_spelt(images, drawings, parquet):
    images |= {"data": parquet(drawings([1, 2]) | {"writer_id": ["7", "w8"] * 6}, "two.parquet")}

    def scored_on(writer, user):
        return opened(
            images | {"test_data": parquet(drawings([writer]) | {"writer_id": [user] * 6})}
        )

    for user in (7, "7.0", " 7"):
        with pytest.raises(InputError, match="1 of the 1 have the id"):
            scored_on(30, user)
    with pytest.raises(InputError, match="has rounded"):
        scored_on(30, "1.2E+17")
    with pytest.raises(InputError, match="6 of the 6 test images"):
        scored_on(2, "someone else")
    with pytest.warns(InputWarning, match="only in case"):
        assert scored_on(30, "W8")[0].manifest.caveats == ["unnamed-test"]


def test_real_ids_are_checked_before_a_partition(characters, parquet):
    rows = {"user": ["ann", "bo"], "text": ["some words " * 99, "other words " * 99]}
    subset = {name: column[:1] for name, column in rows.items()}
    files = {"data": parquet(rows, "all.parquet"), "test_data": parquet(subset)}
    with pytest.raises(InputError, match="1 of the 1 have the id"):
        opened(characters | files | {"partition": "iid", "partitions": 2})


@pytest.mark.filterwarnings("error::fedpriv.errors.InputWarning")
def test_a_total_shows_when_runs_had_different_test_data(images, drawings, parquet, tmp_path):
    images |= {"ledger": tmp_path / "shared.jsonl", "rounds": 1, "users_per_round": 2}
    fedpriv.simulate(**images)
    same_users = parquet(drawings(range(24, 19, -1)))
    again = fedpriv.simulate(**images | {"test_data": same_users})
    assert "held_out" not in again.summary["ledger_caveats"]
    with pytest.warns(InputWarning, match="had other test data"):
        fedpriv.simulate(**images | {"data": images["test_data"], "test_data": images["data"]})
    assert "each run's test data" in fedpriv.Ledger(images["ledger"]).caveats()["held_out"]


def test_a_later_run_says_what_it_could_not_check(images, drawings, parquet, tmp_path):
    def in_memory(writers):
        return images | {"data": datasets.Dataset.from_dict(drawings(writers)), "rounds": 1}

    first = tmp_path / "first"
    fedpriv.simulate(**in_memory(range(20)), out=first)
    same_test = fedpriv.simulate(**in_memory(range(40, 60)), init=first)
    assert same_test.summary["caveats"] == ["counted", "imported"]
    swapped = in_memory(range(20, 40)) | {"test_data": parquet(drawings([3]))}
    with pytest.warns(InputWarning, match="cannot be read|had other test data"):
        run = fedpriv.simulate(**swapped, init=first)
    assert run.summary["caveats"] == ["held_out", "counted", "unnamed_test", "imported"]


def test_a_copy_of_a_hub_repository_is_training_and_test_data(images, drawings, parquet, tmp_path):
    (tmp_path / "copy/data").mkdir(parents=True)
    for split, writers in {"train": range(4), "test": [4, 5], "validation": [6]}.items():
        parquet(drawings(writers), f"copy/data/{split}-00000-of-00001.parquet")
    settings = without(images, "test_data") | {"data": tmp_path / "copy"}
    for changes in ({}, {"test_split": "test"}):
        task = opened(settings | changes)[1].private_task()
        assert (len(task.data), len(task.held_out.users)) == (4, 2)


def test_declared_classes_keep_the_datas_names_out_of_the_model(images, drawings, parquet):
    for classes, kept in ((3, "0 1 2"), (["third", "top", "second"], "third top second")):
        run, _ = opened(images | {"classes": classes})
        assert run.manifest.model_facts["classes"] == kept.split()
    reordered = parquet(drawings([30]), names=["second", "top", "third"])
    with pytest.raises(InputError, match="same numbers to different ClassLabel names"):
        opened(images | {"classes": 3, "test_data": reordered})


def test_leafs_own_split_voids_the_guarantee_by_name(images, cli, tmp_path):
    rng = np.random.default_rng(0)
    for part in ("train", "test"):
        users = {f"f{n}": {"x": rng.random((2, 16)).tolist(), "y": [0, 1]} for n in range(12)}
        (tmp_path / "leaf" / part).mkdir(parents=True)
        (tmp_path / "leaf" / part / "all.json").write_text(json.dumps({"user_data": users}))
    settings = without(images, "test_data") | {"data": tmp_path / "leaf"}
    with pytest.raises(InputError, match="12 of the 12"):
        opened(settings)
    assert opened(settings | {"noise_multiplier": 0})[1].private_task().user_size(0) == 2
    capped = {"ledger": tmp_path / "shared.jsonl", "ledger_cap": 50, "delta": 1e-3}
    with pytest.warns(InputWarning, match="no longer hold"):
        run = fedpriv.simulate(**settings, **capped, allow_test_overlap=True, out=tmp_path / "run")
    assert (run.summary["private"], run.summary["ledger_cap_holds"]) == (False, False)
    assert "VOID" in cli("statement", "run")[1]
    assert "VOID" in cli("simulate", "--resume", "--out=run")[1].splitlines()[1]


def test_a_run_resumes_on_the_same_partition(images, crash_before_round, tmp_path):
    images |= {"partition": "dirichlet:0.5", "partitions": 15, "noise_multiplier": 0, "seed": 1}
    images |= {"users_per_round": 15}
    whole = fedpriv.simulate(**images)
    assert crash_before_round(2, lambda: fedpriv.simulate(**images, out=tmp_path / "run"))
    resumed = fedpriv.simulate(out=tmp_path / "run", resume=True, workers=0)
    assert resumed.metrics == pytest.approx(whole.metrics)


def test_a_later_run_keeps_the_classes_and_never_scores_on_earlier_users(
    images, drawings, parquet, tmp_path
):
    fedpriv.simulate(**images, out=tmp_path / "first")
    later = images | {"init": tmp_path / "first", "data": parquet(drawings(range(40, 60)))}
    assert opened(later)[0].manifest.model_facts["classes"] == ["top", "second", "third"]
    with pytest.raises(InputError, match="in a run that this one builds on"):
        opened(later | {"test_data": parquet(drawings([3]), "old.parquet")})


def test_a_dataset_is_scored_on_its_other_split(images, drawings, tmp_path):
    parts = {"train": range(20), "test": range(20, 23)}
    splits = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict(drawings(writers)) for name, writers in parts.items()}
    )
    splits.save_to_disk(tmp_path / "saved")
    saved = str(tmp_path / "saved")
    task = opened(images | {"data": saved, "test_data": saved})[1].private_task()
    assert (len(task.data), len(task.held_out.users)) == (20, 3)
    run = fedpriv.simulate(**without(images, "test_data") | {"data": splits}, test_split="test")
    assert run.summary["users"] == 20
    with pytest.raises(InputError, match="the same file or split"):
        opened(images | {"data": saved, "test_data": saved, "test_split": "train"})


def test_an_earlier_releases_run_does_not_use_the_new_settings():
    manifest = Manifest(settings={"held_out": 0.1}, own_task=False, unused_settings=["model"])
    assert [manifest.uses(name) for name in ("held_out", "pixel_mean")] == [True, False]


def device(tmp_path, path, user=None):
    cache = tmp_path / "cache"
    return LocalData(OwnData(paths=[Path(path)], options=ReadOptions(), user=user, cache=cache))


def test_a_device_builds_the_described_model_for_its_own_data(images, characters, tmp_path):
    (tmp_path / "notes.txt").write_text("one\ntwo")
    painter, writer = (
        device(tmp_path, images["data"], "w3"),
        device(tmp_path, tmp_path / "notes.txt"),
    )
    for_images = opened(without(images, "data"), on_devices=True)[1].describe_for_devices()
    assert painter.sizes(for_images) == [3 * 36, 3]
    assert painter(for_images, NO_HOOKS).examples(0) == 6
    assert writer(opened(characters)[1].describe_for_devices(), NO_HOOKS).examples(0) == 7
    with pytest.raises(InputError, match="learns from images"):
        writer.sizes(for_images)
    with pytest.raises(InputError, match="choose one of logistic"):
        painter.sizes(for_images.replace("logistic", "torch.nn:Linear"))
    with pytest.raises(InputError, match="has 20 authors"):
        device(tmp_path, images["data"])


def test_the_server_does_not_score_on_an_enrolled_user(images):
    data = opened(without(images, "data"), on_devices=True)[1]
    with pytest.raises(InputError, match="also train on devices: 1 of the 5"):
        data.check_devices(data.scored_ids.exact[:1])


def test_flowers_nodes_find_the_same_users(images):
    run, data = opened(images | {"partition": "iid", "partitions": 9, "held_out": 0.3})
    description = json.loads(json.dumps(data.describe_for_nodes()))
    again = family_of(run.manifest).task_on_node(description, run.settings)
    assert torch.equal(again.user_data(2)[0], data.private_task().user_data(2)[0])


@pytest.mark.slow
def test_the_manuals_examples(cli, corpus, tmp_path):
    page = (Path(__file__).parents[2] / "docs/classification.md").read_text("utf-8")
    (tmp_path / "messages.jsonl").write_bytes(corpus.read_bytes())
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines():
        arguments = shlex.split(line, comments=True)[1:]
        if arguments[0] == "simulate":
            arguments += ["--workers=0", "--rounds=2", "--accountant=rdp"]
        status, _, error = cli(*arguments)
        assert status == 0, error
    assert RunFolder("runs/bars").summary.exists()
