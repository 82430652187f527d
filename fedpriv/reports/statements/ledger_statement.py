"""The privacy statement of a ledger alone, such as the one that the Flower strategy writes.

A ledger knows its releases and their caveats. It knows neither the model, nor the number of users,
nor where they trained, and the statement says so.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fedpriv.accounting.caveats import HELPERS_OWN, are_all_masked
from fedpriv.accounting.charge import Charge
from fedpriv.accounting.ledger import Ledger
from fedpriv.accounting.total import Total
from fedpriv.errors import InputError
from fedpriv.privacy.release import ZERO_OUT
from fedpriv.reports.statements import two_servers
from fedpriv.reports.statements.plain_words import Circumstances
from fedpriv.reports.statements.statement import (
    Statement,
    assumptions,
    not_covered,
    statement_fields,
    unit,
)
from fedpriv.reports.statements.statement_text import NEIGHBOURS

DEFAULT_DELTA = 1e-6
_CIRCUMSTANCES = Circumstances(
    data="A ledger does not record which data the model was trained on.",
    trust=(
        "It relies on whoever added the noise, who saw each user's contribution before that, "
        "and must keep secret who took part in each round."
    ),
)


@dataclass(frozen=True, kw_only=True)
class _Setting:
    """What a statement says of the place where its releases were made."""

    holder: str  # which data are one user's
    trust_model: str
    assumptions: tuple[str, ...] = ()
    not_covered: tuple[str, ...] = ()


_ON_NODES = _Setting(
    holder="everything on one Flower node, or in a simulation under one user id",
    trust_model=(
        "The server is trusted, with its SuperLink. Under the Flower strategy it sees who was "
        "sampled and each node's trained model, before any clipping or noise. The ledger does "
        "not say whether the nodes were simulated; machines that simulate them see their "
        "data too. The guarantee holds against anyone who sees only every round's model."
    ),
    assumptions=("Whether a node is connected, and replies in time, depends on no other user.",),
    not_covered=(
        "Anything else that the app sent, logged or published, such as its nodes' metrics.",
    ),
)
_ON_ONE_MACHINE = _Setting(
    holder="all of the data under one user id",
    trust_model=(
        "The machine that made the releases is trusted. It read all of the users' data. The "
        "guarantee holds against anyone who sees only what was released."
    ),
)

_MASKED = _Setting(holder="everything on one enrolled device", trust_model=two_servers.TRUST_MODEL)


def ledger_statement(ledger: Ledger, delta: float | None, path: Path | None = None) -> Statement:
    """Return the statement of every release in a ledger, by default at its cap's δ."""
    charges, caveats = list(ledger), ledger.caveats()
    if charges and all(c.scope and HELPERS_OWN in c.scope.caveats for c in charges):
        return helper_statement(ledger, path, delta)
    if delta is None and ledger.cap is not None:
        delta = ledger.cap.delta
    elif delta is None:
        delta = DEFAULT_DELTA
        caveats["default_delta"] = (
            f"The ledger stores no δ, so ε is stated at the default of {DEFAULT_DELTA:g}. Give "
            "your own with --delta."
        )
    total, runs = Total.of(ledger, delta), {charge.run for charge in charges}
    has_total = ledger.cap is not None or len(runs) > 1
    setting = _setting(charges)
    about = (
        replace(_CIRCUMSTANCES, trust=two_servers.trust(caveats))
        if setting is _MASKED
        else _CIRCUMSTANCES
    )
    fields = statement_fields(charges, ledger.costs(), total.guarantee, caveats, about, None)
    if setting is _MASKED:
        fields |= two_servers.parties(ledger.costs(), total.guarantee, None, runs)
    return Statement(
        **fields,
        run_id=next(iter(runs)) if len(runs) == 1 else None,
        model_sha256=None,
        provenance=["A ledger does not record the SHA-256 of a model."],
        unit=unit(caveats, setting.holder),
        shared_ledger=asdict(total) if has_total else None,
        shared_ledger_path=None if path is None else str(path),
        trust_model=setting.trust_model,
        assumptions=[
            "The model came from these releases alone. A ledger does not identify its model.",
            *assumptions(charges, caveats, "the ledger does not show how they were found"),
            *setting.assumptions,
        ],
        not_covered=[*setting.not_covered, *not_covered(caveats)],
    )


def helper_statement(ledger: Ledger, path: Path | None, delta: float | None = None) -> Statement:
    """Return a helper's statement of all that it has answered. It takes no word of the server's."""
    charges, caveats = list(ledger), ledger.caveats()
    if (cap := ledger.cap) is None:
        raise InputError("These are a helper's charges without its cap; give its own ledger.")
    total = Total.of(ledger, delta or cap.delta)
    about = Circumstances(
        data="A helper knows neither the data nor the model.", trust=two_servers.helpers_trust(cap)
    )
    fields = statement_fields(charges, ledger.costs(), total.guarantee, caveats, about, None)
    fields["neighbours"] = NEIGHBOURS[ZERO_OUT]  # even before its first charge
    return Statement(
        **fields,
        **two_servers.helpers_parties(total.guarantee, cap),
        run_id=None,
        model_sha256=None,
        provenance=["Its clip norms are in the integer units of the masked uploads."],
        unit=unit(caveats, "everything on one device that has this helper's key"),
        shared_ledger=asdict(replace(total, neighbours=ZERO_OUT, notes=[])),
        shared_ledger_path=None if path is None else str(path),
        trust_model=two_servers.HELPERS_TRUST_MODEL,
        assumptions=[
            *two_servers.ASSUMPTIONS,
            "Each update depends on the data of its own device alone.",
            "Floating-point noise is close enough to Gaussian.",
        ],
        not_covered=[
            *two_servers.not_covered(caveats),
            "Whatever a device sent before it had this helper's key, or with another helper's.",
        ],
    )


def _setting(charges: list[Charge]) -> _Setting:
    """Return where the releases may have been made. Only rounds involve any nodes."""
    if are_all_masked(charge.scope for charge in charges):
        return _MASKED
    are_rounds = {charge.release.kind == "round" for charge in charges}
    if False not in are_rounds:
        return _ON_NODES
    if True not in are_rounds:
        return _ON_ONE_MACHINE
    others = " The machines that made the releases other than rounds read all of the users' data."
    return replace(_ON_NODES, trust_model=_ON_NODES.trust_model + others)
