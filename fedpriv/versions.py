"""Which code is running: fedpriv's own version, and those of the libraries behind its results."""

import hashlib
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

_SOURCE_SUFFIXES = (".py", ".h", ".cpp")
_LIBRARIES = ("torch", "flwr", "dp-accounting", "numpy")


def package_version() -> str:
    """Return what `fedpriv --version` prints, such as 0.1.0."""
    return metadata.version("fedpriv-device" if is_light_install() else "fedpriv")


def is_light_install() -> bool:
    """Say whether this is the distribution for devices, which lacks most dependencies."""
    return not any(metadata.distributions(name="fedpriv"))


@cache
def running_source() -> str:
    """Return a short hash of fedpriv's source, such as 3f9c2a71be04.

    Many commits share one package version, and an installed copy has no git history.
    """
    return source_digest(Path(__file__).parent)


def source_digest(package: Path) -> str:
    """Return a short hash of the source files in a folder, wherever it is installed."""
    sources = {
        path.relative_to(package).as_posix(): path
        for path in package.rglob("*")
        if path.suffix in _SOURCE_SUFFIXES and not path.name.startswith(".")
    }
    digest = hashlib.sha256()
    for name in sorted(sources):
        content = sources[name].read_bytes().replace(b"\r\n", b"\n")
        digest.update(name.encode() + hashlib.sha256(content).digest())
    return digest.hexdigest()[:12]


@cache
def library_versions() -> dict[str, str]:
    """Return the versions of Python and of the libraries that train and account, importing none."""
    libraries = {name: metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **libraries}
