"""Collecting the tests' garbage before it piles up, and naming a test that leaves much memory in use.

A collection takes tenths of a second, so each step is taken only when a cheaper measure has grown: the memory in use,
then the same after a collection, then the buffers that are alive.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import gc
import mmap
from collections.abc import Callable, Iterable
from os import O_RDONLY, close, open, read  # taken now, so that no fake file system takes their place
from typing import Any

from ..._base.introspection import is_a
from ..._base.origin import LIBRARIES, Origin
from ...report.findings import MEMORY
from ..row import Leak
from ..rows import accelerators
from .holders import Sizes, Tally, on_the_stack, shared, variables

_MB = 2**20
#: The growth from which garbage is collected, and from which a test is named.
MUCH = 100 * _MB
# A count of buffers is reused while memory stays within this range. A stale, high count would hide a leak.
_DRIFT = range(-MUCH // 20, MUCH // 2)
_FIXTURES = "the wider fixtures"


class Amount(int):
    """A number of bytes. Its repr names the variable that holds most of them, if such a variable was found."""

    holder = ""

    def __repr__(self) -> str:
        return f"{round(self / _MB)} MB more" + (f", in {self.holder}" if self.holder else "")


def _in_use() -> Sizes:
    """Return the bytes that the process uses on the host (known only on Linux) and on each current card."""
    sizes = Sizes(accelerators.allocated())
    with contextlib.suppress(OSError):
        file = open("/proc/self/statm", O_RDONLY)
        resident, of_files = map(int, read(file, 200).split()[1:3])
        close(file)
        sizes["cpu"] = (resident - of_files) * mmap.PAGESIZE
    return sizes


def _much(sizes: Sizes) -> list[str]:
    return [device for device, size in sizes.items() if size >= MUCH]


def _return_free_memory() -> None:
    """Have the C library return free memory to the system, as it would otherwise count as used."""
    with contextlib.suppress(AttributeError, OSError, TypeError):  # only glibc can
        ctypes.CDLL(None).malloc_trim(0)


class _Heap:
    """What is known of the process's memory."""

    def __init__(self) -> None:
        self._floor = Sizes()  # the least in use since the last collection
        self._counted_at, self._held = Sizes(), dict[str, Sizes]()
        self._large_in_libraries: set[str] = set()
        self._elsewhere: Sizes | None = None  # the tensors that no test holds, as of the last search of the heap
        self._searched_at = 0

    def tidy(self, in_use_by_test: Callable[[], Iterable[Any]] = tuple) -> Sizes:
        """Collect garbage if memory has grown, and return the memory in use afterwards."""
        now = _in_use()
        self._floor = Sizes({device: min(size, self._floor.get(device, size)) for device, size in now.items()})
        for step in (_return_free_memory, gc.collect, _return_free_memory):
            if not _much(now - self._floor):
                return now
            step()
            now = _in_use()
        if "cuda" in _much(now - self._floor):
            accelerators.free_workspaces()
            now = _in_use()
        self._floor = now.copy()
        self._floor.subtract(Tally().reachable_from(in_use_by_test()))  # the test's objects will be garbage soon
        return now

    def _count(self, tally: Tally) -> dict[str, Sizes]:
        held = {name: sizes for name, value in variables([Origin.TESTS]) if (sizes := tally.reachable_from([value]))}
        return held | {_FIXTURES: tally.reachable_from(value for get in shared.values() for value in get())}

    def buffers(self, in_use: Sizes) -> dict[str, Sizes]:
        """Return the sizes of the live buffers, by the variable of the tests that holds them."""
        if in_use["cpu"] < self._searched_at - MUCH // 4:  # a count that is too high would hide a leak
            self._elsewhere = None
        if not self._held or in_use["cpu"] - self._counted_at["cpu"] not in _DRIFT:
            self._counted_at, self._held = in_use, self._count(Tally())
        return self._held

    def _in_libraries(self) -> tuple[Sizes, Sizes]:
        """Return the sizes of the libraries' newly large variables, and of their lists, sets and deques."""
        tally, first_uses, lists = Tally(), Sizes(), Sizes()
        self._count(tally)
        for name, value in variables(LIBRARIES):
            sizes = tally.reachable_from([value])
            if is_a(value, (list, set, collections.deque)):
                lists += sizes
            elif sizes.total() >= MUCH // 4 and name not in self._large_in_libraries:
                self._large_in_libraries.add(name)
                first_uses += sizes
        return first_uses, lists

    def explain(self, grown: Sizes, before: dict[str, Sizes], in_use_by_test: Iterable[Any]) -> list[Leak]:
        """List as leaks the part of a growth that is in lasting buffers, except for a library's first allocation."""
        tally = Tally()
        held = self._count(tally)
        left = grown - tally.reachable_from(in_use_by_test)
        left -= held.pop(_FIXTURES) - before[_FIXTURES]  # that memory is freed when the fixtures end
        if not _much(left):
            return []
        in_tests = sum(held.values(), before[_FIXTURES]) - sum(before.values(), Sizes())
        earlier, self._elsewhere = self._elsewhere, tally.other_tensors()
        self._searched_at = _in_use()["cpu"]
        buffers = in_tests + (self._elsewhere - (earlier or Sizes()))
        left["cpu"] = min(left["cpu"], buffers["cpu"])  # a device counts only live buffers by itself
        if _much(left):
            first_uses, lists = self._in_libraries()
            left -= first_uses
            if earlier is None:  # any other tensor may be as old as the process
                left["cpu"] = min(left["cpu"], in_tests["cpu"] + lists["cpu"])
        leaks = []
        for device in _much(left):
            growths = {name: sizes[device] - before.get(name, Sizes())[device] for name, sizes in held.items()}
            most = max(growths.values(), default=0)
            amount = Amount(max(left[device], most))  # memory that was free before hides some of the growth
            if 2 * most >= amount:
                amount.holder = max(growths, key=growths.__getitem__)
            leaks.append(Leak(f"{MEMORY} ({device})", None, amount, restored=False))
        return leaks


_heap = _Heap()


class Meter:
    """Measures what one test adds to the memory in use."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Start measuring from the memory that is in use now."""
        self._start = _heap.tidy()
        self._buffers = _heap.buffers(self._start)

    def finish(self, of_runner: Callable[[], Iterable[Any]], may_name: bool) -> list[Leak]:
        """Collect garbage if needed, and list the leaks. ``of_runner`` returns the runner's objects for the test."""

        def in_use_by_test() -> list[Any]:
            return [*of_runner(), *on_the_stack()]

        grown = _heap.tidy(in_use_by_test) - self._start
        return _heap.explain(grown, self._buffers, in_use_by_test()) if may_name and _much(grown) else []
