"""A researcher's own steps of a user's training.

Each runs on one user's data alone and before the final clip, in `ClippedSum.add`. Whatever it
computes, it therefore cannot raise the sensitivity, as long as it carries nothing between users.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedpriv.errors import InputError, shown

CLIENT_OPTIMIZERS = ("sgd", "momentum", "adam")
CLIENT_HOOKS = ("client_optimizer", "local_update", "update_transform")


class OtherHooksError(InputError):
    """A server asks for other hooks than a device has, or can run."""


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What takes the place of plain local SGD, and what follows it."""

    # Each setting that is not at its default, with its function's name or its built-in choice.
    names: Mapping[str, str] = field(default_factory=dict)
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by setting
    # In the trial a function keeps its closure and its globals from one user to the next, as its
    # author may expect it to. The trial then sees whether it relies on that.
    on_trial: bool = False

    @property
    def replacing_sgd(self) -> str | None:
        """The setting that takes the place of SGD, if any. Only PyTorch can run it."""
        return next((name for name in self.names if name != "update_transform"), None)

    def without(self, setting: str) -> "Hooks":
        """Return the other hooks."""
        names = {name: value for name, value in self.names.items() if name != setting}
        functions = {name: self.functions[name] for name in self.functions.keys() & names.keys()}
        return replace(self, names=names, functions=functions)

    def as_asked(self, names: Mapping[str, str]) -> "Hooks":
        """Return a device's hooks for a server's run, if they are the same as the server's.

        A server may choose a built-in optimiser. A function must be one that the device was given,
        and its name is only ever compared.
        """
        own = dict(self.names)
        if "client_optimizer" not in own and names.get("client_optimizer") in CLIENT_OPTIMIZERS[1:]:
            own["client_optimizer"] = names["client_optimizer"]
        for setting in CLIENT_HOOKS:
            if own.get(setting) != names.get(setting):
                raise OtherHooksError(
                    f"The run's {setting} is {shown(names.get(setting))}, and this device's is "
                    f"{shown(own.get(setting))}. Give both the same code; a device runs none "
                    "that it was not started with."
                )
        return replace(self, names=own)


NO_HOOKS = Hooks()
