import itertools
import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedpriv
from fedpriv.data.holdout import user_key
from fedpriv.nextword import task as nextword_task
from fedpriv.nextword.kernel import runs_bfloat16

OWN = {"rounds": 3, "users_per_round": 10, "noise_multiplier": 1, "accountant": "rdp", "workers": 0}
CALLS = itertools.count(1)


IDENTITY = ("run_id", "model_sha256")


def anonymous(summary):
    return {key: value for key, value in summary.items() if key not in IDENTITY}


def weights(run):
    return torch.cat([parameter.detach().flatten() for parameter in run.model.parameters()])


def test_an_own_task_learns_within_its_budget_and_writes_nothing(regression, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = regression(users=400, evaluate=lambda net: {"first": net.weight[0, 0].item()})
    run = fedpriv.simulate(
        task, rounds=30, users_per_round=40, epsilon=4, delta=1e-6, workers=0, seed=0
    )
    assert 3.96 < run.epsilon == run.ledger.epsilon(delta=1e-6) <= 4
    assert run.model.weight[0].tolist() == pytest.approx([1, -2], abs=0.25)
    assert run.history[-1]["first"] == run.metrics["first"] == run.model.weight[0, 0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("algorithm", ["fedavg", "fedsgd"])
def test_the_lstm_learns_context(tiny, algorithm):
    changes = {"rounds": 60, "noise_multiplier": 0, "algorithm": algorithm, "seed": 0}
    run = fedpriv.simulate(**tiny | changes)
    assert run.metrics["top1"] > 3 * run.metrics["baseline_top1"]
    assert run.epsilon == math.inf
    assert "NOT PRIVATE" in run.summary["notes"][0]


@pytest.mark.parametrize("changes", [{}, {"clipping": "per-layer"}, {"algorithm": "fedsgd"}])
def test_the_kernel_and_pytorch_train_the_same_model(tiny, changes, monkeypatch):
    settings = tiny | changes | {"seed": 1, "batch_size": 2, "weight_cap": 50}
    fast = fedpriv.simulate(**settings)
    monkeypatch.setattr(nextword_task, "available_builds", list)
    plain = fedpriv.simulate(**settings)
    assert torch.allclose(weights(fast), weights(plain), atol=1e-4)
    assert plain.summary["backend"] == "pytorch"
    assert any("PyTorch path" in note for note in plain.summary["notes"])


@pytest.mark.skipif(not runs_bfloat16(), reason="needs AVX-512 BF16")
def test_bfloat16_is_opt_in_and_changes_only_rounding(tiny):
    settings = tiny | {"seed": 1, "server_optimizer": "plain"}
    exact, rounded = (fedpriv.simulate(**settings, backend=name) for name in ("auto", "bfloat16"))
    assert exact.summary["backend"] != rounded.summary["backend"] == "native-bfloat16"
    assert rounded.epsilon == exact.epsilon
    assert 0 < (weights(rounded) - weights(exact)).abs().max() < 1e-2


def test_the_paper_preset_is_the_papers_model(tiny):
    changes = {"min_tokens": 1, "rounds": 1, "users_per_round": 2, "eval_tokens": 10}
    run = fedpriv.simulate(
        preset="paper", data=tiny["data"], workers=0, accountant="rdp", **changes
    )
    assert run.model.embedding.shape == (10_003, 96)
    assert torch.allclose(run.model.embedding.norm(dim=1), torch.ones(10_003))
    facts = [run.summary[name] for name in ("parameters", "clip_norm", "noise_multiplier", "delta")]
    assert facts == [1_347_456, 15, 1, 1e-9]


def test_a_seed_repeats_a_run_and_is_disclosed_while_a_model_seed_repeats_nothing(regression):
    def run(**seed):
        torch.manual_seed(0)
        return fedpriv.simulate(regression(), **OWN, **seed)

    assert torch.equal(weights(run(seed=5)), weights(run(seed=5)))
    assert not torch.any(weights(run()) == weights(run()))
    assert [run(**seed).summary["seeded"] for seed in ({}, {"seed": 0})] == [False, True]


def test_with_declared_constants_one_user_changes_neither_divisor_nor_noise(regression):
    data = dict(enumerate(regression().data))
    giant = (torch.ones(8000, 2), torch.full((8000, 1), 1e3))
    settings = OWN | {"users": 20, "users_per_round": 20, "total_weight": 20, "weight_cap": 8}
    settings |= {"rounds": 1, "seed": 0, "batch_size": 500}
    without = fedpriv.simulate(regression(data=data), **settings)
    with_giant = fedpriv.simulate(regression(data={"giant": giant} | data), **settings)
    assert anonymous(without.summary) == anonymous(with_giant.summary)
    assert 0.049 < (weights(with_giant) - weights(without)).norm() <= 1 / 20
    assert not any("assumed public" in note for note in without.summary["notes"])


def test_counted_constants_and_tuning_are_disclosed(tiny):
    notes = " ".join(fedpriv.simulate(**tiny, weight_cap=50).summary["notes"])
    for phrase in ("number and total weight", "assumed public", "not protected", "Tuning"):
        assert phrase in notes


def test_a_hypothetical_population_is_refused(tiny):
    with pytest.raises(fedpriv.InputError, match="projects"):
        fedpriv.simulate(**tiny, users=100_000)


def test_held_out_users_never_touch_the_model(tiny, corpus, tmp_path):
    rows = [json.loads(line) for line in corpus.read_text().splitlines()]
    for row in rows:
        if user_key(row["user"]) < 0.15 * 2**64:
            row["text"] = "something else"
    (tmp_path / "other.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first = fedpriv.simulate(**tiny, seed=0)
    second = fedpriv.simulate(**tiny | {"data": tmp_path / "other.jsonl"}, seed=0)
    assert torch.equal(weights(first), weights(second))
    assert first.metrics != second.metrics


def test_no_file_or_line_of_output_depends_on_the_cohorts(regression, tmp_path, capfd):
    def visible(name, data):
        run = fedpriv.simulate(regression(data=data), **OWN, out=tmp_path / name)
        files = {path.name: path for path in (tmp_path / name).iterdir()}
        texts = [files[n].read_text() for n in ("metrics.jsonl", "summary.json", "config.toml")]
        for key in IDENTITY:
            texts = [text.replace(run.summary[key], "") for text in texts]
        releases = [charge.release for charge in fedpriv.Ledger(files["ledger.jsonl"])]
        return sorted(files), [t.replace(name, "") for t in texts], releases, capfd.readouterr()

    healthy = regression().data
    broken = [None, (torch.ones(3, 9), torch.ones(3, 1)), (torch.full((1, 2), math.nan),) * 2]
    assert visible("first-run", healthy) == visible("other-run", healthy[:8] + broken * 4)


def test_diagnostics_go_to_a_file_of_their_own(regression, tmp_path):
    run = fedpriv.simulate(regression(), **OWN, out=tmp_path, diagnostics=True)
    lines = (tmp_path / "nonprivate_diagnostics.jsonl").read_text().splitlines()
    assert all("nonprivate_cohort" in line for line in lines)
    assert len(lines) == 3
    assert "nonprivate" not in (tmp_path / "metrics.jsonl").read_text()
    assert any("NOT PRIVATE" in note for note in run.summary["notes"])


def test_a_run_that_starts_from_another_carries_its_releases(tiny, tmp_path):
    parent = fedpriv.simulate(**tiny, out=tmp_path / "a", seed=0)
    child = tiny | {"noise_multiplier": None, "epsilon": 5, "server_lr": 1e-9}
    run = fedpriv.simulate(**child, init=tmp_path / "a", out=tmp_path / "b")
    assert torch.allclose(weights(run), weights(parent), atol=1e-6)
    assert (len(run.ledger), run.summary["charged_rounds"], run.summary["seeded"]) == (8, 4, True)
    assert parent.epsilon < 4.95 < run.epsilon <= 5
    assert len(fedpriv.simulate(**tiny, init=tmp_path / "b").ledger) == 12
    with pytest.raises(fedpriv.InputError, match="out of reach"):
        fedpriv.simulate(**child, init=tmp_path / "b")
    with pytest.raises(fedpriv.InputError, match="user_column"):
        fedpriv.simulate(**tiny, init=tmp_path / "a", user_column="other")
    declared = fedpriv.simulate(**tiny, init=tmp_path / "a", users=50)
    assert any("assumed public" in note for note in declared.summary["notes"])


def test_a_factory_that_returns_one_object_passes_nothing_to_the_next_run(regression):
    net = nn.Linear(2, 1)
    before = net.weight.clone()
    fedpriv.simulate(regression(model=lambda: net), **OWN)
    assert torch.equal(net.weight, before)


def test_a_runs_configuration_repeats_it_with_the_same_disclosures(regression, tmp_path):
    first = fedpriv.simulate(regression(), **OWN, out=tmp_path)
    again = fedpriv.simulate(regression(), config=tmp_path / "config.toml", workers=0)
    assert anonymous(again.summary) == anonymous(first.summary) | {"out": None}


def test_the_saved_model_loads_into_the_users_class(regression, tmp_path):
    run = fedpriv.simulate(regression(), **OWN, out=tmp_path)
    model = nn.Linear(2, 1)
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(model.weight, run.model.weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda net, batch: net(batch)}, "fails for every user"),
        ({"loss": lambda net, batch: net(batch[0]).sum() * math.nan}, "not finite"),
        ({"loss": lambda net, batch: net(batch[0]).sum() * next(CALLS)}, "carries over"),
        ({"evaluate": lambda net: 0.5}, "named numbers"),
        ({"evaluate": lambda net: {"epsilon": 0.0}}, "rename"),
        ({"data": [None] * 20}, "No user has any example"),
        ({"model": lambda: nn.Linear(2, 1).requires_grad_(False)}, "no trainable"),
    ],
)
def test_a_broken_task_is_refused_before_anything_is_spent(regression, tmp_path, changes, message):
    with pytest.raises(fedpriv.InputError, match=message):
        fedpriv.simulate(regression(**changes), **OWN, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
