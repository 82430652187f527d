"""The messages between a deployment's server and its devices, which are upgraded separately.

Every field that travels is named here. A message that states no version is of version 1. To change
the format:

- Put what a device may safely ignore into a record of its own, and keep the version. The first
  release refuses any further key in "shard".
- Raise the version for anything else, and go on reading the earlier ones. A server writes the
  lowest version that says what it must. Version 2 adds the names of hooks, and 3 masks.
- Never change the greeting, its answer or "protocol": they are how a mismatch gets explained.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedpriv.errors import InputError, require_count, require_number
from fedpriv.federation.messages import to_record, view_record
from fedpriv.federation.shards import Shard
from fedpriv.federation.turns import Terms
from fedpriv.privacy.arrivals import ArrivalCount
from fedpriv.privacy.clipping import Clipping, Update
from fedpriv.privacy.secure_aggregation.description import Description
from fedpriv.privacy.secure_aggregation.device import Upload
from fedpriv.training.hooks.spec import CLIENT_HOOKS
from fedpriv.training.layout import Arrays
from fedpriv.training.recipe import Recipe

VERSION = 3
_HOOKS_VERSION, _MASKS_VERSION = 2, 3
MOST_TRAINING_SECONDS = 3600
# What a device may answer to a greeting.
READY, OTHER_VERSION, OTHER_MODEL, OTHER_HOOKS = "ready", "version", "model", "hooks"
FORBIDDEN = "policy"  # only in answer to a greeting that has the run's terms
OTHER_HELPER = "helper"  # one of the two has none, or they have different ones

_RECIPE = (
    *("client_lr", "batch_size", "local_epochs"),
    *("single_step", "clip_every_batch", "l2_penalty"),
)
_FTRL = ("id", "step", "noise_multiplier", "min_separation", "max_participations")
_FLOAT = np.dtype("<f4")
PIECE_BYTES = 2**19  # Flower waits three minutes for a piece, which this takes at 25 kbit/s

Reply = dict[str, Any]  # the values of a device's one record


@dataclass(frozen=True)
class Plain:
    """An instruction or a greeting without Flower's types, so that it can be put into files."""

    records: dict[str, dict[str, Any]]
    arrays: Arrays

    @classmethod
    def of(cls, content: RecordDict) -> "Plain":
        """Take a message's content apart."""
        records = {name: dict(record) for name, record in content.config_records.items()}
        return cls(records, view_record(content.array_records.get("arrays", ArrayRecord())))

    def content(self) -> RecordDict:
        """Put it together again."""
        content = RecordDict({name: ConfigRecord(own) for name, own in self.records.items()})
        if self.arrays:
            content["arrays"] = to_record(self.arrays)
        return content


@dataclass(frozen=True, kw_only=True)
class MaskRequest:
    """What an instruction adds when the run has a helper."""

    description: Description
    step: int
    arrivals: ArrivalCount
    training_seconds: float  # after which a device uploads, whether it has finished or not

    def __post_init__(self) -> None:
        require_count("step", self.step, least=0)
        require_number("step", self.step, zero=True, most=self.description.steps - 1)
        require_number("training_seconds", self.training_seconds, most=MOST_TRAINING_SECONDS)


class VersionError(InputError):
    """The server's messages are of a version that this device cannot read."""


def require_sendable(recipe: Recipe) -> None:
    """Refuse a recipe that devices would not follow, because a part of it does not travel."""
    for field in fields(recipe):
        travels = field.name in (*_RECIPE, "clipping")
        if not travels and getattr(recipe, field.name) != field.default:
            raise InputError(f"Devices cannot be told `{field.name}`; leave it out.")


def version_for(hooks: Mapping[str, str], *, masked: bool = False) -> int:
    """Return the version that a run with these hooks needs of its devices."""
    if masked:
        return _MASKS_VERSION
    return _HOOKS_VERSION if hooks else 1


def read_hooks(content: RecordDict) -> dict[str, str]:
    """Return the names of the hooks in an instruction or a greeting. They are only compared."""
    _require_known_version(content)
    values = content.config_records.get(
        "hooks" if is_greeting(content) else "shard", ConfigRecord()
    )
    return {name: str(values[name]) for name in CLIENT_HOOKS if name in values}


def write_instruction(
    shard: Shard, arrays: ArrayRecord, ftrl: Mapping[str, Any] | None, hooks: Mapping[str, str]
) -> RecordDict:
    """Return the request to train. A value of None is left out, since Flower cannot carry it."""
    values: dict[str, Any] = {
        "task": shard.task,
        "users": [0],
        "weight_cap": shard.weight_cap,
        "local_seed": shard.local_seed,
        "clip_norm": shard.recipe.clipping.clip_norm,
        "mode": shard.recipe.clipping.mode,
        **{name: getattr(shard.recipe, name) for name in _RECIPE},
        **hooks,  # here, so that the first release refuses them rather than train without
    }
    given = {name: value for name, value in values.items() if value is not None}
    content = _versioned(version_for(hooks), arrays=arrays, shard=ConfigRecord(given))
    if ftrl is not None:
        content["ftrl"] = ConfigRecord({name: ftrl[name] for name in _FTRL})
    return content


