"""The users of a run on images or on characters."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.tasks.family import TaskData

if TYPE_CHECKING:
    from fedpriv.training.task import Task


class ClassificationData(TaskData):
    """A task, with the public description from which nodes and devices build its model."""

    def __init__(
        self,
        task: "Task",
        keys: Keys,
        family: str,
        model: Mapping[str, Any],
        store: Path | None = None,
    ) -> None:
        self._task, self.private_keys, self._store = task, keys, store
        self._description = {"family": family, "model": dict(model)}

    def private_task(self) -> "Task":
        return self._task

    def describe_for_nodes(self) -> Any:
        return self._description | {"store": str(self._store)}

    def describe_for_devices(self) -> str:
        return json.dumps(self._description)
