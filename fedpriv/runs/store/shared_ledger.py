"""Opening the ledger that several runs share."""

from pathlib import Path

from fedpriv.accounting.ledger import Ledger
from fedpriv.errors import InputError
from fedpriv.runs.config.groups import PrivacySettings
from fedpriv.runs.store.folder import RunFolder


def open_shared_ledger(privacy: PrivacySettings, own: Ledger) -> Ledger:
    """Open the shared ledger that the settings name, unless it lacks any of the `own` charges."""
    path = Path(str(privacy.ledger))
    if (owner := RunFolder(path.resolve().parent)).manifest.exists():
        raise InputError(f"`ledger` is inside the run {owner.path}; keep it outside of any.")
    if len(own) and not path.exists():
        raise InputError(
            f"{path} is missing, so the spent privacy is unknown; restore a copy. If it has "
            "moved, give its new path as `ledger`."
        )
    try:
        cap, delta = privacy.ledger_cap, privacy.delta
        shared = Ledger(path, cap=(cap, delta) if cap and delta else None)
    except OSError as error:
        raise InputError(
            f"Cannot keep a ledger in {path}: {error.strerror}. Give a file as `ledger`."
        ) from None
    if not shared.covers(own):
        raise InputError(f"{path} has lost some of this run's charges; restore a newer copy.")
    return shared
