"""Watching the variables that even fresh copies of a hook share: those of classes and modules."""

import inspect
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fedpriv.errors import InputError
from fedpriv.training.hooks.digests import digest
from fedpriv.training.own_code import is_own_code

# By their owner, the variables that a user's data may have reached. They stay unfit in this
# process, even if the next run leaves them as they are.
_WRITTEN: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


class SharedStateError(InputError):
    """A hook has written to something that the next user would see."""


@contextmanager
def refusing_writes(shared: Iterable[Any]) -> Iterator[None]:
    """Raise if the block changes the user's own variables in some classes and modules."""
    owners = list(filter(_is_own, shared))
    before = [_variables(owner) for owner in owners]
    try:
        yield
    finally:
        for owner, old in zip(owners, before, strict=True):
            new, written = _variables(owner), _WRITTEN.setdefault(owner, set())
            written.update(name for name in new if new[name] != old.get(name))
            if names := sorted(written & new.keys()):
                raise SharedStateError(
                    f"A hook writes to '{names[0]}' through {owner.__name__}, so something carries "
                    "over between users, which voids the guarantee. Keep its state in local "
                    "variables or on self, and then restart Python."
                )


def _is_own(part: Any) -> bool:
    if isinstance(part, type | types.ModuleType):
        module = inspect.getmodule(part)
        return module is None or is_own_code(module)
    return False


def _variables(owner: Any) -> dict[str, str]:
    """Return a digest of each of the owner's variables, and of each global that its code names."""
    bases = filter(_is_own, reversed(owner.__mro__)) if isinstance(owner, type) else [owner]
    members = {name: value for base in bases for name, value in vars(base).items()}
    if isinstance(owner, type):
        for method in filter(inspect.isroutine, list(members.values())):
            if isinstance(function := inspect.unwrap(method), types.FunctionType):
                members |= _globals_of(function)
    return {
        name: digest(value)
        for name, value in members.items()
        if not (name.startswith(("__", "_abc_")) or inspect.ismodule(value))
    }


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that a function names, itself or through others of its module."""
    found: dict[str, Any] = {}
    waiting = [function.__code__]
    while waiting:
        code = waiting.pop()
        waiting += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        for name in (set(code.co_names) & function.__globals__.keys()) - found.keys():
            found[name] = value = function.__globals__[name]
            if getattr(value, "__globals__", None) is function.__globals__:
                waiting.append(value.__code__)
    return found
