"""One budget for several runs and processes."""

import json
import math
import subprocess
import sys

import pytest

import fedpriv
from fedpriv.accounting.cap import Cap
from fedpriv.accounting.rdp import divergence
from fedpriv.privacy.release import Release

FACTS = {"noise_std": 1, "clip_norm": 1, "clipping": "flat", "estimator": "fixed", "seeded": False}
RUN = {"rounds": 4, "users_per_round": 10, "accountant": "rdp", "workers": 0, "delta": 1e-5}
SPENDER = f"""
import sys, fedpriv
from fedpriv.privacy.release import Release

ledger, made = fedpriv.Ledger(sys.argv[1]), 0
print(flush=True), input()
try:
    while True:
        ledger.charge(Release(sampling_rate=1, noise_multiplier=20, **{FACTS}))
        made += 1
except fedpriv.InputError:
    print(made)
"""


def fill(ledger, rate, noise, **more):
    release = Release(sampling_rate=rate, noise_multiplier=noise, **FACTS, **more)
    with pytest.raises(fedpriv.InputError, match="cap of"):
        list(map(ledger.charge, [release] * 3000))
    return len(ledger)


def test_the_filter_by_hand():
    # At order 6, each release takes 6 / (2 * 20^2) of 5 - ln(5/6) + ln(6 * 5e-6) / 5 = 3.0995.
    assert Cap(5, 1e-5).order == 6
    assert fill(fedpriv.Ledger(cap=(5, 1e-5)), 1, 20) == math.floor(3.0995 / 0.0075)


@pytest.mark.parametrize(("cap", "rate", "noise"), [(1, 1, 30), (3, 0.1, 2), (10, 0.3, 1)])
def test_a_full_ledger_is_within_its_cap_and_not_far_below(cap, rate, noise):
    fill(ledger := fedpriv.Ledger(cap=(cap, 1e-6)), rate, noise)
    assert 0.85 * cap < ledger.epsilon(1e-6, "rdp") <= cap


def test_extra_deltas_and_noiseless_releases_count():
    assert fill(fedpriv.Ledger(cap=(5, 1e-5)), 1, 100, extra_delta=2e-6) == 2
    assert fill(fedpriv.Ledger(cap=(1e6, 1e-5)), 0.1, 0) == 0


@pytest.mark.parametrize("cap", [(0, 1e-5), (1e-3, 1e-9), (1, 0), (2e6, 1e-5)])
def test_a_useless_cap_is_refused(cap):
    with pytest.raises(fedpriv.InputError):
        fedpriv.Ledger(cap=cap)


def test_two_processes_cannot_spend_the_same_remainder(tmp_path):
    ledger = fedpriv.Ledger(tmp_path / "all", cap=(5, 1e-5))
    (tmp_path / "link").symlink_to(tmp_path / "all")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    rivals = [
        subprocess.Popen([sys.executable, "-c", SPENDER, tmp_path / name], **pipes)
        for name in ("all", "link")
    ]
    for rival in rivals:
        rival.stdout.readline()
    for rival in rivals:
        print(file=rival.stdin, flush=True)
    assert sum(int(rival.communicate(timeout=120)[0]) for rival in rivals) == len(ledger) == 413


def test_a_cap_can_be_neither_changed_nor_edited(tmp_path):
    path = tmp_path / "all"
    fill(fedpriv.Ledger(path, cap=(1, 1e-5)), 1, 10)
    assert fedpriv.Ledger(path).cap == fedpriv.Ledger(path, cap=(1, 1e-5)).cap == Cap(1, 1e-5)
    with pytest.raises(fedpriv.InputError, match="cannot change"):
        fedpriv.Ledger(path, cap=(2, 1e-5))
    header, rest = path.read_text().split("\n", 1)
    for edited in (
        header.replace('"epsilon": 1', '"epsilon": 9'),
        '{"format": "fedpriv-ledger", "version": 1}',
    ):
        path.write_text(f"{edited}\n{rest}")
        with pytest.raises(fedpriv.InputError, match="checksum"):
            fedpriv.Ledger(path)
    path.write_text(
        json.dumps({k: v for k, v in json.loads(header).items() if k != "checksum"}) + "\n"
    )
    with pytest.raises(fedpriv.InputError, match="checksum"):
        fedpriv.Ledger(path)


def test_a_run_that_would_pass_the_cap_is_refused_before_it_spends_anything(regression, tmp_path):
    shared = RUN | {"noise_multiplier": 2, "ledger": tmp_path / "all"}
    first = fedpriv.simulate(regression(), **shared, ledger_cap=5)
    second = fedpriv.simulate(regression(), **shared)
    assert first.epsilon == second.epsilon < second.summary["ledger_epsilon"] <= 5
    assert 1 - second.summary["ledger_left"] == pytest.approx(
        2 * (1 - first.summary["ledger_left"])
    )
    with pytest.raises(fedpriv.InputError, match=r"% of it is left"):
        fedpriv.simulate(regression(), **shared, out=tmp_path / "third")
    assert (len(fedpriv.Ledger(tmp_path / "all")), (tmp_path / "third").exists()) == (8, False)


def test_a_run_stops_if_another_takes_the_remainder_meanwhile(regression, tmp_path):
    def rival(model):
        if len(shared) == 2:
            fill(shared, 1, 20)
        return {}

    shared = fedpriv.Ledger(tmp_path / "all", cap=(5, 1e-5))
    settings = RUN | {"noise_multiplier": 2, "ledger": tmp_path / "all", "eval_every": 1}
    with pytest.raises(fedpriv.InputError, match="cap of"):
        fedpriv.simulate(regression(evaluate=rival), **settings, out=tmp_path / "run")
    assert len(fedpriv.Ledger(tmp_path / "run/ledger.jsonl")) == 2


def test_a_vocabulary_is_charged_to_the_shared_ledger_once(tiny, tmp_path):
    shared = tiny | {"ledger": tmp_path / "all"}
    fedpriv.simulate(**shared, vocabulary="private", vocabulary_epsilon=30, out=tmp_path / "a")
    fedpriv.simulate(**shared, init=tmp_path / "a")
    kinds = [charge.release.kind for charge in fedpriv.Ledger(tmp_path / "all")]
    assert kinds == ["vocabulary", *["round"] * 8]


def test_a_wide_cap_admits_a_round_whose_fractional_order_does_not_converge():
    cap, rate = Cap(50, 1e-3), 0.3
    assert 1 < cap.order < 2
    at_order_two = math.log1p(rate**2 * math.expm1(1))  # in closed form, for noise multiplier 1
    assert divergence(rate, 1.0, cap.order) == pytest.approx(at_order_two)
    assert cap.admits({(rate, 1.0): 100})
