import json

import dp_accounting
import pytest

import fedpriv
from fedpriv.data.holdout import user_key
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.text import vocabulary as text_vocabulary


@pytest.fixture
def settings(tiny, tmp_path):
    users = [f"user{number}" for number in range(400)]
    rows = [{"user": user, "text": f"glorp wibble <url> secret{user}"} for user in users]
    rows += [{"user": u, "text": "heldout"} for u in users if user_key(u) < 0.15 * 2**64]
    (tmp_path / "data").write_text("\n".join(map(json.dumps, rows)))
    changes = {"vocabulary": "private", "noise_multiplier": None, "epsilon": 8, "delta": 1e-5}
    return tiny | changes | {"data": tmp_path / "data", "out": tmp_path / "run"}


def test_only_training_users_shared_words_are_found_and_the_budget_pays_for_them(settings):
    run = fedpriv.simulate(**settings)
    assert sorted((run.out / "vocabulary.txt").read_text().split()) == ["glorp", "wibble"]
    releases = [charge.release for charge in fedpriv.Ledger(run.out / "ledger.jsonl")]
    assert [release.kind for release in releases] == ["vocabulary"] + ["round"] * 4
    assert run.summary["charged_rounds"] == 4

    accountant = dp_accounting.rdp.RdpAccountant()
    for release in releases:
        noise = dp_accounting.GaussianDpEvent(release.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(release.sampling_rate, noise))
    assert releases[0].extra_delta == 2.5e-6
    assert 7.9 < run.epsilon == pytest.approx(accountant.get_epsilon(7.5e-6))
    assert run.epsilon <= 8
    assert run.ledger.epsilon(delta=2.5e-6) == float("inf")


def test_a_vocabulary_is_paid_for_once_by_a_run_and_those_that_continue_it(settings):
    run = fedpriv.simulate(**settings)
    assert len(fedpriv.simulate(**settings, resume=True).ledger) == 5
    child = fedpriv.simulate(**settings | {"out": None, "epsilon": 12}, init=run.out)
    assert (len(child.ledger), child.summary["private_vocabulary"]) == (9, True)
    borrower = fedpriv.simulate(
        **settings | {"out": None, "vocabulary": run.out / "vocabulary.txt"}
    )
    assert (len(borrower.ledger), borrower.summary["imported_releases"]) == (5, 1)


@pytest.mark.parametrize(
    ("module", "step", "charges"), [(text_vocabulary, "save_words", 2), (RunStore, "start", 1)]
)
def test_a_vocabulary_is_charged_again_only_if_it_was_lost(
    settings, monkeypatch, module, step, charges
):
    with monkeypatch.context() as patch:
        patch.setattr(module, step, lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fedpriv.simulate(**settings)
    run = fedpriv.simulate(**settings, resume=True)
    assert [charge.release.kind for charge in run.ledger].count("vocabulary") == charges
    assert run.epsilon <= 8


def test_a_budget_too_small_for_any_word_is_explained(settings):
    with pytest.raises(fedpriv.InputError, match="vocabulary_epsilon"):
        fedpriv.simulate(**settings, vocabulary_epsilon=0.001)
