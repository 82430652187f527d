"""run.json, which says what a run is."""

import uuid
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import tomli_w

from fedpriv.runs.config.constants import Constants
from fedpriv.runs.config.fields import Trait
from fedpriv.runs.config.groups import BenchmarkSettings, ImageSettings, TeacherSettings
from fedpriv.runs.config.settings import FIELDS, NOISE_SETTINGS, STORED, Settings, names_with
from fedpriv.versions import library_versions, package_version, running_source

# They came later, so a run that was stored without them never read them.
_LATER_SETTINGS = BenchmarkSettings.names() | ImageSettings.names() | {"network", "alphabet"}
_LATER_SETTINGS |= TeacherSettings.names() | {"public_start"}


@dataclass(frozen=True, kw_only=True)
class Distillation:
    """Generated text that a model has learnt from."""

    teacher: str  # the language model that wrote it
    prompts: str | None = None  # the path of their file, or None for the built-in ones
    public_start: str | None = None  # the name of the shipped model that brought it in

    def __str__(self) -> str:
        prompts = f"the prompts in {self.prompts}" if self.prompts else "fedpriv's built-in prompts"
        text = f"text that {self.teacher} generated from {prompts}"
        if self.public_start is None:
            return f"The model was pretrained on {text}."
        return f"The model began as the public start {self.public_start}, which learnt from {text}."


@dataclass(frozen=True, kw_only=True)
class Software:
    """The code that trained a run, from one of its rounds on."""

    first_round: int = 1
    version: str | None = None  # of fedpriv; None for a release that did not record it
    source: str | None = None  # a hash of fedpriv's source files
    libraries: dict[str, str] = field(default_factory=dict)

    @classmethod
    def running(cls, first_round: int = 1) -> "Software":
        """Return the code of this process."""
        return cls(
            first_round=first_round,
            version=package_version(),
            source=running_source(),
            libraries=library_versions(),
        )

    def __str__(self) -> str:
        if self.version is None:
            return "a fedpriv that did not record its version"
        return f"fedpriv {self.version} (source {self.source})"


@dataclass(frozen=True, kw_only=True)
class HelperFacts:
    """The second server of a run, as its own card describes it."""

    address: str
    fingerprint: str  # of its key and its cap
    epsilon: float  # its cap on everything that it ever answers
    delta: float


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of run.json. docs/run-folder.md describes it."""

    FORMAT: ClassVar[str] = "fedpriv-run"
    VERSION: ClassVar[int] = 2  # version 1 has fewer keys and settings, and reads as it is

    settings: dict[str, Any]  # flat
    own_task: bool
    # The settings that its task family does not read. They stay at their defaults.
    unused_settings: list[str] | None = None
    # The flat constants. They are written once, just before the first round.
    resolved: dict[str, Any] | None = None
    # The constants that this run, or one that it started from, counted in the data.
    counted: list[str] = field(default_factory=list)
    # The scores of a model that did not start at random. One that was not finite is None.
    initial_metrics: dict[str, Any] | None = None
    on_devices: bool = False
    helper: HelperFacts | None = None  # of a run on devices that has one
    pretraining: bool = False  # its own rounds use public data alone, and are not charged
    # "devices", "closed-early", "public", "unnamed-public" (data without user ids), "partition",
    # "test-overlap", "unnamed-test", "generated", "server-page" and "helper-page", if they are true
    # of this run or of one that it builds on.
    caveats: list[str] = field(default_factory=list)
    # The teachers behind this run's model, including those of the runs that it started from.
    distillations: list[Distillation] = field(default_factory=list)
    # Each data set on the Hub as it was named, and as hf:name@commit.
    revisions: dict[str, str] = field(default_factory=dict)
    # What the model's form follows from besides the settings, such as the classes of images.
    model_facts: dict[str, Any] | None = None
    # One hash of all the users in its test data, which tells whether two runs had the same.
    test_digest: str | None = None
    # What trained its rounds, with a further entry whenever other code resumed it.
    software: list[Software] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @cached_property
    def run_settings(self) -> Settings:
        """The stored settings, in their groups."""
        return Settings.from_flat(self.settings)

    @cached_property
    def constants(self) -> Constants:
        """The constants of a private run that has started."""
        return Constants.from_flat(self.resolved or {}, self.run_settings.privacy.mechanism)

    @property
    def is_masked(self) -> bool:
        """Whether its own rounds are aggregated with a helper, and do not just rehearse that."""
        return self.on_devices and self.run_settings.privacy.helper

    @property
    def effective_settings(self) -> dict[str, Any]:
        """The flat settings that the run reads, with the constants in the place of what is open."""
        values = self.run_settings.flat(STORED) | (self.resolved or {})
        return {name: values[name] for name in FIELDS if name in values and self.uses(name)}

    def uses(self, setting: str) -> bool:
        """Say whether the run's task family reads a setting."""
        if setting in _LATER_SETTINGS and setting not in self.settings:
            return False
        if self.unused_settings is not None:
            return setting not in self.unused_settings
        # Version 1 has no such list, and knew only text and users' own Tasks.
        return not self.own_task or setting not in names_with(Trait.OF_TASK) - {"task"}

    def to_toml(self) -> str:
        """Return a configuration that repeats the run. What it would derive again is a comment."""
        values = {name: v for name, v in self.effective_settings.items() if v is not None}
        comments = ""
        for name in ("users", "total_weight", "noise_multiplier", "delta", "bands", "noise"):
            if self.settings.get(name) is None and name in values:
                comments += f"# derived: {name} = {values.pop(name)}\n"
        if self.pretraining:  # these plan a private run, and `pretrain` would misread them
            for name in ("rounds", "users_per_round", *NOISE_SETTINGS):
                values.pop(name, None)
        return tomli_w.dumps(values) + comments
