"""Exact noise in whole runs, and what their statements then assume."""

import json
from pathlib import Path

import pytest

ASSUMPTION = "Floating-point noise"


@pytest.fixture
def simulate(cli, tiny, flags):
    def run(out, **changes):
        status, printed, err = cli("simulate", *flags(tiny | changes), f"--out={out}", "--json")
        assert status == 0, err
        return json.loads(printed)

    return run


def test_only_a_ledger_of_exact_releases_drops_the_assumption(cli, simulate):
    floats, exact = simulate("floats"), simulate("exact", noise="exact", schedule="2:clip_norm=3")
    assert exact["epsilon"] == floats["epsilon"]
    assert "exact_noise" not in Path("floats/ledger.jsonl").read_text()
    simulate("mixed", noise="exact", init="floats")
    simulate("adaptive", noise="exact", clipping="adaptive", clip_count_noise=5)
    simulate("first", ledger="shared.jsonl")
    simulate("second", ledger="shared.jsonl", noise="exact")
    simulate("baseline", noise="exact", noise_multiplier=0)
    runs = ("floats", "exact", "mixed", "adaptive", "second", "baseline")
    assert [run for run in runs if ASSUMPTION not in cli("statement", run)[1]] == ["exact"]


@pytest.mark.parametrize("flag", ["--mechanism=ftrl", "--mechanism=banded", "--estimator=clipped"])
def test_it_is_refused_where_it_does_not_apply(cli, tiny, flags, flag):
    status, _, err = cli("simulate", *flags(tiny), "--noise=exact", flag, "--out=run")
    assert (status, "--noise" in err, Path("run").exists()) == (2, True, False)
