"""What a charge means follows it into every total, statement, report and export."""

import csv
import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

import fedpriv
from fedpriv.errors import InputWarning

pytestmark = [
    pytest.mark.filterwarnings("ignore::fedpriv.errors.InputWarning"),
    pytest.mark.usefixtures("blank_figures"),
]
SHARED = {"ledger": "shared.jsonl", "ledger_cap": 50, "delta": 1e-3, "users": 50, "rounds": 2}


@pytest.fixture(autouse=True)
def _no_figures(monkeypatch):
    monkeypatch.setattr("fedpriv.reports.files.render", lambda *_: {})
    monkeypatch.setattr("fedpriv.reports.page.render", lambda *_: {"svg": b""})


@pytest.fixture
def simulate(cli, tiny):
    """Make a run in the folder where `cli` works."""
    return lambda out, **changes: fedpriv.simulate(**tiny | changes, out=out)


@pytest.fixture
def statement(cli):
    """Return a run's statement as JSON, and as text without its line breaks."""

    def make(run):
        facts = json.loads(cli("statement", run, "--json")[1])
        return facts, " ".join(cli("statement", run)[1].split())

    return make


def test_a_clean_runs_total_shows_what_earlier_runs_gave_away(simulate, statement):
    simulate("seeded", **SHARED, seed=0)
    simulate("ftrl", **SHARED, mechanism="ftrl")
    simulate("half", **SHARED | {"users": None}, held_out=0.5)
    clean = simulate("clean", **SHARED)
    facts, text = statement("clean")
    total, caveats = facts["shared_ledger"], ["seeded", "zero_out", "held_out", "counted"]
    assert (facts["caveats"], facts["seeded"]) == ([], False)
    assert (total["caveats"], clean.summary["ledger_caveats"]) == (caveats, caveats)
    assert (total["neighbours"], total["seeded"], total["cap_holds"]) == ("zero_out", True, False)
    for words in ("2 of the 8 releases", "up to 50% were held out", "cannot be relied on"):
        assert words in text
        assert words in " ".join(clean.summary["notes"])


def test_runs_that_agree_have_a_total_without_caveats_and_no_warning(simulate, statement, recwarn):
    for out in ("first", "second"):
        simulate(out, **SHARED)
    facts, text = statement("second")
    assert (facts["shared_ledger"]["caveats"], facts["shared_ledger"]["cap_holds"]) == ([], True)
    assert "Its cap of ε = 50 holds either way" in text
    assert not [one for one in recwarn if one.category is InputWarning]


@pytest.mark.parametrize(
    ("change", "code", "warning"),
    [
        ({"validation": 0.1}, "held_out", "other users than earlier ones"),
        ({"public_users": 0.2, "public_rounds": 1}, "held_out", "other users than earlier ones"),
        ({"seed": 1}, "seeded", "`seed`"),
        ({"diagnostics": True}, "diagnostics", "`diagnostics`"),
    ],
)
def test_a_run_that_weakens_a_shared_ledger_is_warned(simulate, statement, change, code, warning):
    simulate("first", **SHARED)
    with pytest.warns(InputWarning, match=warning):
        simulate("second", **SHARED, **change)
    assert code in statement("first")[0]["shared_ledger"]["caveats"]


def test_a_comparisons_validation_users_are_remembered(cli, flags, tiny, simulate, statement):
    options = {"seeds": 1, "trials": 1, "algorithm": "fedavg", "out": "comparison"}
    simulate("first", **SHARED)
    status, out, err = cli("compare", *flags(tiny | SHARED | options), "--no-baseline")
    assert status == 0, err
    assert "left different users unprotected" in out
    assert statement("first")[0]["shared_ledger"]["caveats"] == ["held_out"]


@pytest.mark.parametrize("first_release", [False, True])
def test_a_reused_vocabulary_brings_along_what_was_counted(simulate, statement, first_release):
    simulate("parent", vocabulary="private", vocabulary_epsilon=20, held_out=0.1)
    if first_release:  # whose charges have no scope, so that it must come from run.json
        charges = [type(c)(c.id, c.run, c.release) for c in fedpriv.Ledger("parent/ledger.jsonl")]
        Path("parent/ledger.jsonl").unlink()
        fedpriv.Ledger("parent/ledger.jsonl").include(charges)
        assert statement("parent")[0]["caveats"] == ["counted"]
    simulate("child", vocabulary="parent/vocabulary.txt", vocabulary_size=None, users=50)
    facts, text = statement("child")
    assert facts["caveats"] == ["held_out", "counted", "imported"]
    assert "at least one was counted" in text


def test_imported_charges_state_their_assumption_and_point_to_the_cap(simulate, statement):
    simulate("parent", seed=0, diagnostics=True, users=50)
    child = simulate("child", init="parent", users=50)
    facts, text = statement("child")
    assert facts["caveats"] == child.summary["caveats"] == ["seeded", "diagnostics", "imported"]
    for words in ("not chosen from their results", "--ledger-cap"):
        assert words in text
        assert words in " ".join(child.summary["notes"])


def test_a_statement_identifies_its_run_and_its_model(simulate, statement, cli):
    simulate("run")
    facts, text = statement("run")
    digest = hashlib.sha256(Path("run/model.safetensors").read_bytes()).hexdigest()
    assert (facts["model_sha256"], digest in text) == (digest, True)
    assert facts["run_id"] == json.loads(Path("run/run.json").read_text())["id"]
    assert cli("--version")[1].split()[-1] == facts["version"]
    assert facts["private"] is True


