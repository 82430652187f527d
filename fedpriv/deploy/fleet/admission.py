"""Which keys the server lets in, as the roster has them at each moment."""

from collections.abc import Mapping

from fedpriv.deploy.certificates import from_pem
from fedpriv.deploy.server.folder import ServerFolder


class Admission:
    """Reads the roster again whenever its file has changed."""

    def __init__(self, folder: ServerFolder) -> None:
        self._folder = folder
        self._loaded: tuple[object, Mapping[str, str]] = (None, {})

    def __len__(self) -> int:
        return len(self._names())

    def name_of(self, public_key: bytes) -> str | None:
        """Return the name under which a key in PEM is enrolled, or None."""
        return self._names().get(from_pem(public_key) or "")

    def _names(self) -> Mapping[str, str]:
        if (stamp := self._folder.roster_stamp()) != self._loaded[0]:
            devices = self._folder.roster().devices
            self._loaded = (stamp, {key: name for name, key in devices.items()})
        return self._loaded[1]
