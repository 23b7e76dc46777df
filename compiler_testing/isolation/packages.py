"""``watch_packages``: the tables of the state that a project keeps in its own modules and loggers."""

from __future__ import annotations

import functools
import importlib.util
import sys

from .._base.introspection import namespace
from .objects.contents import Package
from .rows.loggers import PackageLoggers
from .table import Table


@functools.cache
def _table(package: str) -> Table:
    contents = Package(package)
    loggers = PackageLoggers(package, contents.loggers)
    return Table([contents.row(f"package {package}"), loggers.row(f"loggers of {package}")])


def _outermost(packages: tuple[str, ...]) -> list[str]:
    return sorted({name for name in packages if not any(name.startswith(f"{other}.") for other in packages)})


def package_tables(packages: tuple[str, ...]) -> list[Table]:
    """Return a table for each package that is not inside another."""
    return [_table(package) for package in _outermost(packages)]


def state_names(packages: tuple[str, ...]) -> tuple[str, ...]:
    forms = ("package {}", "loggers of {}", "{}.*", "logging.getLogger('*")
    return tuple(form.format(package) for package in packages for form in forms)


def can_be_found(package: str) -> bool:
    """Whether a package can be imported, as far as that can be told without importing it."""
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
    if not package or not can_be_found(package):
        raise ValueError(
            f"watch_packages names {package!r}, which cannot be imported. Give the name that you import, "
            "such as 'mylib' or 'mylib.registry', and have it on sys.path before the tests start."
        )
