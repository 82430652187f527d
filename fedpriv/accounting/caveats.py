"""What a reader must know beside the ε of some charges. docs/ledger.md lists the codes."""

from collections.abc import Collection, Iterable, Iterator

from fedpriv.accounting.accountants import is_private
from fedpriv.accounting.charge import Charge, Scope
from fedpriv.accounting.pricing import Pricing
from fedpriv.privacy.release import ADD_OR_REMOVE, ZERO_OUT

MASKED = "helper"  # on the server's charge for a round that was aggregated with a helper
HELPERS_OWN = "helpers_own"  # on the helper's charge for it

# The caveats that a run records in the scope of its charges.
RECORDED = {
    "devices": "The server saw each device's clipped update, and is trusted.",
    MASKED: (
        "Updates were masked, and aggregated with a helper. ε holds against either server unless "
        "the two collude. That protocol has had no outside review."
    ),
    HELPERS_OWN: (
        "These are a helper's own charges. It cannot tell how many real people its keys stand for, "
        "and its protocol has had no outside review."
    ),
    "server_page": (
        "The server supplied the page's code, so browser devices have NO guarantee against it."
    ),
    "helper_page": (
        "The helper supplied the page's code, so browser devices have NO guarantee against it."
    ),
    "closed_early": "Rounds closed early: ε assumes that this did not change who was online later.",
    "public": "The public data cost no budget, and nobody in them is protected.",
    "unnamed_public": (
        "Some public data could not be checked by user id: assumed free of private users."
    ),
    "generated": (
        "A language model generated some of the public data. Its own training data and its prompts "
        "are taken as public, and ε does not cover them."
    ),
    "hooks": (
        "Users trained with custom code, a fresh copy each. ε assumes that it passed nothing from "
        "one user to another, as it could through a file or an installed package."
    ),
    "diagnostics": "Diagnostics are exact and NOT PRIVATE; do not share them.",
    "partition": (
        "The users were made up by a partition, which is for experiments: ε covers one made-up "
        "user's share of the examples, and no real person whose examples lie in several."
    ),
    "unnamed_test": (
        "The test data could not be checked by user id: assumed free of training users."
    ),
    "test_overlap": (
        "NOT PRIVATE: test users also trained, as in LEAF's usual split. The scores on their data "
        "are exact, so the guarantee is VOID for them, whatever ε says."
    ),
}
_COUNTED = {"users": "number", "total_weight": "total weight"}
_READ_OFF = {"classes": "classes", "image_size": "size"}  # of images


def is_void(caveats: Collection[str]) -> bool:
    """Say whether these codes leave users who trained without the protection that ε states."""
    return "test_overlap" in caveats


def are_all_masked(scopes: Iterable[Scope | None]) -> bool:
    """Say whether there are some releases, and nobody saw an update behind any of them."""
    codes = [() if scope is None else scope.caveats for scope in scopes]
    return bool(codes) and all(MASKED in own and "devices" not in own for own in codes)


def gives_privacy(epsilon: float, caveats: Collection[str]) -> bool:
    """Say whether a result is called private: its ε promises something, and no caveat voids it."""
    return is_private(epsilon) and not is_void(caveats)


def protected_unit(caveats: Collection[str]) -> str:
    """Return what an ε with these caveats is for, as in "each training user"."""
    unit = "each made-up user" if "partition" in caveats else "each training user"
    return f"{unit}'s updates" if "zero_out" in caveats else unit


def common_neighbours(charges: Iterable[Charge]) -> str:
    """Return the neighbouring relation under which all of the charges compose."""
    is_weaker = any(charge.mechanism.neighbours == ZERO_OUT for charge in charges)
    return ZERO_OUT if is_weaker else ADD_OR_REMOVE


def mechanism_titles(charges: Iterable[Charge]) -> str:
    """Return the names of the mechanisms behind some charges, for a sentence."""
    return " and ".join(sorted({charge.mechanism.title for charge in charges}))


def zero_out_titles(charges: Iterable[Charge]) -> str:
    """Return the names of those mechanisms that hold only for zeroing a user, or "" for none."""
    return mechanism_titles(c for c in charges if c.mechanism.neighbours == ZERO_OUT)


