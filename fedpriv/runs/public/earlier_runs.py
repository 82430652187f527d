"""Checking public users against the private users of the runs that a model builds on."""

from collections.abc import Iterable

from fedpriv.accounting.ledger import Ledger
from fedpriv.runs.store.ancestry import lineage, origins
from fedpriv.runs.store.public_ids import Keys, require_apart
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.family import TaskData


def check_earlier_runs(
    run: RunStore, charged: Iterable[Ledger], data: TaskData, public: Keys
) -> set[str]:
    """Refuse public users whom these charges protect, and return a caveat if some are unknown.

    No folder lists private users, so the task family reads them from the earlier runs' data.
    """
    unchecked = {charge.run for ledger in charged for charge in ledger} - {run.manifest.id}
    for earlier in lineage(origins(run.settings)):
        if earlier.id in unchecked and (private := data.protected_by(earlier)) is not None:
            require_apart(private, public)
            unchecked.remove(earlier.id)
    return {"unnamed-public"} if unchecked else set()
