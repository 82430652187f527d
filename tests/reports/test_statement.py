import json
import math
import re
from pathlib import Path

import pytest
from scipy.stats import norm

import fedpriv
from fedpriv.accounting.accountants import account
from fedpriv.accounting.detection import detection_rate
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.accounting.known_cohorts import known_cohorts_epsilon

DOCS = Path(__file__).parents[2] / "docs"
RUN = {"rounds": 4, "users_per_round": 10, "accountant": "rdp", "workers": 0, "delta": 1e-5}


def test_epsilon_against_someone_who_knows_the_cohorts():
    rate = 5000 / 763_430
    assert known_cohorts_epsilon({(rate, 1.0): 5000}, 1e-9) == pytest.approx(62.3, abs=0.05)
    split = {(rate, 1.0): 2500, (rate, 1.0 + 1e-9): 2500}
    assert 62.25 < known_cohorts_epsilon(split, 1e-9) < 62.5
    assert known_cohorts_epsilon({(1, 2.0): 4}, 1e-5) == pytest.approx(4.37718, abs=1e-4)
    # One round at q = 0.1 is the Gaussian with ten times the delta.
    assert known_cohorts_epsilon({(0.1, 1.0): 1}, 1e-6) == pytest.approx(4.37718, abs=1e-4)
    assert known_cohorts_epsilon({(1, 1.0, 9e-5): 1}, 1e-4) == pytest.approx(4.37718, abs=1e-4)
    assert known_cohorts_epsilon({(0.5, 0.0): 1}, 1e-5) == math.inf
    assert known_cohorts_epsilon({}, 1e-5) == known_cohorts_epsilon({(1e-20, 1.0): 1}, 1e-5) == 0


@pytest.mark.parametrize("mu", [0.1, 1, 2, 4])
def test_the_detection_rate_is_just_above_the_gaussian_mechanisms_own(mu):
    costs = {(1.0, 1 / mu): 1}
    exact = norm.cdf(norm.ppf(0.01) + mu)  # the likelihood-ratio test's, by Neyman and Pearson
    assert exact <= detection_rate(costs, account(costs, 1e-6)) < exact * 1.01


def test_the_detection_rate_of_one_sampled_round_is_that_of_its_best_test():
    costs = {(0.3, 0.5): 1}
    exact = 0.7 * 0.01 + 0.3 * norm.cdf(norm.ppf(0.01) + 2)
    assert exact <= detection_rate(costs, account(costs, 1e-6)) < exact * 1.02


@pytest.fixture
def statement(cli):
    def read(folder):
        status, out, _ = cli("statement", folder, "--json")
        assert status == 0
        return json.loads(out)

    return read


def test_it_lists_every_release_and_the_documented_example_agrees(
    cli, statement, tiny, tmp_path, capsys, monkeypatch
):
    private = {"vocabulary": "private", "vocabulary_epsilon": 30, "ledger": tmp_path / "all"}
    fedpriv.simulate(**tiny, **private, mechanism="ftrl", out=tmp_path / "parent")
    late = {"schedule": "3:noise_multiplier=2", "init": tmp_path / "parent", "seed": 0}
    run = fedpriv.simulate(**tiny, **late, out=tmp_path / "runs/mine")
    facts = statement(run.out)
    assert (facts["epsilon"], facts["delta"], facts["seeded"]) == (run.epsilon, run.delta, True)
    listed = [(one["mechanism"], one["count"], one["imported"]) for one in facts["releases"]]
    assert listed == [("set-union", 1, True), ("ftrl", 4, True), *[("poisson", 2, False)] * 2]
    assert "replaced by zeros" in facts["neighbours"]
    assert statement("parent")["shared_ledger"]["releases"] == 5
    text = " ".join(cli("statement", run.out)[1].split())
    assert all(part in text for part in ("SEEDED", "2 × a round", "set union", "Not covered"))
    cli("report", run.out)
    assert "a vocabulary by set union" in (run.out / "report.html").read_text("utf-8")

    example = re.search(r"```python\n(.*?)```", (DOCS / "ledger.md").read_text(), re.DOTALL)[1]
    assert len(example.splitlines()) <= 10
    exec(example, {})
    assert float(capsys.readouterr().out) == pytest.approx(run.epsilon, rel=1e-6)


def test_it_believes_the_ledger_rather_than_the_configuration(cli, statement, regression, tmp_path):
    run = fedpriv.simulate(regression(), **RUN, noise_multiplier=1, out=tmp_path / "run")
    for name in ("run.json", "summary.json"):
        text = (run.out / name).read_text()
        (run.out / name).write_text(
            text.replace('"noise_multiplier": 1.0', '"noise_multiplier": 9.0')
        )
    facts = statement("run")
    assert (facts["epsilon"], facts["releases"][0]["noise_multiplier"]) == (run.epsilon, 1)
    assert run.ledger.epsilon(1e-5) < facts["known_cohorts_epsilon"] < gaussian_epsilon(2, 1e-5)
    assert f"detect at most {math.ceil(1000 * facts['detection_rate']) / 10:g}%" in facts["summary"]
    (run.out / "metrics.jsonl").unlink()
    lines = (run.out / "ledger.jsonl").read_text().splitlines(keepends=True)
    (run.out / "ledger.jsonl").write_text("".join(lines[:-1]))
    assert cli("statement", "run")[0] == 2


def test_its_paragraph_has_the_data_and_the_trust_model(cli, statement, tiny, tmp_path):
    run = fedpriv.simulate(**tiny, out=tmp_path / "run")
    facts = statement("run")
    assert "up to 320 tokens of text from each of 51 users, from chat.jsonl." in facts["summary"]
    assert "not hold against the machines that ran the simulation" in facts["summary"]
    (run.out / "model.safetensors").write_bytes(b"another model")
    assert statement("run")["summary"].startswith("model.safetensors has been CHANGED")
    assert "not the model that this run trained" in cli("export", "run", "--out=app")[2]


def test_a_run_without_noise_says_so(statement, regression, tmp_path):
    fedpriv.simulate(regression(), **RUN, noise_multiplier=0, out=tmp_path / "run")
    facts = statement("run")
    assert (facts["epsilon"], facts["other_guarantees"]) == (None, [])
    assert "NOT PRIVATE" in facts["summary"]


def test_a_large_delta_is_not_called_strong(statement, regression, tmp_path):
    fedpriv.simulate(regression(), **RUN | {"delta": 0.2}, noise_multiplier=9, out=tmp_path / "run")
    assert "a strong guarantee" not in statement("run")["summary"]
    assert "fully exposed" in statement("run")["summary"]
