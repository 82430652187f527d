"""What a ledger knows of each charge, what it refuses, and what it says of its total."""

import hashlib
import itertools
import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from fedpriv import InputError, Ledger
from fedpriv.accounting.accountants import account
from fedpriv.accounting.charge import Charge, Scope
from fedpriv.accounting.gaussian import gaussian_epsilon
from fedpriv.accounting.total import Total
from fedpriv.privacy.blt import DECAYS, SCALES, DpFtrl
from fedpriv.privacy.release import Release

ROUND = Release(
    sampling_rate=0.01,
    noise_multiplier=2.0,
    noise_std=0.1,
    clip_norm=1.0,
    clipping="flat",
    estimator="fixed",
    seeded=False,
)
# The first column of DP-FTRL's matrix, from its definition.
COLUMN = np.array([1.0, *(SCALES @ DECAYS**i for i in range(30))])


def step(number):
    """Return a step of DP-FTRL at noise multiplier 2, with one turn a user."""
    influence = COLUMN[number]
    limits = {"min_separation": 10, "max_participations": 1}
    facts = {"id": "mechanism", "step": number, "noise_multiplier": 2.0, **limits}
    return replace(
        ROUND, sampling_rate=1.0, noise_multiplier=2 / influence, mechanism="ftrl", details=facts
    )


def line_of(release):
    """Return a release as the documented format has it."""
    fields = asdict(release)
    del fields["mechanism"]
    fields["ftrl"] = fields.pop("details")
    return fields


def write_ledger(path, releases, cap=None, **more):
    """Write a ledger by its documented format, with only the keys of the first release."""
    header, checksum = {"format": "fedpriv-ledger", "version": 1}, ""
    entries = [
        {"id": str(n), "run": "old", "release": one, **more} for n, one in enumerate(releases)
    ]
    lines = [] if cap else [header]
    for entry in [header | {"cap": cap}, *entries] if cap else entries:
        text = checksum + json.dumps(entry, sort_keys=True)
        checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
        lines.append(entry | {"checksum": checksum})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_scope_and_a_relation_survive_the_file_and_an_import(tmp_path):
    scope = Scope(held_out=0.25, public_users=0.1, counted=("users",), caveats=("devices",))
    Ledger(tmp_path / "first").charge(step(0), "run", scope)
    Ledger(tmp_path / "second").include(Ledger(tmp_path / "first"))
    (charge,) = Ledger(tmp_path / "second")
    assert charge.scope == scope
    assert json.loads((tmp_path / "second").read_text().splitlines()[1])["neighbours"] == "zero_out"
    assert list(Ledger(tmp_path / "second").caveats()) == ["zero_out", "counted", "devices"]


def test_a_line_cut_at_any_byte_is_an_unfinished_charge(tmp_path):
    Ledger(path := tmp_path / "ledger").charge(step(0), "run", Scope(caveats=("public",)))
    whole = path.read_bytes()
    for end in range(whole.index(b"\n") + 1, len(whole) - 1):
        path.write_bytes(whole[:end])
        assert len(Ledger(path)) == 0


@pytest.mark.parametrize(
    ("second", "caveats", "holds"),
    [
        ((ROUND, Scope(held_out=0.15)), [], True),
        ((ROUND, Scope(held_out=0.15, counted=("users",))), ["counted"], True),
        ((step(0), Scope(held_out=0.15)), ["zero_out"], True),
        ((replace(ROUND, seeded=True), Scope(held_out=0.15)), ["seeded"], False),
        ((ROUND, Scope(held_out=0.5)), ["held_out"], False),
        ((ROUND, Scope()), ["held_out"], False),
        ((ROUND, Scope(held_out=0.15, public_users=0.1)), ["held_out"], False),
        ((ROUND, Scope(held_out=0.15, caveats=("diagnostics",))), ["diagnostics"], False),
        ((ROUND, Scope(held_out=0.15, caveats=("new",))), ["new"], False),
    ],
)
def test_one_charge_qualifies_the_whole_total_and_its_cap(second, caveats, holds):
    ledger = Ledger(cap=(20, 1e-5))
    for release, scope in (second, (ROUND, Scope(held_out=0.15))):
        ledger.charge(release, scope=scope)
    total = Total.of(ledger, 1e-5, "rdp")
    assert (total.caveats, total.cap_holds) == (caveats, holds)
    assert ("holds either way" in total.describe_cap()) == holds
    assert ("only for zeroing" in total.describe_cap()) == (caveats == ["zero_out"])


def test_a_ledger_of_the_first_release_accepts_charges_and_says_what_is_unknown(tmp_path):
    old = [line_of(ROUND), line_of(replace(ROUND, seeded=True))]
    path = write_ledger(tmp_path / "ledger", old, cap={"epsilon": 8, "delta": 1e-5})
    Ledger(path).charge(ROUND)
    total = Total.of(Ledger(path), 1e-5, "rdp")
    assert total.epsilon == account({(0.01, 2.0): 3}, 1e-5, "rdp").epsilon
    assert (total.caveats, total.cap_holds) == (["seeded", "unrecorded"], False)
    assert "made 2 of the releases" in total.notes[1]


