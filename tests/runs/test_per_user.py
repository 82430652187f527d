import json

import pytest
import torch
from torch import nn

import fedpriv
from fedpriv.runs.config.settings import Settings
from fedpriv.runs.output.held_out_counts import HeldOutCounts
from fedpriv.runs.output.per_user import measure_users
from fedpriv.training.per_user import HeldOutUsers


def constant_guess():
    model = nn.Linear(1, 2)
    nn.utils.vector_to_parameters(torch.tensor([0.0, 0.0, 1.0, 0.0]), model.parameters())
    return model  # which answers 0


def task_with_labels(*users):
    data = [(torch.zeros(len(labels), 1), torch.tensor(labels)) for labels in users]
    task = fedpriv.Task(
        constant_guess, data, lambda net, b: nn.functional.cross_entropy(net(b[0]), b[1])
    )
    task.held_out = HeldOutUsers(
        data, lambda net, b: (int((net(b[0]).argmax(1) == b[1]).sum()), len(b[1]))
    )
    return task


def test_percentiles_count_each_user_once_whatever_their_size():
    task = task_with_labels([1] * 200, [0, 1], [0], [])
    found = measure_users(task, constant_guess(), Settings.from_flat({}))
    assert (found["users"], found["p10"], found["median"], found["p90"]) == (3, 0.1, 0.5, 0.9)
    assert found["accuracy"] == 2 / 203


def test_counts_tell_other_users_from_other_results():
    def test_set(counts, keys):
        return HeldOutCounts.of(counts, keys).test_set

    assert test_set([(1, 4), (2, 5)], [7, 8]) == test_set([(0, 4), (5, 5)], [7, 8])
    assert test_set([(1, 4), (2, 5)], [7, 8]) != test_set([(1, 4), (2, 5)], [7, 9])
    assert test_set([(1, 4), (2, 5)], [7, 8]) != test_set([(1, 4), (2, 6)], [7, 8])


def test_each_user_personalises_a_copy_of_their_own_without_clipping_or_transform():
    task, model = task_with_labels([1] * 6, [0] * 2, [1] * 4, [0]), constant_guess()
    given = {"personalize_epochs": 2, "personalize_lr": 5, "clip_norm": 1e-3}
    found = measure_users(
        task, model, Settings.from_flat(given | {"update_transform": torch.zeros_like})
    )
    assert found["before_personalizing"]["accuracy"] == 1 / 6
    assert found["after_personalizing"]["accuracy"] == 1
    assert model.bias.tolist() == [1, 0]


def test_personalising_is_scored_on_other_examples_than_it_trains_on():
    given = {"personalize_epochs": 5, "personalize_lr": 5}
    found = measure_users(task_with_labels([0, 1]), constant_guess(), Settings.from_flat(given))
    assert found["after_personalizing"]["accuracy"] == 0


def test_a_text_run_reports_its_users_and_personalising_costs_nothing(cli, tiny, flags, tmp_path):
    plain = fedpriv.simulate(**tiny, seed=0)
    command = ["simulate", *flags(tiny), "--seed=0", "--personalize-epochs=1", "--out=run"]
    summary = json.loads(cli(*command, "--json")[1])
    assert summary["per_user"]["accuracy"] == pytest.approx(summary["top1"])
    assert (summary["epsilon"], summary["top1"]) == (plain.epsilon, plain.metrics["top1"])
    assert (tmp_path / "run/per_user.png").read_bytes().startswith(b"\x89PNG")
    counts = HeldOutCounts.read(tmp_path / "run")
    assert sum(counts.right) / sum(counts.total) == pytest.approx(summary["top1"])
    assert len(counts.total) == summary["per_user"]["users"]
    cli("report", "run")
    page = (tmp_path / "run/report.html").read_text()
    assert f"{summary['metrics']['after_personalizing']:.2%}" in page
    assert 'alt="Accuracy for each held-out user"' in page


def test_personalising_without_held_out_users_is_refused_before_any_charge(tiny, tmp_path):
    with pytest.raises(fedpriv.InputError, match="needs users to score on"):
        fedpriv.simulate(**tiny, held_out=0, personalize_epochs=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
