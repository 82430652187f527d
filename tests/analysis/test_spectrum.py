"""Singular values and bases with known answers, and what a basis costs."""

import json
import math
import tracemalloc

import numpy as np
import pytest

import fedpriv
from fedpriv.analysis import singular

RUN = {"rounds": 1, "users_per_round": 20, "workers": 0, "accountant": "rdp", "client_lr": 1}
# Whatever the model, public users move the first two weights, and private ones the first three.
TASK = """
import torch, fedpriv

def model():
    net = torch.nn.Linear(2000, 1, bias=False)
    torch.nn.init.zeros_(net.weight)
    return net

task = fedpriv.Task(
    model,
    {f"private{n}": torch.tensor([[0.1, 0.2, 0.3]]) for n in range(20)},
    lambda net, batch: -(batch @ net.weight[0, :3]).mean(),
    public={n: torch.tensor([[0.6, 0.3 * (-1) ** n, 0]]) for n in range(8)},
)
"""


@pytest.fixture
def pulling(cli, tmp_path):
    """Return functions that train the task, and that analyse a noised run of it."""
    name = f"pulling_{abs(hash(tmp_path))}"
    (tmp_path / f"{name}.py").write_text(TASK)

    def train(**settings):
        return fedpriv.simulate(f"{tmp_path / name}.py:task", **RUN, public_rounds=0, **settings)

    def analyze(*flags):
        sizes = ("--updates=20", "--users-per-round=1", "--workers=0", "--seed=0")
        status, out, error = cli("analyze", "spectrum", "run", *sizes, "--json", *flags)
        assert status == 0, error
        return json.loads(out)

    train(noise_multiplier=1, out=tmp_path / "run")
    return train, analyze


def weights(run):
    return run.model.weight.detach().numpy()[0]


def test_a_known_power_law_is_recovered_from_disk_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(singular, "_VALUES_AT_ONCE", 1)
    rng, truth = np.random.default_rng(0), 7 * np.arange(1, 61) ** -0.6
    left, right = (np.linalg.qr(rng.normal(size=(rows, 60))).Q for rows in (60, 40_000))
    updates = np.memmap(tmp_path / "updates", np.float32, "w+", shape=(60, 40_000))
    updates[:] = left * truth @ right.T
    directions = np.empty((3, 40_000), np.float32)
    tracemalloc.start()
    values, vectors = singular.top_components(updates, 20)
    singular.write_directions(updates, values, vectors, directions)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert values == pytest.approx(truth[:20], rel=1e-5)
    assert abs(directions @ right[:, :3]) == pytest.approx(np.eye(3), abs=1e-4)
    fit = {"slope": -0.6, "intercept": math.log(7), "r_squared": 1}
    assert singular.fit_power_law(values) == pytest.approx(fit, rel=1e-4)
    assert peak < updates.nbytes / 5


def test_the_spectrum_is_that_of_the_public_updates_before_any_noise(pulling, tmp_path):
    facts = pulling[1]("--round=0", "--out=basis")
    assert len(facts["singular_values"]) == facts["rank"] == 2
    assert np.sum(np.square(facts["singular_values"])) == pytest.approx(20 * (0.36 + 0.09))
    assert facts["slope"] == pytest.approx(math.log2(np.divide(*facts["singular_values"][::-1])))
    assert (tmp_path / "basis/spectrum.png").read_bytes().startswith(b"\x89PNG")
    assert not list((tmp_path / "basis").glob("*.partial"))


def test_a_projection_keeps_the_span_and_all_or_none_of_the_other_noise(pulling):
    train, analyze = pulling
    basis = analyze("--round=0")["out"]
    assert weights(train(basis=basis, noise_multiplier=0))[:3] == pytest.approx([0.1, 0.2, 0])
    noised = {"noise_multiplier": 0.2, "seed": 0}
    plain, projected = train(**noised), train(basis=basis, **noised)
    full = train(basis=basis, basis_noise="full", **noised)
    assert plain.epsilon == projected.epsilon == full.epsilon
    assert weights(projected)[:2] == pytest.approx(weights(plain)[:2], rel=1e-5)
    assert weights(full)[:2] == pytest.approx(weights(plain)[:2], rel=1e-5)
    assert not weights(projected)[2:].any()
    assert weights(full)[2:].std() == pytest.approx(0.01, rel=0.08)
    assert abs(weights(full)[2]) < 0.05


def test_a_basis_found_at_a_private_model_brings_its_charges(pulling):
    train, analyze = pulling
    assert len(train(basis=analyze()["out"], noise_multiplier=1).ledger) == 2


def test_a_basis_from_private_users_voids_the_guarantee_for_good(pulling, cli, tmp_path):
    train, analyze = pulling
    basis = analyze("--round=0", "--nonprivate")["out"]
    run = train(basis=basis, noise_multiplier=1, out=tmp_path / "voided")
    assert run.epsilon == train(init=run.out, noise_multiplier=1).epsilon == math.inf
    assert "a basis from private users' updates" in " ".join(cli("statement", run.out)[1].split())
    with pytest.raises(fedpriv.InputError, match="`basis` is NOT PRIVATE"):
        train(basis=basis, epsilon=8, ledger=tmp_path / "shared.jsonl")
    assert len(fedpriv.Ledger(tmp_path / "shared.jsonl")) == 0


@pytest.mark.parametrize("lost", ["ledger.jsonl", "basis.npy", "basis.json", "public_users.npy"])
def test_a_basis_that_has_lost_a_file_is_refused(pulling, tmp_path, lost):
    train, analyze = pulling
    analyze("--out=basis")
    (tmp_path / "basis" / lost).write_bytes(b"")
    with pytest.raises(fedpriv.InputError, match=lost):
        train(basis="basis", noise_multiplier=1)


def test_a_basis_remembers_its_model_and_its_public_users(cli, flags, tiny, tmp_path):
    (tmp_path / "public.csv").write_text("user,text\nann,go home\nuser7,thank you\n")
    model = {name: tiny[name] for name in ("vocabulary_size", "embedding_size", "state_size")}
    options = ("--workers=0", "--data=public.csv")
    assert cli("pretrain", *flags(model), *options, "--rounds=1", "--out=first")[0] == 0
    assert cli("analyze", "spectrum", "first", *options, "--updates=4", "--out=basis")[0] == 0
    with pytest.raises(fedpriv.InputError, match="both the public and the private"):
        fedpriv.simulate(**tiny, basis="basis")
    with pytest.raises(fedpriv.InputError, match="another model"):
        fedpriv.simulate(**tiny | {"state_size": 8}, basis="basis")