UNKNOWN = [
    {"kind": "histogram"},
    {"clipping": "none"},
    {"estimator": "exact"},
    {"sampling_rate": 1.5},
    {"sampling_rate": 0.0},
    {"noise_multiplier": -1.0},
    {"noise_multiplier": float("nan")},
    {"noise_multiplier": "2"},
    {"extra_delta": -1e-6},
    {"kind": "basis"},
    {"mechanism": "ftrl", "details": step(0).details},  # but sampled
    {"mechanism": "ftrl", "details": step(0).details | {"bands": 4}, "sampling_rate": 1.0},
]


@pytest.mark.parametrize("change", UNKNOWN, ids=str)
def test_an_unknown_release_is_neither_charged_nor_given_an_epsilon(change, tmp_path):
    ledger = Ledger(tmp_path / "new")
    with pytest.raises(InputError, match="No accountant here knows"):
        ledger.charge(replace(ROUND, **change))
    assert len(Ledger(tmp_path / "new")) == 0
    with pytest.raises(InputError, match="line 2: No accountant here knows"):
        Ledger(write_ledger(tmp_path / "later", [line_of(replace(ROUND, **change))]))


@pytest.mark.parametrize(
    ("release", "more"),
    [({"bands": 4}, {}), ({}, {"neighbours": "replace_one"}), ({}, {"group_size": 2})],
)
def test_a_later_versions_line_asks_for_an_upgrade(release, more, tmp_path):
    with pytest.raises(InputError, match=r"does not know.*upgrade"):
        Ledger(write_ledger(tmp_path / "later", [line_of(ROUND) | release], **more))


@pytest.mark.parametrize("cost", [(2.0, 1.0), (0.1, float("nan")), (0.1, 1.0, 1e-9, 4)])
def test_the_accountant_refuses_a_cost_that_it_does_not_know(cost):
    with pytest.raises(InputError, match="No accountant knows"):
        account({cost: 1}, 1e-5)


def test_no_ledger_accepts_a_step_twice(tmp_path):
    shared, copies = Ledger(tmp_path / "shared"), [Ledger(), Ledger()]
    for copy in copies:
        copy.share_with(Ledger(tmp_path / "shared"))
    copies[0].charge(step(0))
    for attempt in (copies[0].charge, copies[1].charge, shared.charge):
        with pytest.raises(InputError, match="already holds this step"):
            attempt(step(0))
    with pytest.raises(InputError, match="already holds this step"):
        shared.include([Charge("other id", "", step(0))])
    assert [len(ledger) for ledger in (shared, *copies)] == [1, 1, 0]


@pytest.mark.parametrize(("restores", "truth"), [(1, 3.801), (2, 4.805)])
def test_steps_that_an_old_ledger_holds_twice_cost_no_less_than_the_truth(
    restores, truth, tmp_path
):
    numbers = [*range(10), *list(range(5, 10)) * restores]
    cap = {"epsilon": 4, "delta": 1e-5}
    ledger = Ledger(write_ledger(tmp_path / "old", [line_of(step(n)) for n in numbers], cap))
    # The worst user takes part in step 5 of every history.
    worst = np.sqrt((restores + 1) * np.sum(COLUMN[:5] ** 2))
    assert gaussian_epsilon(worst / 2, 1e-5) == pytest.approx(truth, abs=1e-3)
    bound = np.sqrt(np.sum(COLUMN[:10] ** 2) + 5 * restores)
    assert ledger.epsilon(1e-5) == pytest.approx(gaussian_epsilon(bound / 2, 1e-5))
    assert ledger.epsilon(1e-5) > truth
    total = Total.of(ledger, 1e-5)
    assert ("repeated_step" in total.caveats, total.cap_left) == (True, 0)
    (copy := Ledger()).include(ledger)
    assert copy.epsilon(1e-5) == ledger.epsilon(1e-5)


@pytest.mark.parametrize(("separation", "turns"), [(1, 3), (2, 2), (3, 5), (4, 1)])
def test_no_pattern_of_turns_moves_a_row_more_than_its_worst_case(separation, turns):
    mechanism = DpFtrl(min_separation=separation, max_participations=turns)
    for row in range(9):
        patterns = [
            pattern
            for count in range(1, turns + 1)
            for pattern in itertools.combinations(range(row + 1), count)
            if all(np.diff(pattern) >= separation)
        ]
        most = max(COLUMN[row - np.array(pattern)].sum() for pattern in patterns)
        assert mechanism.most_influence(row) == pytest.approx(most)
