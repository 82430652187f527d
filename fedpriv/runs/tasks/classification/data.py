"""The users of a run on images or on characters."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedpriv.data.spellings import Spellings
from fedpriv.runs.store.public_ids import Keys
from fedpriv.runs.store.run_store import RunStore
from fedpriv.runs.tasks.classification.overlap import Side, check_overlap
from fedpriv.runs.tasks.family import TaskData

if TYPE_CHECKING:
    from fedpriv.training.task import Task


@dataclass(kw_only=True)
class ClassificationData(TaskData):
    """A task, with the public description from which nodes and devices build its model."""

    run: RunStore
    task: "Task"
    model: Mapping[str, Any]
    store: Path  # the folder of the training users
    scored_ids: Spellings

    def private_task(self) -> "Task":
        return self.task

    def check_devices(self, enrolled: Keys) -> None:
        devices = Side(ids=Spellings.of_keys(enrolled))
        check_overlap(self.run, devices, Side(ids=self.scored_ids), " on devices")

    def describe_for_nodes(self) -> Any:
        return {"store": str(self.store), "model": self.model}

    def describe_for_devices(self) -> str:
        """Return a part of the messages; `fedpriv.federation.wire` says how they may change."""
        return json.dumps({"family": self.run.settings.architecture.preset, "model": self.model})