def declare_noise(content: RecordDict, noise_multiplier: float) -> None:
    """Add to an instruction the noise that the server says it adds."""
    content["noise"] = ConfigRecord({"noise_multiplier": float(noise_multiplier)})


def declared_noise(content: RecordDict) -> float | None:
    """Return that noise multiplier. Earlier releases declare it only for DP-FTRL."""
    records: Any = content.config_records
    stated = [
        float(records[name]["noise_multiplier"]) for name in ("noise", "ftrl") if name in records
    ]
    return min(stated, default=None)


def read_instruction(content: RecordDict) -> tuple[Shard, dict[str, Any] | None]:
    """Return what to train, and the step of DP-FTRL if the server states one."""
    _require_known_version(content)
    records = content.config_records
    values: dict[str, Any] = {"batch_size": None, "weight_cap": None, **records["shard"]}
    clipping = Clipping(values["clip_norm"], values["mode"])
    shard = Shard(
        task=values["task"],
        users=[0],
        recipe=Recipe(clipping=clipping, **{name: values[name] for name in _RECIPE}),
        weight_cap=values["weight_cap"],
        local_seed=values["local_seed"],
    )
    return shard, {name: records["ftrl"][name] for name in _FTRL} if "ftrl" in records else None


def call_of(instruction: RecordDict) -> str | None:
    """Return the id of the notice's call that an instruction came with, if it did."""
    call = instruction.config_records.get("notice", ConfigRecord()).get("call")
    return None if call is None else str(call)


def ask_for_masks(instruction: RecordDict, request: MaskRequest) -> None:
    """Change an instruction into one that no device answers without a mask."""
    instruction["protocol"] = ConfigRecord({"version": _MASKS_VERSION})
    instruction.config_records["shard"]["masked"] = True  # or the first release would go ahead
    instruction["masks"] = ConfigRecord(
        {
            "description": request.description.to_bytes().hex(),
            "step": request.step,
            "count_share": request.arrivals.share,
            "training_seconds": float(request.training_seconds),
        }
    )


def is_masked(instruction: RecordDict) -> bool:
    """Say whether an instruction asks for a masked upload."""
    return "masks" in instruction


def read_mask_request(instruction: RecordDict) -> MaskRequest:
    """Return what `ask_for_masks` added, or raise."""
    _require_known_version(instruction)
    if not is_masked(instruction):
        raise InputError("The server asks for an unmasked update, and this device has a helper.")
    values: Any = instruction.config_records["masks"]
    return MaskRequest(
        description=Description.parse(bytes.fromhex(values["description"])),
        step=values["step"],
        arrivals=ArrivalCount(values["count_share"]),
        training_seconds=values["training_seconds"],
    )


def write_upload(upload: Upload) -> RecordDict:
    """Return a masked reply, which has no weight and no vote."""
    values: dict[str, Any] = {"version": 1, "update": upload.masked, "seed": upload.sealed}
    return RecordDict({"reply": ConfigRecord(values)})


def read_upload(content: RecordDict) -> Upload:
    """Return a masked reply's two parts, whose lengths are not checked; or raise."""
    values = content.config_records["reply"]
    masked, sealed = values["update"], values["seed"]
    if not (isinstance(masked, bytes) and isinstance(sealed, bytes)):
        raise ValueError("the reply is no masked upload")
    return Upload(masked, sealed)


def write_nothing() -> RecordDict:
    """Return the reply to a request that a device refuses whatever its data are."""
    return RecordDict({"reply": ConfigRecord({"version": 1})})


def write_update(
    instruction: RecordDict, update: Update, weight: float, within: bool
) -> RecordDict:
    """Return a device's reply, whose size follows from the instruction alone."""
    values: dict[str, Any] = {
        "version": 1,  # which no later version has changed
        "update": update.astype(_FLOAT).tobytes(),
        "weight": float(weight),
        "nonce": os.urandom(16),  # Flower would skip the upload of a reply that equals another
    }
    if instruction.config_records.get("shard", ConfigRecord()).get("mode") == "adaptive":
        values["within"] = bool(within)
    return RecordDict({"reply": ConfigRecord(values)})


def write_filler(instruction: RecordDict) -> RecordDict:
    """Return the reply of a device with nothing to say: NaN, which every server leaves out."""
    return write_update(instruction, np.full(_update_size(instruction), np.nan, _FLOAT), 0, False)


def _update_size(instruction: RecordDict) -> int:
    arrays = instruction.array_records.get("arrays", ArrayRecord()).values()
    return sum(math.prod(array.shape) for array in arrays if array.dtype.startswith("float"))


