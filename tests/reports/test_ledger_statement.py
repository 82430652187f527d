"""The statement of a ledger without a run, such as the Flower strategy's or a word-pair table's."""

import json

import pytest

import fedpriv
from fedpriv.privacy.word_pairs import PairCounter

RUN = {"users": 200, "users_per_round": 10, "noise_multiplier": 1.5}


def charged(ledger, rounds, **changes):
    strategy = fedpriv.DPFedAvg(**RUN, clip_norm=1.0, ledger=ledger, **changes)
    for _ in range(rounds):
        strategy._server.charge(strategy.mechanism.release)
    return strategy.ledger


def test_it_gives_the_planned_epsilon_and_says_what_a_ledger_cannot_know(cli):
    charged("flower.jsonl", 3)
    made = json.loads(cli("statement", "flower.jsonl", "--delta=1e-4", "--json")[1])
    assert made["epsilon"] == pytest.approx(fedpriv.plan(**RUN, rounds=3, delta=1e-4).epsilon)
    assert (made["caveats"], made["model_sha256"], made["releases"][0]["count"]) == ([], None, 3)
    assert "before any clipping or noise" in made["trust_model"]
    assert "number of users, which a ledger does not record" in made["summary"]
    assert "none was counted" not in " ".join(made["assumptions"])


def test_only_a_ledger_with_rounds_speaks_of_flower_and_its_nodes():
    ledger = fedpriv.Ledger()
    ledger.charge(PairCounter(noise_multiplier=2).release)
    table = fedpriv.statement(ledger)
    assert [word for word in ("Flower", "SuperLink", "node") if word in str(table)] == []
    assert "read all of the users' data" in table.trust_model
    both = fedpriv.statement(charged(ledger, 1)).trust_model
    assert ("Flower" in both, "read all of the users' data" in both) == (True, True)


def test_delta_is_the_caps_or_a_labelled_default():
    capped = fedpriv.statement(charged(fedpriv.Ledger(cap=(5, 1e-4)), 1))
    assert (capped.delta, capped.caveats, capped.shared_ledger["cap"]) == (1e-4, [], 5)
    plain = fedpriv.statement(charged(None, 1, seed=0))
    assert (plain.delta, plain.caveats) == (1e-6, ["seeded", "default_delta"])
    assert "no trained model" in str(fedpriv.statement(fedpriv.Ledger()))


def test_a_missing_or_foreign_file_and_a_bad_delta_are_refused(cli, tmp_path):
    charged("flower.jsonl", 1)
    (tmp_path / "other.jsonl").write_text("{}\n")
    for arguments in (["absent.jsonl"], ["other.jsonl"], ["flower.jsonl", "--delta=2"]):
        assert cli("statement", *arguments)[0] == 2
    assert not (tmp_path / "absent.jsonl").exists()
