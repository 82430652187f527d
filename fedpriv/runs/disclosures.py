"""The small print of a run."""

import math
from collections.abc import Collection, Iterator

from fedpriv.accounting.ledger import Ledger
from fedpriv.runs.config import validate
from fedpriv.runs.folder import Manifest, RunFolder


def disclosures(
    manifest: Manifest, ledger: Ledger, folder: RunFolder | None, epsilon: float, *, evaluated: bool
) -> Iterator[str]:
    """Yield what a reader of the run's ε also needs to know."""
    settings, constants = validate(manifest.settings), manifest.resolved or {}
    releases = [charge.release for charge in ledger]
    if epsilon == math.inf:
        yield "NOT PRIVATE: a release behind this model had no noise, or δ is too small."
    if any(release.seeded for release in releases):
        yield "Seeded: the noise can be reproduced, so this is unfit for real private data."
    if imported := sum(charge.run != manifest.id for charge in ledger):
        yield f"ε includes {imported} releases from earlier runs."
    if settings.schedule or settings.clipping == "adaptive":
        yield "The clip norm and the noise changed during the run; the ledger has every round's."
    if settings.init_round is not None and settings.ledger is None:
        yield "Other forks of the same run are not counted; one shared ledger would add them."
    if any(release.kind == "vocabulary" for release in releases):
        yield "ε and δ include the private vocabulary."
    if mechanisms := {release.ftrl["id"] for release in releases if release.ftrl}:
        yield "Under DP-FTRL, ε protects a user's data but not the fact that they took part."
    if len(mechanisms) > 1:
        yield f"ε composes {len(mechanisms)} DP-FTRL mechanisms, each with its own limits."
    if "devices" in manifest.caveats:
        yield "The server saw each device's clipped update, and is trusted."
        if any(release.sampling_rate < 1 for release in releases):
            yield "ε does not hold against anyone who saw the cohorts, as in the server's traffic."
    if "closed-early" in manifest.caveats:
        yield "Rounds closed early: ε assumes that this did not change who was online later."
    if any(release.kind == "basis" for release in releases):
        yield "The basis was computed from private users' exact updates."
    yield from public_notes(manifest.caveats)
    if "public" in manifest.caveats and settings.ledger is not None:
        yield "Nor does the shared ledger's ε hold for them, whatever other runs did."
    if constants["delta"] > 1 / constants["users"]:
        yield "δ is above 1 / users, which allows a whole user's data to be exposed."
    names = {"users": "number", "total_weight": "total weight"}
    source = "the roster" if manifest.on_devices else "the data"
    if counted := [word for name, word in names.items() if name in manifest.counted]:
        yield f"The training users' {' and '.join(counted)} came from {source}: assumed public."
    if evaluated and manifest.own_task:
        yield "Whoever's data the task evaluates on is not protected."
    elif evaluated:
        scored = "validation and evaluation" if settings.validation else "evaluation"
        yield f"The users held out for {scored} are not protected."
    elif settings.preset is not None:
        yield "Nothing was evaluated on held-out users."
    if folder is not None and folder.diagnostics.exists():
        yield "Diagnostics are exact and NOT PRIVATE; do not share them."
    yield "Tuning and other runs on these users are not counted in this run's own ε."


def public_notes(caveats: Collection[str]) -> Iterator[str]:
    """Yield what is true of a model that public data went into."""
    if "public" in caveats:
        yield "The public data cost no budget, and nobody in them is protected."
    if "unnamed-public" in caveats:
        yield "Some public data could not be checked by user id: assumed free of private users."
