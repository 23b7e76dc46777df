"""The default process group."""

from __future__ import annotations

from typing import NamedTuple

from ..row import Row
from .shapes import lazy_object

_c10d = lazy_object("torch.distributed.distributed_c10d")


class _Group(NamedTuple):
    """The group itself is not held, as that would keep its port bound."""

    backend: str
    size: int
    rank: int

    def __repr__(self) -> str:
        return f"rank {self.rank} of {self.size}" + ("" if self.backend == "undefined" else f" on {self.backend}")

    @property
    def is_fake(self) -> bool:
        return all(part.rpartition(":")[2] == "fake" for part in self.backend.split(","))


def _group() -> _Group | None:
    world = _c10d()._world
    group = world.default_pg
    return None if group is None else _Group(str(world.pg_map.get(group, ["unknown"])[0]), group.size(), group.rank())


def _set_group(wanted: _Group | None) -> None:
    """A real group of several ranks stays, as destroying it can wait for ever on another. None can be made again."""
    now = _group()
    if wanted is None and now is not None and (now.size == 1 or now.is_fake):
        _c10d().destroy_process_group()


SETTINGS = [
    Row(
        "default process group",
        _group,
        _set_group,
        feature="torch.distributed.init_process_group",
        api="torch.distributed.init_process_group",
    )
]