def mechanism_assumptions(charges: Iterable[Charge]) -> list[str]:
    """Return what the mechanisms behind some charges assume, beyond what every run does."""
    mechanisms = dict.fromkeys(charge.mechanism for charge in charges)
    return [assumption for mechanism in mechanisms for assumption in mechanism.assumptions]


def find_caveats(charges: Collection[Charge], also: Scope | None = None) -> dict[str, str]:
    """Return the code and the sentence of each caveat on the charges' total.

    `also` is the scope of a run that may not have been charged yet.
    """
    scopes = {charge.scope for charge in charges if charge.scope} | ({also} if also else set())
    found = {}
    if seeded := sum(charge.release.seeded for charge in charges):
        which = "" if seeded == len(charges) else f" of {seeded:,} of the {len(charges):,} releases"
        found["seeded"] = (
            f"Seeded: the noise{which} can be reproduced, so this is unfit for real private data."
        )
    if titles := zero_out_titles(charges):
        found["zero_out"] = (
            f"Under {titles}, ε protects a user's data but not the fact that "
            "they took part: it holds for replacing their updates by zeros, and not for adding or "
            "removing them."
        )
    if len({(scope.held_out, scope.public_users, scope.test_data) for scope in scopes}) > 1:
        found["held_out"] = _unprotected(scopes)
    if unrecorded := sum(charge.scope is None for charge in charges):
        found["unrecorded"] = (
            f"An earlier version of fedpriv made {unrecorded:,} of the releases. It is unknown "
            "which users their runs left unprotected, and what they counted in the data."
        )
    if repeated := list(_repeated_steps(charges)):
        found["repeated_step"] = (
            f"Some steps of {mechanism_titles(repeated)} were taken twice, as after restoring a "
            "backup. ε counts them at their highest possible cost."
        )
    if counted := {name for scope in scopes for name in scope.counted}:
        found["counted"] = _counted(counted)
    recorded = {code for scope in scopes for code in scope.caveats}
    found |= {code: sentence for code, sentence in RECORDED.items() if code in recorded}
    if MASKED in found and (unrecorded or not are_all_masked(scopes)):
        found[MASKED] = (
            "Only some releases were aggregated with a helper. ε does not hold against whoever "
            "made the others."
        )
    if "partition" in found and (len(scopes) > 1 or len({charge.run for charge in charges}) > 1):
        found["partition"] += (
            " That needs all of the runs to have dealt the same data out in the same way. If one "
            "had another partition, or real users, no unit is common to them, and the total ε "
            "covers nobody."
        )
    for code in sorted(recorded - RECORDED.keys()):
        found[code] = f"A later version of fedpriv recorded the caveat {code!r}; upgrade fedpriv."
    return found


def _counted(settings: set[str]) -> str:
    counted, read_off = sorted(settings - _READ_OFF.keys())[::-1], sorted(settings & {*_READ_OFF})
    sentences = []
    if counted:
        names = " and ".join(_COUNTED.get(name, name) for name in counted)
        sentences.append(
            f"The training users' {names} came from an exact count, which is assumed public."
        )
    if read_off:
        names = " and ".join(_READ_OFF[name] for name in read_off)
        sentences.append(
            f"The images' {names} came from the private data without noise, which the model shows "
            "and ε does not cover."
        )
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in (*counted, *read_off))
    return " ".join([*sentences, f"Declaring {flags} avoids that."])


def _unprotected(scopes: Collection[Scope]) -> str:
    groups = []
    if held_out := max(scope.held_out for scope in scopes):
        groups.append(f"up to {held_out * 100:g}% were held out and scored exactly")
    if public := max(scope.public_users for scope in scopes):
        groups.append(f"up to {public * 100:g}% were treated as public")
    if any(scope.test_data for scope in scopes):
        groups.append("those in each run's test data were scored exactly")
    have_same_shares = len({(scope.held_out, scope.public_users) for scope in scopes}) == 1
    trained = "may have trained" if have_same_shares else "trained"
    return (
        f"The runs left different users unprotected: {', and '.join(groups)}. ε does not hold for "
        f"them, though some of them {trained} in other runs."
    )


def _repeated_steps(charges: Iterable[Charge]) -> Iterator[Charge]:
    pricing = Pricing()
    for charge in charges:
        if pricing.repeats(charge.release):
            yield charge
        pricing.add(charge.release)
