"""What a statement says of secure aggregation: who sees what, and ε against each of them."""

import math
from collections.abc import Collection
from typing import Any

from fedpriv.accounting.accountants import Guarantee, account, format_delta, format_epsilon
from fedpriv.accounting.cap import Cap
from fedpriv.accounting.two_servers import against_outsiders
from fedpriv.privacy.release import Costs
from fedpriv.runs.store.manifest import HelperFacts

TRUST_MODEL = (
    "One of the two servers must be honest, and it does not matter which. Each adds all of the "
    "noise that ε needs. The protocol is fedpriv's own arrangement of standard parts, and has had "
    "no outside review."
)
HELPERS_TRUST_MODEL = (
    "This helper is trusted, and the server is not. A server may choose each run from the results "
    "of earlier ones, so against it quote the cap. Only the server's own statement can give ε "
    "against this helper."
)
ASSUMPTIONS = (
    "Against the server: the helper keeps its key secret and never restores its files from a "
    "backup, and each device got that key from the helper's operator.",
)
_SEES = {
    "server": "who took part and when, each masked upload, and every round's noised sum",
    "helper": "the public keys of those who took part and when, and their masks, but no upload",
}


def trust(caveats: Collection[str]) -> str:
    """Return who has to be trusted, in plain words."""
    sentences = [
        "Two servers shared the work, and neither saw any one device's update. The guarantee "
        "holds against either of them, but not if the two collude.",
        *(
            f"Browsers had to trust the {host}, which sent them their code."
            for host in _hosts(caveats)
        ),
    ]
    return " ".join(sentences)


def helpers_trust(cap: Cap) -> str:
    """Return the same for a helper's own statement."""
    return (
        "That figure is for runs whose settings were fixed beforehand. However the server "
        f"misbehaves, the cap of {cap} holds against it, as long as this helper keeps its key "
        "secret and its ledger whole."
    )


def parties(
    costs: Costs, spent: Guarantee, helper: HelperFacts | None, runs: Collection[str]
) -> dict[str, Any]:
    """Return the statement's fields for some runs' charges, all of which were masked.

    `helper` is that of the latest run, if it is known.
    """
    outsiders = min(account(against_outsiders(costs), spent.delta).epsilon, spent.epsilon)
    own = f"ε = {format_epsilon(spent.epsilon)}"
    cap = "A helper's cap bounds all that the server ever asks of it."
    if helper is not None:
        cap = (
            f"The helper at {helper.address} (fingerprint {helper.fingerprint}) keeps all that the "
            f"server ever asks of it within ε = {helper.epsilon:g} at δ = "
            f"{format_delta(helper.delta)}, as its own statement shows."
        )
    if len(runs) > 1:
        cap += (
            " ε includes several runs, and needs the helper of each to be honest. The caps of "
            "different helpers add up."
        )
    return {
        "server_sees_updates": False,
        "epsilon_against": {
            "server": spent.epsilon,
            "helper": spent.epsilon,
            "outsiders": outsiders,
        },
        "who_sees_what": [
            f"The server sees {_SEES['server']}. With an honest helper, {own} against it. {cap}",
            f"The helper sees {_SEES['helper']}. With an honest server, {own} against it, even if "
            "it sees every model.",
            "Anyone else may see every round's model and who took part. With both servers honest, "
            f"their noises add up, and ε = {format_epsilon(outsiders)}.",
        ],
    }


def helpers_parties(spent: Guarantee, cap: Cap) -> dict[str, Any]:
    """Return the same fields for a helper's own charges, which show only its own noise."""
    return {
        "server_sees_updates": False,
        "epsilon_against": {"server": cap.epsilon if spent.delta >= cap.delta else math.inf},
        "who_sees_what": [
            f"The server sees {_SEES['server']}. Against it, and so against anyone who sees only "
            f"its models, the cap of {cap} holds. The runs so far cost ε = "
            f"{format_epsilon(spent.epsilon)}, if each was fixed beforehand.",
            f"This helper sees {_SEES['helper']}.",
        ],
    }


def not_covered(caveats: Collection[str]) -> list[str]:
    """Return what no ε against either server covers."""
    browsers = [
        f"Browser devices, against the {host}, since it supplied the page's code."
        for host in _hosts(caveats)
    ]
    return [
        "The two servers colluding, or one party breaking into both.",
        *(browsers or ["Any browser device, against whoever supplied the code of its page."]),
        "Who took part, and when.",
        "A device that is offline, slow or out of memory because of its data. Uploads leave at a "
        "fixed time, but a device's other requests may show its load, and a browser's roughly how "
        "much text it stores.",
        "A person with two keys, each of which has a guarantee of its own.",
        "Accuracy: no server can check an update, so one false upload can spoil a round.",
    ]


def _hosts(caveats: Collection[str]) -> list[str]:
    return [host for host in ("server", "helper") if f"{host}_page" in caveats]
