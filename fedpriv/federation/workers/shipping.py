"""Packing the server's own trainer for its workers, on this machine or on others."""

import io
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from ray import cloudpickle

from fedpriv.data.store import MappedStore
from fedpriv.errors import InputError
from fedpriv.training.own_code import is_own_code
from fedpriv.training.recipe import HealthCheck, Trainer


@dataclass(frozen=True)
class PackedTrainer:
    """A pickled trainer. Ray keeps the buffers once a machine, in memory that workers share."""

    pickled: bytes
    buffers: list[NDArray[np.uint8]]

    def open(self) -> Trainer:
        """Rebuild the trainer; its arrays are read-only views of the buffers."""
        contents: tuple[Trainer, HealthCheck | None] = pickle.loads(
            self.pickled, buffers=self.buffers
        )
        trainer, health_check = contents
        if health_check is not None:
            # Users' failures are silent. A machine that cannot read the data would drop whoever
            # it is given, and one user more or less would change who that is.
            health_check(trainer)
        return trainer


class _Pickler(cloudpickle.CloudPickler):
    portable = False

    def reducer_override(self, item: Any) -> Any:
        if self.portable and isinstance(item, MappedStore):  # by content, not by its files' path
            return object.__new__, (type(item),), vars(item)
        import torch  # not at the top: workers load this module, and the kernel needs no torch

        from fedpriv.training.cloning import is_frozen_weight, reduce_to_buffer

        if is_frozen_weight(item) and item.is_cpu and item.is_contiguous() and not vars(item):
            return reduce_to_buffer(item)  # or a worker would keep it twice, once as a pickle
        is_data = type(item) is torch.Tensor and item.layout == torch.strided
        if is_data and item.untyped_storage().nbytes() > item.nbytes:
            # Pickling one user's slice of a tensor would write out the whole tensor.
            return item.clone().__reduce_ex__(5)
        return super().reducer_override(item)  # type: ignore[no-untyped-call]


def pack(trainer: Trainer, health_check: HealthCheck | None, *, portable: bool) -> PackedTrainer:
    """Pickle a trainer; a `portable` one needs none of this machine's files but its packages."""
    strays = [
        module
        for name, module in list(sys.modules.items())
        if name.isidentifier()
        and name not in ("__main__", "fedpriv")
        and getattr(module, "__name__", None) == name
        and (is_own_code(module) if portable else not _is_importable(name))
    ]
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    for module in strays:
        cloudpickle.register_pickle_by_value(module)
    try:
        pickler: Any = _Pickler(stream, 5, buffers.append)  # type: ignore[no-untyped-call]
        pickler.portable = portable
        pickler.dump((trainer, health_check))
    except Exception as error:
        raise InputError(
            f"The task cannot be sent to workers ({error}). Open files, locks and connections "
            "when they are first used rather than up front, or set `workers` to 0."
        ) from error
    finally:
        for module in strays:
            cloudpickle.unregister_pickle_by_value(module)
    return PackedTrainer(
        stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    )


def _is_importable(name: str) -> bool:
    return any(finder.find_spec(name, None) for finder in sys.meta_path)
