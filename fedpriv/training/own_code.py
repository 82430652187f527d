"""Telling a user's own modules from installed packages."""

import sysconfig
from pathlib import Path
from types import ModuleType


def is_own_code(module: ModuleType) -> bool:
    """Say whether a module is the user's own code rather than fedpriv or an installed package."""
    if module.__name__.partition(".")[0] == "fedpriv":
        return False
    if module.__name__ == "__main__":  # which in a notebook has no file
        return True
    places = [vars(module).get("__file__"), *vars(module).get("__path__", ())]
    paths = [Path(place) for place in places if isinstance(place, str)]
    return any(
        not path.is_relative_to(sysconfig.get_path("stdlib"))
        and not {"site-packages", "dist-packages"} & set(path.parts)
        for path in paths
    )
