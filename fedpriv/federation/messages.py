"""Building Flower messages, and reading arrays from ones that cannot be trusted."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, MessageType, RecordDict
from numpy.typing import NDArray

from fedpriv.federation.link.message_internals import train_message
from fedpriv.training.layout import Arrays

_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_LONGEST_HEADER = 16_384  # bytes; NumPy refuses one beyond 10,000


def instruction(content: RecordDict, node: int, group: str) -> Message:
    """Return a train message for a node, inside one of Flower's runtimes or outside."""
    try:
        return Message(content, node, MessageType.TRAIN, group_id=group)
    except RuntimeError:  # outside a Flower runtime there is no run id
        return train_message(content, run=0, sender=0, node=node, group=group)


def to_record(arrays: Mapping[str, NDArray[Any]]) -> ArrayRecord:
    """Serialise named arrays."""
    return ArrayRecord({name: Array(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    """Deserialise the named arrays of a record that the server made."""
    return {name: array.numpy() for name, array in record.items()}


def view_record(record: ArrayRecord) -> Arrays:
    """Like `from_record`, but return read-only views of the record's bytes."""
    return {name: _view(array) for name, array in record.items()}


def read_array(array: Array, shape: tuple[int, ...]) -> NDArray[Any]:
    """Return a read-only view of a numeric array of the expected shape, or raise.

    Nothing is copied, so a reply can make the server neither allocate nor unpickle.
    """
    values = _view(array)
    if values.shape != shape or values.dtype.kind not in "fiu":
        raise ValueError("the array has the wrong shape or type")
    return values


def _view(array: Array) -> NDArray[Any]:
    stream = io.BytesIO(array.data[:_LONGEST_HEADER])
    shape, fortran_order, dtype = _HEADER_READERS[np.lib.format.read_magic(stream)](stream)
    values = np.frombuffer(array.data, dtype, offset=stream.tell())
    return values.reshape(shape, order="F" if fortran_order else "C")
