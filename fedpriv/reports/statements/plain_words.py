"""A statement's opening paragraph, for a reader who does not know differential privacy."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from fedpriv.accounting.accountants import Guarantee, format_delta, format_epsilon, is_private
from fedpriv.accounting.caveats import is_void
from fedpriv.accounting.detection import FALSE_ALARMS, format_rate


@dataclass(frozen=True, kw_only=True)
class Circumstances:
    """What the paragraph says beside the guarantee."""

    data: str  # a sentence on what was trained on
    trust: str  # and one on who has to be trusted
    users: int | None = None  # a ledger does not know how many there were


def plain_words(
    spent: Guarantee, detection: float, caveats: Collection[str], about: Circumstances
) -> str:
    """Return the data, the protection and who must be trusted, or else why nothing is promised."""
    epsilon = format_epsilon(spent.epsilon)
    if spent.epsilon == math.inf:
        return (
            "This model is NOT PRIVATE. Some of its training had no noise, or too little for any "
            f"guarantee, so it may reveal what individual people contributed. {about.data}"
        )
    if not is_private(spent.epsilon):
        return (
            f"This model is NOT PRIVATE. Its training had so little noise (ε = {epsilon}) that it "
            f"may reveal what individual people contributed. {about.data}"
        )
    if is_void(caveats):
        return (
            "This run is NOT PRIVATE. Some people both trained the model and were in its test "
            f"data, whose scores have no noise, so the guarantee (ε = {epsilon}) is VOID for "
            f"them. {about.data}"
        )
    person = "made-up user" if "partition" in caveats else "person"
    is_doubtful = about.users is not None and spent.delta * about.users > 1
    strength = "doubtful" if is_doubtful else _strength(float(epsilon))
    sentences = [
        about.data,
        f"Each {person}'s influence on the model was limited, and then hidden in random noise.",
        f"Suppose that an attacker sees every round's model, knows everyone else's data, and "
        f"tests whether one {person}'s data were used.",
        f"If they raise a false alarm for {FALSE_ALARMS:.0%} of those whose data were not, they "
        f"detect at most {format_rate(detection)} of those whose data were; guessing would detect "
        f"{FALSE_ALARMS:.0%}.",
        f"As a rule of thumb that is a {strength} guarantee (ε = {epsilon} at δ = "
        f"{format_delta(spent.delta)}; lower is stronger).",
        about.trust,
        "The model can still learn what many people have in common.",
    ]
    if about.users is None:
        sentences.append(
            "δ must be well below one in the number of users, which a ledger does not record."
        )
    if is_doubtful:
        sentences.append("δ is above one in the number of users, so someone may be fully exposed.")
    return " ".join([*sentences, *_limits(caveats)])


def _strength(epsilon: float) -> str:
    if epsilon <= 1:
        return "strong"
    return "moderate" if epsilon <= 10 else "very weak"


def _limits(caveats: Collection[str]) -> Iterator[str]:
    if "zero_out" in caveats:
        yield "That a person took part at all is not hidden, and ε does not cover removing them."
    if "partition" in caveats:
        yield (
            "The users were made up by partitioning a data set, for an experiment, so this says "
            "nothing about a real person whose examples went to several of them. If it adds up "
            "runs with different partitions, or with real users, it holds for nobody."
        )
    if "held_out" in caveats:
        yield "The runs behind it left different people unprotected, and it does not cover those."
    if "seeded" in caveats:
        yield (
            "But training was SEEDED: its noise can be reproduced and subtracted, so it protects "
            "no real person."
        )
