"""A message to devices as static files, each named by its hash, which nginx can serve to all."""

import hashlib
import json
from collections.abc import Callable

import safetensors.numpy

from fedpriv.errors import InputError
from fedpriv.federation import wire

_FORMAT, _VERSION = "fedpriv-instruction", 1


def write_files(content: wire.Plain) -> tuple[str, dict[str, bytes]]:
    """Return the name of the instruction's own file, and all of its files by name."""
    model = safetensors.numpy.save(content.arrays) if content.arrays else None
    about = {
        "format": _FORMAT,
        "version": _VERSION,
        "records": content.records,
        "model": None if model is None else _name(model),
        "tensors": list(content.arrays),  # in the order of an update's values
    }
    instruction = json.dumps(about).encode()
    return _name(instruction), {_name(file): file for file in (instruction, model) if file}


def read_files(name: str, download: Callable[[str], bytes]) -> wire.Plain:
    """Fetch an instruction and its model."""

    def checked(name: str) -> bytes:
        if _name(content := download(name)) != name:
            raise InputError("A file from the server is damaged.")
        return content

    about = json.loads(checked(name))
    if (about["format"], about["version"]) != (_FORMAT, _VERSION):
        raise InputError("The server's instructions are of a later version; upgrade this device.")
    tensors = {} if about["model"] is None else safetensors.numpy.load(checked(about["model"]))
    return wire.Plain(about["records"], {key: tensors[key] for key in about["tensors"]})


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
