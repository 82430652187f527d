"""From a population and a budget to options, and from an option to a forecast."""

import json
import re
import shlex

import pytest

import fedpriv
from fedpriv.accounting.options import DEFAULT_PARAMETERS
from fedpriv.privacy.mechanism import RunSize
from fedpriv.privacy.registry import mechanism_named
from fedpriv.runs.tasks.defaults import complete
from fedpriv.runs.tasks.text.lstm_shape import lstm_shape

pytestmark = pytest.mark.usefixtures("blank_figures")

LAUNCH = ["--users=2000000", "--epsilon=3", "--accountant=rdp"]


def options(cli, *flags):
    return json.loads(cli("plan", *LAUNCH, *flags, "--json")[1])["options"]


def test_each_option_spends_the_budget_as_a_plan_of_its_own_would(cli):
    listed = options(cli)
    assert [one["mechanism"] for one in listed] == ["poisson", "banded", "ftrl"] * 2
    for one in listed:
        names = ("users", "users_per_round", "rounds", "noise_multiplier", "mechanism", "bands")
        again = fedpriv.plan(**{name: one[name] for name in names}, accountant="rdp")
        assert 2.97 < again.epsilon == one["epsilon"] <= 3
        # DP-FTRL owes nothing to secret cohorts, and the others much.
        assert (one["known_cohorts_epsilon"] > 3) == (one["mechanism"] != "ftrl")


def test_turns_bytes_and_days_follow_the_fleet(cli):
    fleet = ["--dropout=0.2", "--round-minutes=3", "--parameters=1000", "--mechanism=poisson"]
    _, larger = options(cli, *fleet)
    assert (larger["option"], larger["users_per_round"], larger["rounds"]) == (4, 4900, 1300 / 0.8)
    turns = 4900 * 1625 / 2_000_000
    assert larger["turns_per_user"] == pytest.approx(turns)
    assert larger["bytes_per_user"] == pytest.approx(turns * (4000 + 0.8 * 4000), abs=1)
    assert larger["days"] == pytest.approx(1625 * 3 / 60 / 24)


@pytest.mark.parametrize(
    ("preset", "ids", "parameters"),
    [("quick", 1003, DEFAULT_PARAMETERS), ("paper", 10_003, 1_347_456)],
)
def test_the_models_sizes_in_the_help_are_true(preset, ids, parameters):
    assert (
        sum(lstm_shape(complete({"preset": preset}).architecture, ids).layout.sizes) == parameters
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan --users=5 --epsilon=3", "too few"),
        ("plan --users=1000 --epsilon=0", "--epsilon is 0"),
        ("plan --users=1000 --epsilon=3 --dropout=1", "--dropout is 1"),
        ("plan --users=1000 --epsilon=3 --bands=2", "belongs to one run"),
        ("forecast --users=1000 --epsilon=3 --option=1 --total-weight=900", "--total-weight down"),
        ("forecast --epsilon=3 --option=1", "--users"),
        ("forecast --users=1000 --epsilon=3", "--option"),
        ("forecast --users=1000 --epsilon=3 --option=7", "at most 6"),
        ("forecast --users=1000 --epsilon=3 --option=1 --rounds=5", "its own --rounds"),
    ],
)
def test_refusals(cli, tmp_path, arguments, message):
    status, _, err = cli(*arguments.split())
    assert (status, message in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.fixture
def model(tiny, flags):
    launch = ("rounds", "users_per_round", "noise_multiplier")
    return flags({name: value for name, value in tiny.items() if name not in launch})


@pytest.mark.parametrize("mechanism", ["poisson", "banded", "ftrl"])
def test_a_forecast_has_the_launchs_noise_and_its_own_true_epsilon(cli, model, mechanism):
    launch = {"users": 10**6, "users_per_round": 2000, "rounds": 12, "epsilon": 3}
    planned = fedpriv.plan(**launch, mechanism=mechanism, accountant="rdp")
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in launch.items()]
    out = cli("forecast", *arguments, *model, f"--mechanism={mechanism}", "--out=run", "--json")[1]
    facts = json.loads(out)
    assert facts["noise_std"] == pytest.approx(planned.noise_multiplier * facts["clip_norm"] / 2000)
    assert facts["projection"]["projected_epsilon"] == pytest.approx(planned.epsilon)
    assert (facts["private"], facts["epsilon"] > 100) == (False, True)
    own = mechanism_named(mechanism).from_constants(facts)
    assert own.summed_noise(12) == planned.fitted_mechanism().summed_noise(12)
    assert own.filled_share(RunSize(51, facts["users_per_round"], 12)) == 1
    resumed = json.loads(cli("simulate", "--resume", "--out=run", "--workers=0", "--json")[1])
    assert resumed["projection"] == facts["projection"]


def test_the_printed_commands_lead_on_and_the_result_is_a_projection_everywhere(
    cli, model, tmp_path
):
    listing = cli("plan", "--users=30", "--epsilon=8", "--accountant=rdp", "--dropout=0.1")[1]
    status, out, _ = cli(*shlex.split(listing.splitlines()[-1])[1:], *model, "--out=run")
    assert status == 0
    assert re.search("^Projected +top-1", out, re.MULTILINE)
    launch = shlex.split(out.splitlines()[-1])
    assert "No such option" not in cli(*launch[1:])[2]
    cli("report", "run")
    assert "PROJECTION" in (tmp_path / "run/report.html").read_text("utf-8")
    assert "PROJECTION" in fedpriv.load(tmp_path / "run")._repr_html_()
    assert "It is a projection" in fedpriv.statement(tmp_path / "run").summary
