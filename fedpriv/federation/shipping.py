"""Packing the server's own trainer for its workers, on this machine or on others."""

import io
import pickle
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray import cloudpickle

from fedpriv.data.store import TokenStore
from fedpriv.errors import InputError
from fedpriv.training.recipe import Trainer


@dataclass(frozen=True)
class Parcel:
    """A pickled trainer. Ray keeps the buffers once a machine, in memory that workers share."""

    pickled: bytes
    buffers: list[NDArray[np.uint8]]

    def open(self) -> Trainer:
        """Rebuild the trainer; its arrays are read-only views of the buffers."""
        trainer: Trainer = pickle.loads(self.pickled, buffers=self.buffers)
        return trainer


class _PortablePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, TokenStore):  # by content, not by the path of its files
            return object.__new__, (TokenStore,), vars(item)
        return super().reducer_override(item)


def pack(trainer: Trainer, *, portable: bool) -> Parcel:
    """Pickle a trainer; a `portable` one needs none of this machine's files but its packages."""
    strays = [
        module
        for name, module in list(sys.modules.items())
        if name.isidentifier()
        and name not in ("__main__", "fedpriv")
        and getattr(module, "__name__", None) == name
        and (_is_local(module) if portable else not _is_importable(name))
    ]
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    for module in strays:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler = _PortablePickler if portable else cloudpickle.CloudPickler
        pickler(stream, protocol=5, buffer_callback=buffers.append).dump(trainer)
    except Exception as error:
        raise InputError(
            f"The task cannot be sent to workers ({error}). Open files, locks and connections "
            "when they are first used rather than up front, or set `workers` to 0."
        ) from error
    finally:
        for module in strays:
            cloudpickle.unregister_pickle_by_value(module)
    return Parcel(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])


def _is_importable(name: str) -> bool:
    return any(finder.find_spec(name, None) for finder in sys.meta_path)


def _is_local(module: ModuleType) -> bool:
    """Say whether a module is the user's own code rather than an installed package."""
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    paths = [Path(place) for place in places if isinstance(place, str)]
    return any(
        not path.is_relative_to(sysconfig.get_path("stdlib"))
        and not {"site-packages", "dist-packages"} & set(path.parts)
        for path in paths
    )
