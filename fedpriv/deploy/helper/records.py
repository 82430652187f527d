"""The helper's policy, ledger and disk, as the protocol asks for them."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from fedpriv.accounting.accountants import account
from fedpriv.accounting.caveats import HELPERS_OWN
from fedpriv.accounting.charge import Scope
from fedpriv.deploy.helper.folder import HelperFolder
from fedpriv.durable import replace_file, reserved_space
from fedpriv.errors import InputError
from fedpriv.privacy.mechanism import RunSize
from fedpriv.privacy.release import Release
from fedpriv.privacy.secure_aggregation.description import Description, RefusedError
from fedpriv.privacy.secure_aggregation.helper import Memory, next_release
from fedpriv.privacy.secure_aggregation.sealing import KEY_BYTES
from fedpriv.runs.store.checkpoint import checksum

_VERSION = "1"
_KEPT_MECHANISMS = 16
_ROOM_FOR_NEW_DEVICES = 10_000


class FolderRecords:
    """Each mechanism's memory is one file, named by its digest."""

    def __init__(self, folder: HelperFolder, tell: Callable[[str], None]) -> None:
        self._folder, self._ledger, self._tell = folder, folder.ledger(), tell
        self._cap = folder.card().cap

    def require_allowed(self, description: Description) -> None:
        """Refuse a model that is too large, or a run that costs too much."""
        policy, parameters = self._folder.policy(), description.length - 1
        if parameters > policy.most_parameters:
            raise RefusedError(
                f"The helper's policy allows models of {policy.most_parameters:,} parameters, and "
                f"this one has {parameters:,}. Its operator can raise that."
            )
        size = RunSize(users=1, users_per_round=1, rounds=description.steps)
        cost = description.mechanism.total_cost(size, description.noise_multiplier)
        spent = self._folder.ledger().costs()  # read anew, which refuses one that has been lost
        if not self._cap.admits(spent + Counter(cost)):
            raise RefusedError(
                f"The helper's cap of {self._cap} has room only for "
                f"{self._cap.room_in_words(spent)}. Lower `epsilon`, or use more noise."
            )
        whole = account(cost, self._cap.delta)
        if policy.largest_epsilon is not None and not whole.epsilon <= policy.largest_epsilon:
            raise RefusedError(
                f"The helper's policy allows ε = {policy.largest_epsilon:g} for a run, and this "
                f"one has {whole}. Lower `epsilon`, or use more noise."
            )
        self._tell(f"Mechanism {_name(description)} begins: {description.steps:,} rounds, {whole}.")

    def has_room(self, memory: Memory) -> bool:
        """Say whether the open step fits under the cap, and its memory on the disk."""
        description = memory.description
        if memory.step >= description.steps:
            return False
        buffers = len(description.mechanism.buffer_parameters[0])
        size = (8 * buffers + 4) * description.length
        size += (KEY_BYTES + 16) * (len(memory.turns) + _ROOM_FOR_NEW_DEVICES)
        try:
            self._ledger.require_room({next_release(memory).cost: 1})
            with reserved_space(self._folder.mechanisms, size):
                return True
        except (InputError, OSError) as error:
            self._tell(f"Mechanism {_name(description)} cannot go on. {error}")
            return False

    def charge(self, release: Release) -> None:
        """Append to the ledger, which checks its cap and the step under its own lock."""
        mechanism, step = release.history or ("", 0)
        self._ledger.charge(release, mechanism, Scope(caveats=(HELPERS_OWN,)))
        self._folder.note_charges(len(self._ledger))
        self._tell(f"Mechanism {mechanism[:8]} is charged for round {step + 1:,}.")

    def charged_steps(self, digest: bytes) -> int:
        """Return how many steps of a mechanism the ledger has."""
        return sum(charge.run == digest.hex() for charge in self._ledger)

    def store(self, memory: Memory) -> None:
        """Replace a mechanism's file."""
        description = memory.description
        if memory.step == 0:
            self._end_the_oldest()
        tensors = {
            "description": np.frombuffer(description.to_bytes(), np.uint8),
            "step": np.array([memory.step]),
            "answer": np.frombuffer(memory.answer, np.uint8),
            "keys": np.frombuffer(b"".join(memory.turns), np.uint8),
            "turns": np.array(list(memory.turns.values()), np.int64).ravel(),
            **{f"noise/{name}": values for name, values in memory.buffers.items()},
        }
        metadata = {"version": _VERSION, "checksum": checksum(description.digest.hex(), tensors)}
        content = safetensors.numpy.save(tensors, metadata)
        replace_file(self._path(description.digest), content, secret=True)

    def load(self, digest: bytes) -> Memory | None:
        """Read a mechanism's file. Its checksum also ties it to its name."""
        try:
            with safetensors.safe_open(self._path(digest), "numpy") as file:
                metadata = file.metadata()
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError, TypeError):
            return None
        if metadata != {"version": _VERSION, "checksum": checksum(digest.hex(), tensors)}:
            return None
        keys = map(bytes, tensors.pop("keys").reshape(-1, KEY_BYTES))
        turns = map(tuple, tensors.pop("turns").reshape(-1, 2).tolist())
        return Memory(
            description=Description.parse(tensors.pop("description").tobytes()),
            step=int(tensors.pop("step")[0]),
            answer=tensors.pop("answer").tobytes(),
            turns=dict(zip(keys, turns, strict=True)),
            buffers={name.removeprefix("noise/"): values for name, values in tensors.items()},
        )

    def _path(self, digest: bytes) -> Path:
        return self._folder.mechanisms / f"{digest.hex()}.safetensors"

    def _end_the_oldest(self) -> None:
        """Make room for one more mechanism. Those that are under way go last."""
        files = list(self._folder.mechanisms.glob("*.safetensors"))
        files.sort(key=lambda file: (_is_under_way(file), file.stat().st_mtime))
        for file in files[: max(len(files) - _KEPT_MECHANISMS + 1, 0)]:
            file.unlink()


def _is_under_way(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return any(name.startswith("noise/") for name in file.keys())  # noqa: SIM118
    except safetensors.SafetensorError:
        return False


def _name(description: Description) -> str:
    return description.digest.hex()[:8]
