"""A new mechanism or task family needs its file and its entry in a registry, and nothing else."""

import ast
import html
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fedpriv
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.privacy.poisson import PoissonSampling
from fedpriv.privacy.registry import MECHANISMS
from fedpriv.runs.tasks.public_users import TaskUsers
from fedpriv.runs.tasks.registry import FAMILIES
from tests.extending.toy_family import SignData, Signs
from tests.extending.toy_mechanism import Resting

SOURCE = Path(fedpriv.__file__).parent
RUN = "--preset=signs --workers=0 --delta=1e-3 --quiet --out=run"


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(MECHANISMS, Resting.name, Resting)
    FAMILIES.append(Signs())
    yield
    FAMILIES.pop()


@pytest.fixture
def command(cli):
    """Run a command that must succeed, and return its JSON, or its text in one line."""

    def run(line):
        status, out, err = cli(*line.split())
        assert status == 0, err
        return json.loads(out) if "--json" in line else " ".join(out.split())

    return run


def test_plan_and_simulate_agree_with_the_new_mechanisms_own_cost(command):
    given = "--mechanism=resting --epsilon=6 --delta=1e-3"
    planning = f"plan --users=20 --users-per-round=10 --rounds=4 {given}"
    planned, summary = command(f"{planning} --json"), command(f"simulate {RUN} {given} --json")
    four_gaussians = gaussian_epsilon(4**0.5 / planned["noise_multiplier"], 1e-3)
    assert (planned["epsilon"], summary["epsilon"]) == pytest.approx([four_gaussians] * 2)
    assert planned["neighbours"] == summary["neighbours"] == "zero_out"
    assert (summary["mechanism"], summary["places"]) == ("resting", 10)
    assert "Resting cohorts: 10 places a round" in command(planning)


@pytest.mark.parametrize("mechanism", ["poisson", "ftrl", "resting"])
def test_a_resumed_run_ends_with_the_model_of_an_unbroken_one(
    command, crash_before_round, mechanism
):
    line = f"simulate {RUN} --mechanism={mechanism} --noise-multiplier=1 --seed=0 --json"
    whole = command(f"{line} --out=whole")
    assert crash_before_round(3, lambda: command(line))
    resumed = command("simulate --resume --workers=0 --out=run --json")
    assert resumed | {"out": "", "run_id": ""} == whole | {"out": "", "run_id": ""}
    first, second = (Path(out, "model.safetensors").read_bytes() for out in ("whole", "run"))
    assert first == second


def test_the_statement_and_the_report_speak_of_both_in_their_own_words(command):
    closing = command(f"simulate {RUN} --mechanism=resting --noise-multiplier=0.5")
    assert re.search(r"Scores right signs \d+\.\d%", closing)
    assert "Resting cohorts: 10 places a round" in closing
    command("report run")
    page = html.unescape(Path("run/report.html").read_text("utf-8"))
    assert "Share of right signs" in page
    assert "vocabulary_size" not in page
    for text in (command("statement run"), page):
        assert "4 × a round: Resting cohorts with 10 places a round" in text
        assert "Under Resting cohorts, ε protects" in text
        assert "Who rests depends on nobody's data." in text
        assert "sampling rate" not in text
        assert "DP-FTRL" not in text
    assert command("statement run --json")["releases"][0]["scope"]["held_out"] == 0


def test_a_ledger_of_the_new_mechanism_gets_no_epsilon_where_that_is_unknown(command, monkeypatch):
    command(f"simulate {RUN} --mechanism=resting --noise-multiplier=1")
    monkeypatch.delitem(MECHANISMS, Resting.name)
    with pytest.raises(fedpriv.InputError, match="mechanism is 'resting'"):
        fedpriv.Ledger("run/ledger.jsonl")


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--held-out=0.3", "leave it out with the classifier of signs"),
        ("--min-separation=2", "needs --mechanism ftrl"),
        ("--schedule=2:clip_norm=1", "resting does not work with --schedule"),
    ],
)
def test_settings_that_they_would_ignore_or_misprice_are_refused(cli, flag, cause):
    status, _, err = cli("simulate", *RUN.split(), "--mechanism=resting", flag)
    assert (status, cause in " ".join(err.split())) == (2, True)


def test_no_other_family_goes_on_from_its_run(cli, command):
    command(f"simulate {RUN} --noise-multiplier=1")
    status, _, err = cli("simulate", "--init=run")
    assert (status, "set --preset to signs" in err) == (2, True)
    assert (
        command(f"simulate {RUN} --noise-multiplier=1 --init=run --out=more --json")["rounds"] == 4
    )


def test_only_the_registries_test_which_mechanism_or_family_a_run_has():
    found = set()
    for path in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            is_name_test = isinstance(node, ast.Compare) and re.search(
                r"mechanism\W* [!=]= '|== 'ftrl'|\.(preset|model|task) is (not )?None",
                ast.unparse(node),
            )
            is_family_test = isinstance(node, ast.Attribute) and node.attr == "own_task"
            if is_name_test or is_family_test:
                found.add(path.relative_to(SOURCE).as_posix())
    # The manifest reads the first format, and the family of own Tasks knows its own setting.
    # `Inputs` says whether a caller gave a Task object, which the registry needs to be told.
    tasks = {f"runs/tasks/{name}.py" for name in ("registry", "own_task", "family")}
    assert found == {"runs/store/manifest.py", *tasks}


def test_a_mechanism_that_makes_no_claim_gets_no_epsilon_against_known_cohorts(command):
    command(f"simulate {RUN} --mechanism=resting --noise-multiplier=1 --ledger=all.jsonl")
    statement = command("statement run --json")
    assert statement["known_cohorts_epsilon"] is None
    assert "Who was sampled in each round stays secret." in statement["assumptions"]
    assert Resting.assumptions[0] in statement["shared_ledger"]["notes"]


def test_an_unknown_relation_is_refused():
    with pytest.raises(TypeError, match="relation"):
        type("Misspelt", (Resting,), {"neighbours": "zero-out"})


class Twice(Resting):
    def choose_cohort(self, *_):
        return np.array([3, 3])


class Disguised(PoissonSampling):
    name = "disguised"


@pytest.mark.parametrize(("kind", "fault"), [(Twice, "distinct"), (Disguised, "its own costs")])
def test_a_faulty_mechanism_releases_nothing(regression, monkeypatch, kind, fault):
    monkeypatch.setitem(MECHANISMS, kind.name, kind)
    with pytest.raises(RuntimeError, match=fault):
        fedpriv.simulate(regression(), mechanism=kind.name, noise_multiplier=1, workers=0)


def test_a_family_without_private_ids_does_not_claim_to_have_checked_them(command, monkeypatch):
    def public_users(data):
        task = data.private_task()
        return replace(TaskUsers.of(task, task.data), named=True)

    monkeypatch.setattr(SignData, "public_users", public_users)
    summary = command(f"simulate {RUN} --noise-multiplier=1 --public-rounds=1 --json")
    assert "unnamed_public" in summary["caveats"]
