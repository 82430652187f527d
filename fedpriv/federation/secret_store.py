"""Where a mechanism's secrets stay between rounds."""

import uuid

from fedpriv.privacy.mechanism import Secrets


class SecretStore:
    """Keeps them in memory. `runs.store.secrets` has the subclass that keeps them on disk.

    They are no part of the server's state, which may be shared, and may go back to an earlier
    round. Like the ledger, the secrets must only ever move forward.
    """

    def __init__(self, secrets: Secrets | None = None) -> None:
        self.current = secrets or Secrets(id=uuid.uuid4().hex)

    def begin_anew(self) -> None:
        """Leave the current history for a new one."""
        self.current = Secrets(id=uuid.uuid4().hex)

    def require_space(self, size: int) -> None:
        """Raise OSError unless secrets of so many bytes could be saved."""

    def save(self) -> None:
        """Make the current secrets last, once their round is charged."""

    def delete(self) -> None:
        """Forget them for good, once the run has ended."""
