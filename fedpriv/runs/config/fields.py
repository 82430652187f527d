"""How a setting is declared: its default, its help, its limits and its traits."""

from enum import Flag, auto
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Trait(Flag):
    """What the rest of fedpriv needs to know of a setting. Sets of names derive from these."""

    NONE = 0
    TRANSIENT = auto()  # it changes nothing that is released, and is not stored with the run
    OF_TASK = auto()  # it is refused unless the task family says that it reads it
    OF_MECHANISM = auto()  # it is refused unless the mechanism has a field of its name
    NOISE = auto()  # it is one way to give the noise, and decides the others
    PATH = auto()  # it can name a file or a folder, which may have moved when a run resumes
    INHERITED = auto()  # a run takes it over from the run that `init` names
    NOT_CARRIED_OVER = auto()  # nobody expects it to stay as it was in that run
    FOR_NODES = auto()  # Flower's simulation nodes are sent it, so it must be no secret
    HOOK = auto()  # it can be a function, or the name of one
    SIMULATION_ONLY = auto()  # a deployment has no use for it
    PRETRAINING_ONLY = auto()  # only `fedpriv pretrain` takes it


class Group(BaseModel):
    """Some settings that belong together. A function takes the group that it needs."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    heading: ClassVar[str]  # in --help and in the manual
    shared_traits: ClassVar[Trait] = Trait.NONE  # of all of its settings

    @classmethod
    def names(cls) -> frozenset[str]:
        """Return the names of its settings."""
        return frozenset(cls.model_fields)

    @classmethod
    def traits(cls, name: str) -> Trait:
        """Return the traits of one of its settings."""
        declared: Any = cls.model_fields[name].json_schema_extra
        return cls.shared_traits | Trait(declared["traits"])


def setting(default: Any, description: str, traits: Trait = Trait.NONE, **limits: Any) -> Any:
    """Declare a field of a group. `limits` are pydantic's, such as ge=0."""
    return Field(
        default, description=description, json_schema_extra={"traits": traits.value}, **limits
    )


def _as_list(value: Any) -> Any:
    """Take one number, or several with commas between, for a list."""
    if isinstance(value, str):
        return value.split(",")
    return [value] if isinstance(value, int | float) else value


def _with_commas(value: Any) -> Any:
    """Take a list of names for the text that has commas between them."""
    if not isinstance(value, list | tuple | range):
        return value
    names = list(map(str, value))
    if len(names) < 2 or any("," in name for name in names):
        raise ValueError("list at least two names, none of which has a comma")
    return ",".join(names)


Count = Annotated[int, Field(ge=1)]
Column = Annotated[str, Field(coerce_numbers_to_str=True)]
Names = Annotated[str, Field(coerce_numbers_to_str=True), BeforeValidator(_with_commas)]
Positive = Annotated[float, Field(gt=0)]
Numbers = Annotated[list[float], BeforeValidator(_as_list)]