def most_pieces(instruction: RecordDict) -> int:
    """Return the number of pieces that a reply to this needs."""
    values = _update_size(instruction) + is_masked(instruction)  # which adds the count
    return max(math.ceil(values * _FLOAT.itemsize / PIECE_BYTES), 1)


def in_pieces(reply: Reply) -> Iterator[Reply]:
    """Cut a reply's update up for uploading. The first piece has the other values too."""
    update = reply.get("update", b"")
    # Flower keeps one copy of equal objects, and would skip their upload.
    yield reply | {"update": update[:PIECE_BYTES], "nonce": os.urandom(16)}
    for first in range(PIECE_BYTES, len(update), PIECE_BYTES):
        yield {"update": update[first : first + PIECE_BYTES], "nonce": os.urandom(16)}


def from_pieces(pieces: Sequence[ConfigRecord]) -> RecordDict:
    """Return the reply that was uploaded in these pieces, or raise."""
    first, *others = pieces
    if others:
        parts: list[Any] = [piece["update"] for piece in pieces]
        first["update"] = b"".join(parts)
    return RecordDict({"reply": first})


def read_update(content: RecordDict, *, weighted: bool) -> tuple[Update, float, float]:
    """Return a reply's update, weight and vote, none of them checked; or raise."""
    values: Any = content.config_records["reply"]
    if values.get("version", 1) != 1:
        raise ValueError("the reply is of an unknown version")
    within = values.get("within")
    return (
        np.frombuffer(values["update"], _FLOAT),
        float(values["weight"]) if weighted else 1.0,
        within - 0.5 if isinstance(within, bool) else 0,
    )


def write_greeting(task: str, sizes: Sequence[int], hooks: Mapping[str, str]) -> RecordDict:
    """Return the question whether a device could train a model. No version trains on getting it."""
    greeting = ConfigRecord({"task": task, "sizes": list(sizes)})
    content = _versioned(version_for(hooks), greeting=greeting)
    if hooks:
        content["hooks"] = ConfigRecord(dict(hooks))
    return content


def state_terms(greeting: RecordDict, terms: Terms) -> None:
    """Add to a greeting what the run will ask for."""
    greeting["terms"] = ConfigRecord({k: v for k, v in vars(terms).items() if v is not None})


def stated_terms(greeting: RecordDict) -> Terms | None:
    """Return those terms. Earlier releases state none."""
    stated: Any = greeting.config_records.get("terms")
    if stated is None:
        return None
    return Terms(clip_norm=stated.get("clip_norm"), noise_multiplier=stated["noise_multiplier"])


def name_helper(greeting: RecordDict, public_key: bytes) -> None:
    """Add to a greeting the key of the run's helper. Devices only compare it with their own."""
    greeting["protocol"] = ConfigRecord({"version": _MASKS_VERSION})
    greeting["helper"] = ConfigRecord({"public_key": public_key.hex()})


def names_helper(greeting: RecordDict, public_key: bytes | None) -> bool:
    """Say whether a greeting names this helper, or for None no helper at all."""
    named = greeting.config_records.get("helper", ConfigRecord()).get("public_key")
    return named == (None if public_key is None else public_key.hex())


def is_greeting(content: RecordDict) -> bool:
    """Say whether a message is a greeting, of whatever version."""
    return "greeting" in content


def read_greeting(content: RecordDict) -> tuple[str, list[int]]:
    """Return the description of the server's task, and the lengths of its model's tensors."""
    _require_known_version(content)
    values: Any = content.config_records["greeting"]
    return values["task"], values["sizes"]


def write_answer(state: str) -> RecordDict:
    """Return the answer to a greeting."""
    return RecordDict({"reply": ConfigRecord({"version": VERSION, "state": state})})


def read_answer(content: RecordDict, needed: int) -> str:
    """Return a greeted device's state. The first release knows no greeting, and says nothing."""
    values = content.config_records.get("reply", ConfigRecord())
    version, state = values.get("version", 1), values.get("state", READY)
    if not isinstance(version, int) or version < needed:
        return OTHER_VERSION
    known = (READY, OTHER_MODEL, OTHER_HOOKS, OTHER_HELPER, FORBIDDEN)
    return str(state) if state in known else OTHER_VERSION


def _versioned(version: int, **records: ArrayRecord | ConfigRecord) -> RecordDict:
    return RecordDict({"protocol": ConfigRecord({"version": version}), **records})


def _require_known_version(content: RecordDict) -> None:
    version = content.config_records.get("protocol", ConfigRecord()).get("version", 1)
    if version not in range(1, VERSION + 1):
        raise VersionError(
            f"The server's messages are of version {version!r}, and this device reads only up to "
            f"version {VERSION}. Upgrade fedpriv on this device."
        )
