import json
import subprocess
import sys
from pathlib import Path

import click
import pandas
import pytest
import typer

import fedpriv
from fedpriv.cli.main import app
from fedpriv.runs.engine.private_rounds import PrivateRounds

HEADLINE = ["--users=763430", "--users-per-round=5000", "--rounds=5000", "--delta=1e-9"]


def test_plan_prints_the_papers_headline(cli):
    status, out, _ = cli("plan", *HEADLINE, "--noise-multiplier=1", "--accountant=moments")
    assert status == 0
    assert "ε = 4.634 at δ = 1e-09 (moments)" in out


def test_an_infinite_epsilon_is_null_in_json(cli):
    assert json.loads(cli("plan", *HEADLINE, "--noise-multiplier=0", "--json")[1]) == {
        "users": 763430,
        "users_per_round": 5000,
        "noise_multiplier": 0,
        "rounds": 5000,
        "epsilon": None,
        "delta": 1e-9,
        "accountant": "rdp",
        "mechanism": "poisson",
        "bands": None,
        "min_separation": None,
        "max_participations": None,
        "private": False,
        "neighbours": "add_or_remove",
        "at_limit": False,
        "helper": False,
        "outsiders_epsilon": None,
    }


def test_whole_numbers_may_have_an_exponent(cli, tiny, flags):
    others = ["--users-per-round=1e4", "--rounds=2.5e3", "--noise-multiplier=1", "--accountant=rdp"]
    facts = json.loads(cli("plan", "--users=1e10", *others, "--json")[1])
    assert (facts["users"], facts["rounds"]) == (10**10, 2500)
    assert fedpriv.plan(users=1e10, users_per_round=9, rounds=1e1, noise_multiplier=1).rounds == 10
    run = json.loads(cli("simulate", *flags(tiny | {"rounds": "2e0", "users": "5e1"}), "--json")[1])
    assert (run["rounds"], run["users"]) == (2, 50)


@pytest.mark.parametrize("text", ["1.5", "1e-3", "nan", "inf", "1e999999999", "many"])
def test_other_numbers_are_not_rounded_to_whole_ones(cli, text):
    status, _, err = cli("plan", f"--users={text}", *HEADLINE[1:], "--noise-multiplier=1")
    assert (status, "--users" in err, "not a whole number" in err) == (2, True, True)


@pytest.mark.parametrize(
    ("given", "line"),
    [
        ("--users-per-round=1 --noise-multiplier=1000", "at least 100,000,000"),
        ("--rounds=1 --noise-multiplier=1000", "1,000,000  <- all who can"),
        ("--users-per-round=1e4 --noise-multiplier=1", "<- solved"),
    ],
)
def test_the_end_of_the_search_is_not_shown_as_a_solution(cli, given, line):
    command = ["plan", "--users=1e6", "--epsilon=8", "--accountant=rdp", *given.split()]
    out = cli(*command)[1]
    assert (line in out, out.count("<-")) == (True, 1)
    assert json.loads(cli(*command, "--json")[1])["at_limit"] == ("solved" not in line)


def test_plan_names_a_weaker_relation_and_an_epsilon_that_promises_nothing(cli):
    given = ["plan", "--users=1000", "--users-per-round=100", "--rounds=10"]
    assert "not for removing them" in cli(*given, "--epsilon=8", "--mechanism=ftrl")[1]
    assert "not private" in cli(*given, "--noise-multiplier=0.05")[1]
    assert "not private" not in cli(*given, "--noise-multiplier=1")[1]


def test_an_escape_character_in_a_name_never_reaches_the_terminal(cli, tiny, flags, corpus):
    name = "\x1b[2Jclear"
    Path(f"{name}.jsonl").write_bytes(corpus.read_bytes())
    commands = [
        ["simulate", *flags(tiny | {"data": f"{name}.jsonl", "out": name})],
        ["statement", name],
        ["report", name],
        ["data", f"--data={name}.jsonl"],
        ["simulate", f"--data={name}-missing.csv"],
    ]
    outputs = ["".join(cli(*command)[1:]) for command in commands]
    assert not [output for output in outputs if "\x1b[2J" in output]
    assert all("\\x1b[2J" in outputs[place] for place in (0, 1, 2, 4))


@pytest.mark.parametrize("setting", ["data", "public_data", "vocabulary", "epsilon", "algorithm"])
@pytest.mark.parametrize("kind", ["frame", "rows"])
def test_an_error_never_prints_users_rows(setting, kind):
    rows = [{"user": "ann", "text": "my secret"}]
    with pytest.raises(fedpriv.InputError, match=f"`{setting}` is of type") as refusal:
        fedpriv.simulate(**{setting: pandas.DataFrame(rows) if kind == "frame" else rows})
    assert "secret" not in str(refusal.value)
    assert refusal.value.__suppress_context__  # or the traceback would print them