def test_each_epsilon_names_the_relation_that_holds(simulate, statement, cli):
    simulate("sampled")
    simulate("ftrl", mechanism="ftrl")
    sampled, ftrl = (statement(run)[0] for run in ("sampled", "ftrl"))
    assert "took part at all is not hidden" not in sampled["summary"]
    assert "took part at all is not hidden" in ftrl["summary"]
    assert "added or removed" in sampled["neighbours"]
    assert sampled["known_cohorts_neighbours"] == ftrl["neighbours"]
    assert "it holds when one user's data are replaced by none" in statement("sampled")[1]
    cli("report", "sampled", "ftrl", "--out=both.html")
    page = Path("both.html").read_text("utf-8")
    assert "not equal protection" in page
    cli("report", "sampled", "--out=one.html")
    assert "(zero-out)" not in Path("one.html").read_text("utf-8")
    *before_each_label, _ = page.split("(zero-out)")
    labelled = [re.findall(r"\b(sampled|ftrl)\b", text)[-1] for text in before_each_label]
    assert set(labelled) == {"ftrl"}


def test_a_comparison_of_two_mechanisms_says_that_their_epsilons_differ(cli, tiny, flags):
    Path("sweep.toml").write_text('[sweep]\nmechanism = ["poisson", "ftrl"]\n')
    options = flags(tiny | {"seeds": 1, "trials": 0, "out": "out"})
    assert "not equal protection" in cli("compare", "sweep.toml", *options, "--no-baseline")[1]
    rows = csv.DictReader(Path("out/curves.csv").read_text("utf-8").splitlines())
    assert [row["neighbours"] for row in rows] == ["add_or_remove", "zero_out"]


@pytest.mark.parametrize(("noise", "private"), [(0.005, False), (0.1, False), (0.3, True)])
def test_above_100_a_run_is_called_not_private_everywhere(
    cli, tiny, flags, statement, noise, private
):
    _, closing, progress = cli("simulate", *flags(tiny | {"noise_multiplier": noise}), "--out=run")
    facts, text = statement("run")
    assert (facts["epsilon"] <= 100, facts["private"]) == (private, private)
    assert ("hidden in random noise" in text) == private
    cli("report", "run")
    exported = cli("export", "run", "--out=model")[1]
    page = Path("run/report.html").read_text("utf-8")
    for output in (closing, progress, facts["summary"], exported, page.partition("<h2>Notes")[0]):
        assert ("not private" in output.lower()) != private
    stored = json.loads(Path("model/model.json").read_text())["privacy"]
    assert (
        stored["private"] == json.loads(Path("run/summary.json").read_text())["private"] == private
    )


def test_an_export_carries_the_caveats(simulate, cli):
    simulate("run", mechanism="ftrl", seed=0, diagnostics=True, users=50)
    privacy = json.loads(cli("export", "run", "--out=model", "--json")[1])["privacy"]
    assert privacy == json.loads(Path("model/model.json").read_text())["privacy"]
    assert privacy["caveats"] == ["seeded", "zero_out", "diagnostics"]


def test_files_named_one_by_one_are_said_to_reveal_ids(simulate, statement):
    Path("texts").mkdir()
    for user in range(30):
        Path(f"texts/person{user}.txt").write_text("how are you today\n" * 3)
    options = {"format": "text", "users_per_round": 5}
    with pytest.warns(InputWarning, match="reveal who took part"):
        simulate("listed", data=sorted(Path("texts").iterdir()), **options)
    assert "file_names" in statement("listed")[0]["caveats"]
    for out, data in (("folder", "texts"), ("pattern", "texts/*.txt")):
        assert "file_names" not in simulate(out, data=data, **options).summary["caveats"]
        assert not [file for file in Path(out).iterdir() if b"person1" in file.read_bytes()]


def test_an_older_copy_of_a_run_says_that_it_is_one(simulate, statement, crash_before_round):
    assert crash_before_round(2, lambda: simulate("run", **SHARED))
    shutil.copytree("run", "copy")
    simulate("run", **SHARED, resume=True)
    assert "1 more releases of this run" in statement("copy")[1]
    assert simulate("copy", **SHARED, resume=True).summary["charged_rounds"] == 3


def test_a_cap_is_not_said_to_hold_for_people_in_public_data(simulate, statement):
    simulate("private", **SHARED)
    Path("public.csv").write_text("user,text\n" + "".join(f"p{n},thank you\n" for n in range(9)))
    with pytest.warns(InputWarning, match="cannot be checked against `public_data`"):
        simulate("public", **SHARED, public_data="public.csv", public_rounds=1)
    assert "but not for anyone in any run's public data" in statement("private")[1]


@pytest.mark.parametrize("exposure", ["--public-users=0.5", "--data={corpus}"])
def test_pretraining_cannot_expose_a_shared_ledgers_users_unrecorded(
    cli, simulate, corpus, exposure
):
    simulate("private", **SHARED)
    simulate("other", **SHARED, held_out=0.2)
    again = ["pretrain", "private/config.toml", "--rounds=1", "--workers=0", "--out=public"]
    status, _, err = cli(*again, exposure.format(corpus=corpus))
    assert (status, "ledger would not show it" in err, Path("public").exists()) == (2, True, False)


def test_a_zero_out_statement_does_not_cover_having_too_few_words(simulate, statement):
    simulate("ftrl", mechanism="ftrl")
    assert any("--min-tokens" in line for line in statement("ftrl")[0]["not_covered"])
