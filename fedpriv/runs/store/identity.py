"""What traces a result back to its run: the run's id, the code that trained, the model's hash."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from fedpriv.errors import InputError
from fedpriv.runs.store.folder import RunFolder
from fedpriv.runs.store.manifest import Manifest, Software


@dataclass(frozen=True, kw_only=True)
class RunIdentity:
    """Which run this is, what trained it, and which model came of it."""

    run_id: str
    software: list[Software]  # in order; several if other code resumed the run
    model_sha256: str | None  # of model.safetensors; None if neither it nor its hash is there
    is_hash_recorded: bool  # the run wrote it down when it finished, rather than the reader now
    is_model_changed: bool = False  # the file is no longer the one that `model_sha256` is of
    parameters: int | None  # those that were trained

    @classmethod
    def of(cls, manifest: Manifest, model_sha256: str, parameters: int) -> "RunIdentity":
        """Return the identity of a run that has just finished."""
        return cls(
            run_id=manifest.id,
            software=manifest.software or [Software()],
            model_sha256=model_sha256,
            is_hash_recorded=True,
            parameters=parameters,
        )

    @property
    def version(self) -> str | None:
        """The version of the fedpriv that trained the latest round, if it was recorded."""
        return self.software[-1].version

    @property
    def libraries(self) -> dict[str, str]:
        """The versions of Python and the libraries in that round, if they were recorded."""
        return self.software[-1].libraries

    def facts(self) -> dict[str, Any]:
        """Return the keys that summaries, statements and exports share."""
        return {"run_id": self.run_id, "version": self.version, "model_sha256": self.model_sha256}

    def describe_software(self) -> str:
        """Return what trained the run, in words."""
        first, *later = self.software
        changes = (f"from round {each.first_round:,} on, {each}" for each in later)
        return "; ".join([str(first), *changes])

    def describe_model(self) -> str:
        """Return the model's hash in a sentence, with what it does not vouch for."""
        if self.model_sha256 is None:
            return "The SHA-256 of model.safetensors is unknown."
        if self.is_model_changed:
            return (
                "model.safetensors has been CHANGED since the run, and the guarantee says nothing "
                f"about it. The model that the run trained has the SHA-256 {self.model_sha256}."
            )
        text = f"The SHA-256 of model.safetensors is {self.model_sha256}."
        if not self.is_hash_recorded:
            text += " The run has recorded none, so that is of the file as it is now."
        return text


def read_identity(folder: RunFolder, manifest: Manifest) -> RunIdentity:
    """Return the identity of a stored run, finished or not. It writes nothing."""
    summary = read_summary(folder)
    recorded, found = summary.get("model_sha256"), file_sha256(folder.model)
    return RunIdentity(
        run_id=manifest.id,
        software=manifest.software or [Software()],
        model_sha256=recorded or found,
        is_hash_recorded=recorded is not None,
        is_model_changed=None not in (recorded, found) and found != recorded,
        parameters=summary.get("parameters") or _checkpoint_parameters(folder),
    )


def changed_model(folder: RunFolder, recorded: str | None) -> InputError:
    """Return the refusal of a model file that is not the run's."""
    return InputError(
        f"{folder.model} is not the model that this run trained, whose SHA-256 is {recorded}, so "
        "the run's guarantee says nothing about it. Restore the file from a copy."
    )


def read_summary(folder: RunFolder) -> Mapping[str, Any]:
    """Return the content of summary.json. An unfinished run has none."""
    try:
        return dict(json.loads(folder.summary.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def file_sha256(path: Path) -> str | None:
    """Return what `sha256sum` prints for a file, or None if there is none."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _checkpoint_parameters(folder: RunFolder) -> int | None:
    try:
        with safetensors.safe_open(folder.checkpoint, "numpy") as file:
            names = [name for name in file.keys() if name.startswith("arrays/")]  # noqa: SIM118
            return sum(math.prod(file.get_slice(name).get_shape()) for name in names)
    except (OSError, safetensors.SafetensorError):
        return None
