"""What a statement says of secure aggregation: who sees what, and ε against each of them."""

from collections.abc import Collection
from typing import Any

from fedpriv.accounting.accountants import Guarantee, account, format_delta, format_epsilon
from fedpriv.accounting.two_servers import against_outsiders
from fedpriv.privacy.release import Costs
from fedpriv.runs.store.manifest import HelperFacts

TRUST = (
    "Two servers shared the work, and neither saw any one device's update. The guarantee holds "
    "against either of them, but not if the two collude."
)
TRUST_MODEL = (
    "One of the two servers must be honest, and it does not matter which. Each adds all of the "
    "noise that ε needs. The protocol is fedpriv's own arrangement of standard parts, and has had "
    "no outside review."
)
HELPERS_TRUST = (
    "It holds against the server, however that misbehaves, as long as this helper keeps its key "
    "secret and its ledger whole."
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


def parties(costs: Costs, spent: Guarantee, helper: HelperFacts | None) -> dict[str, Any]:
    """Return the statement's fields for the server's charges, all of which were masked."""
    outsiders = account(against_outsiders(costs), spent.delta).epsilon
    own = f"ε = {format_epsilon(spent.epsilon)}"
    cap = "The helper's cap bounds that and all else that the server ever asks of it."
    if helper is not None:
        cap = (
            f"Whatever else it asks of the helper at {helper.address} (fingerprint "
            f"{helper.fingerprint}), that helper's cap keeps the total within ε = "
            f"{helper.epsilon:g} at δ = {format_delta(helper.delta)}."
        )
    return {
        "server_sees_updates": False,
        "epsilon_against": {
            "server": spent.epsilon,
            "helper": spent.epsilon,
            "outsiders": min(outsiders, spent.epsilon),
        },
        "who_sees_what": [
            f"The server sees {_SEES['server']}. With an honest helper, {own} against it. {cap} "
            "The helper's own statement confirms that without relying on this one.",
            f"The helper sees {_SEES['helper']}. With an honest server, {own} against it, even if "
            "it sees every model.",
            "Anyone else may see every round's model and who took part. With both servers honest, "
            f"their noises add up, and ε = {format_epsilon(min(outsiders, spent.epsilon))}.",
        ],
    }


def helpers_parties(spent: Guarantee) -> dict[str, Any]:
    """Return the same fields for a helper's own charges, which show only its own noise."""
    return {
        "server_sees_updates": False,
        "epsilon_against": {"server": spent.epsilon},
        "who_sees_what": [
            f"The server sees {_SEES['server']}. Against it, and so against anyone who sees only "
            f"its models, ε = {format_epsilon(spent.epsilon)} so far.",
            f"This helper sees {_SEES['helper']}.",
        ],
    }


def not_covered(caveats: Collection[str]) -> list[str]:
    """Return what no ε against either server covers."""
    browsers = (
        "Browser devices, against whichever operator supplied the page's code. A page that the "
        "helper hosts protects them against the server, if they have checked its address."
    )
    if "server_page" in caveats:
        browsers = "Browser devices, against the server, since it supplied the page's code."
    return [
        "The two servers colluding, or one party breaking into both.",
        browsers,
        "Who took part, and when.",
        "A device that is offline, slow or crashes because of its data. Uploads leave at a fixed "
        "time, but training that overruns it can still slow the device down.",
        "A person with two keys, each of which has a guarantee of its own.",
        "Accuracy: no server can check an update, so one false upload can spoil a round.",
    ]
