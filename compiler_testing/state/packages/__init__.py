"""``watch_packages``: the state that a project keeps in its own modules."""

from __future__ import annotations

import functools
import importlib.util
import sys

from ..model import Row
from ..objects import namespace
from ..probes import catalogue
from ..table import Table
from .contents import Package
from .loggers import loggers_row


@functools.cache
def _rows(package: str) -> list[Row]:
    contents = Package(package)
    return [contents.row(f"package {package}"), loggers_row(package, contents.loggers)]


def _outermost(packages: tuple[str, ...]) -> list[str]:
    return sorted({name for name in packages if not any(name.startswith(f"{other}.") for other in packages)})


@functools.cache
def settings_with(packages: tuple[str, ...]) -> Table:
    """torch's rows, and after them those of the packages, which must not be restored under a leaked mode."""
    settings = catalogue().settings
    if not packages:
        return settings
    return Table([*settings.rows, *(row for package in _outermost(packages) for row in _rows(package))])


def state_names(packages: tuple[str, ...]) -> tuple[str, ...]:
    forms = ("package {}", "loggers of {}", "{}.*", "logging.getLogger('*")
    return tuple(form.format(package) for package in packages for form in forms)


def _can_be_found(package: str) -> bool:
    """As far as that can be told without an import."""
    name = ""
    for part in package.split("."):
        parent, name = name, f"{name}.{part}".lstrip(".")
        if name not in sys.modules:
            is_in_package = not parent or "__path__" in namespace(sys.modules[parent])
            return is_in_package and part.isidentifier() and importlib.util.find_spec(name) is not None
    return True


@functools.lru_cache(maxsize=256)
def check_package(package: str) -> None:
    top = package.partition(".")[0]
    if package == "torch" or top == "compiler_testing" or top in ("builtins", "sys", "importlib"):
        raise ValueError(
            f"watch_packages names {package!r}, which does not survive having all its variables put back. "
            "torch's state is watched already. Name your own package."
        )
    if not package or not _can_be_found(package):
        raise ValueError(
            f"watch_packages names {package!r}, which cannot be imported. Give the name that you import, "
            "such as 'mylib' or 'mylib.registry', and have it on sys.path before the tests start."
        )