def test_simulate_writes_a_run_that_predicts_and_can_be_repeated(cli, tiny, flags, tmp_path):
    learning = tiny | {"rounds": 60, "noise_multiplier": 0.05, "seed": 0}
    status, out, progress = cli("simulate", *flags(learning), "--out=run", "--json")
    facts = json.loads(out)
    assert status == 0
    assert facts["noise_std"] == pytest.approx(0.05 * facts["clip_norm"] / 15)
    assert facts["sampling_rate"] == 15 / facts["users"]
    assert facts["top1"] <= facts["top3"] <= facts["top5"]
    assert "Round 60/60" in progress
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [line["round"] for line in lines] == list(range(1, 61))
    assert lines[-1]["epsilon"] == facts["epsilon"]
    assert (tmp_path / "run/curves.png").read_bytes().startswith(b"\x89PNG")

    assert json.loads(cli("predict", "run", "I want", "--json")[1])["suggestions"][0] == "to"
    status, out, _ = cli("simulate", "run/config.toml", "--workers=0")
    assert "how are → you" in out
    (again,) = (tmp_path / "runs").iterdir()
    assert (again / "metrics.jsonl").read_text() == (tmp_path / "run/metrics.jsonl").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "--users=10"], "exactly three of --users-per-round"),
        (["simulate", "--roundz=3"], "--rounds"),
        (["simulate", "--rounds=many"], "--rounds"),
        (["simulate", "--clip-norm=-1"], "--clip-norm is -1"),
        (["simulate", "--epsilon=1", "--noise-multiplier=1"], "not both"),
        (["simulate", "--data=absent.csv"], "absent.csv"),
        (["simulate", "--vocabulary=absent.txt"], "--vocabulary"),
        (["simulate", "absent.toml"], "absent.toml"),
        (["simulate", "--resume"], "--out"),
        (["simulate", "--init=."], "not a run folder"),
        (["predict", ".", "hello"], "not a run folder"),
    ],
)
def test_bad_input_gets_one_message_status_2_and_no_run(cli, tmp_path, arguments, message):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.glob("runs/*"))


def test_any_other_failure_gets_status_1(cli, tiny, flags, monkeypatch):
    monkeypatch.setattr(PrivateRounds, "step", lambda *_: 1 / 0)
    status, _, err = cli("simulate", *flags(tiny))
    assert status == 1
    assert "ZeroDivisionError" in err


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        (
            "import fedpriv.cli.main, fedpriv.accounting.pld; fedpriv.plan",
            {"torch", "flwr", "ray"},
        ),
        ("import fedpriv.nextword.task", {"flwr", "ray", "datasets", "dp_accounting", "pydantic"}),
        ("import fedpriv.nextword.kernel, fedpriv.federation.workers.grids", {"torch"}),
    ],
    ids=["planning", "training", "native workers"],
)
def test_heavy_libraries_load_only_where_they_are_needed(code, unwanted, tmp_path):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.check_output(command, text=True, cwd=tmp_path).split()
    assert not unwanted & set(loaded)


def test_data_shows_what_was_read_and_what_the_limits_drop(cli, tmp_path):
    rows = ["author,body", "a,the zzzz", "b,the the the", "b,the the", "c,the", "[deleted],the"]
    (tmp_path / "comments.csv").write_text("\n".join(rows))
    arguments = ["data", "comments.csv", "--min-tokens=2", "--tokens-per-user=3", "--held-out=0"]
    facts = json.loads(cli(*arguments, "--json")[1])
    expected = {"rows": 5, "users": 3, "tokens": 8, "skipped": {"deleted author": 1}}
    expected |= {"oov_rate": 1 / 8, "dropped_users": 1, "truncated_tokens": 2, "training_tokens": 5}
    assert {name: facts[name] for name in expected} == expected
    assert facts["tokens_by_percentile"]["50"] == 2
    assert "columns 'author' and 'body'" in cli(*arguments)[1]


def commands(group=None, *path):
    group = group or typer.main.get_command(app)
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, *path, name)
        else:
            yield (*path, name), command


def test_help_spells_out_every_flag_at_80_columns(cli, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 80)
    for path, command in commands():
        shown = cli(*path, "--help")[1]
        flags = [f for p in command.params for f in p.opts + p.secondary_opts if f.startswith("--")]
        assert [flag for flag in flags if flag not in shown.split()] == []
        assert "…" not in shown
