"""Federated learning with user-level differential privacy.

The names below are the public interface. They load on first use, so that importing fedpriv, or
planning a run, imports neither torch nor Flower.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedpriv.accounting.ledger import Ledger
    from fedpriv.accounting.planning import plan
    from fedpriv.api.auditing import audit
    from fedpriv.api.comparison import Comparison, compare
    from fedpriv.api.loading import load, statement
    from fedpriv.api.run import Run
    from fedpriv.api.simulation import simulate
    from fedpriv.errors import InputError
    from fedpriv.federation.strategy import DPFedAvg, DPFedSGD
    from fedpriv.training.task import Task

__all__ = [
    "Comparison",
    "DPFedAvg",
    "DPFedSGD",
    "InputError",
    "Ledger",
    "Run",
    "Task",
    "audit",
    "compare",
    "load",
    "plan",
    "simulate",
    "statement",
]

_HOMES = {
    "Comparison": "api.comparison",
    "DPFedAvg": "federation.strategy",
    "DPFedSGD": "federation.strategy",
    "InputError": "errors",
    "Ledger": "accounting.ledger",
    "Run": "api.run",
    "Task": "training.task",
    "audit": "api.auditing",
    "compare": "api.comparison",
    "load": "api.loading",
    "plan": "accounting.planning",
    "simulate": "api.simulation",
    "statement": "api.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fedpriv' has no attribute {name!r}")
    return getattr(import_module(f"fedpriv.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
