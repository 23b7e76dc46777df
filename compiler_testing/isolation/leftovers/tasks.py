"""Naming the tasks, that is the threads and child processes, that an owner has left running. No task is ever ended.

The running tasks are a row, so the journal records in whose turn each task appeared.
"""

from __future__ import annotations

import collections
import gc
import inspect
import multiprocessing
import threading
from collections.abc import Callable, Iterable
from time import sleep
from typing import Any

from ..._base.introspection import definer
from ..._base.origin import Origin
from ...report.findings import PROCESS, THREAD
from ..journal import Booking, Owner
from ..row import UNSET, Described, Leak, Policy, Row
from ..table import Table
from . import holders

# Python starts the threads of these modules on demand, and ends them with their owner.
_HELPERS = ("multiprocessing.queues", "multiprocessing.resource_sharer", "concurrent.futures.", "asyncio.")
_LOADER = "_MultiProcessingDataLoaderIter"
_SHORT_WAITS, _LONG_WAIT = (0.002, 0.008, 0.04), 0.15  # in seconds, for a task that has been told to stop
_THREAD_OF_C_CODE = getattr(threading, "_DummyThread", None)
# Taken now, as tests mock them.
_threads, _processes = threading.enumerate, multiprocessing.active_children


def _running() -> dict[int, Any]:
    return {id(task): task for task in (*_threads(), *_processes())}


RUNNING = Table([Row("running threads and processes", _running, None, Policy.RESTORE, keyed=True)])


def _still_running(entries: list[Booking]) -> list[Booking]:
    running = _running()
    return [entry for entry in entries if entry.change.key in running]


def _work_of(task: Any) -> Any:
    """Return the function that a thread runs, or else the task's class. A started process forgets its function."""
    return vars(task).get("_target") or vars(task).get("function") or type(task)


def _is_helper(task: Any) -> bool:
    """Whether a task is Python's, torch's, a runner's or ours."""
    work = _work_of(task)
    is_pythons = str(getattr(work, "__module__", "")).startswith(_HELPERS) or work is _THREAD_OF_C_CODE
    return is_pythons or definer(work) in (Origin.TORCH, Origin.RUNNER, Origin.OURS)


def _is_in(held: dict[int, Any], entry: Booking) -> bool:
    """Whether ``held`` has a task, or the server whose method the task runs."""
    task = entry.change.after
    server = getattr(_work_of(task), "__self__", task)
    is_server = not inspect.ismodule(server) and definer(server) is not Origin.TESTS
    return id(task) in held or (is_server and id(server) in held)


def _name(task: Any) -> str:
    """Return a task's name, without the numbers that vary between runs or the arguments, which may be secrets."""
    return str(getattr(_work_of(task), "__qualname__", type(task).__qualname__))


def take_started(root: Owner) -> list[Booking]:
    """Remove the tasks from an owner's entries, and list the running tasks that may be the owner's leaks."""
    entries = [entry for entry in root.entries if entry.change.row in RUNNING.rows]
    if not entries:
        return []
    root.entries = [entry for entry in root.entries if entry.change.row not in RUNNING.rows]
    started = [entry for entry in entries if entry.change.after is not UNSET and not entry.stays]
    return [entry for entry in _still_running(started) if not _is_helper(entry.change.after)]


def _pass_on(entries: list[Booking]) -> list[Booking]:
    """Pass each task to the class or the fixture that holds it and may yet end it. List the remaining tasks."""
    for owner, objects in reversed(holders.shared.items()):
        held = holders.held_by(objects())
        owner.entries += [entry._replace(owner=owner) for entry in entries if _is_in(held, entry)]
        entries = [entry for entry in entries if not _is_in(held, entry)]
    return entries


def _except_loaders_workers(entries: list[Booking], passing: Iterable[Any], has_failed: bool) -> list[Booking]:
    """Leave out the workers of a ``DataLoader`` that is about to be dropped, as with a failure's traceback."""
    loaders = [value for value in holders.held_by(passing).values() if type(value).__name__ == _LOADER]
    workers = {id(worker) for loader in loaders for worker in vars(loader).get("_workers", ())}
    if has_failed:
        workers |= {id(process) for process in _processes() if process.daemon}
    return [entry for entry in entries if entry.change.key not in workers]


def _except_kept(entries: list[Booking], start: str) -> list[Booking]:
    """Leave out the tasks that a library keeps in a module whose name begins with ``start``."""
    if not (entries := _still_running(entries)):
        return []
    held = holders.held_by(holders.of_libraries(start, entries[0].owner.root.packages))
    return [entry for entry in entries if entry.change.key not in held]


def note_survivors(started: list[Booking], passing: Callable[[], Iterable[Any]], has_failed: bool) -> None:
    """Note a leak for the owner of each task that goes on running, unless a library keeps the task for itself.

    ``passing`` returns the objects that end with the owner.
    """
    if not started:
        return
    running = _except_loaders_workers(_pass_on(started), passing(), has_failed)
    for seconds in _SHORT_WAITS:
        if not (running := _still_running(running)):
            return
        sleep(seconds)
    # Searching all libraries is slow, so the library whose code the task runs is searched first.
    running = _except_kept(running, str(getattr(_work_of(running[0].change.after), "__module__", "")).partition(".")[0])
    running = _except_kept(running, "")
    if running:
        gc.collect()  # a loader or a pool in a cycle stops its workers only now
        sleep(_LONG_WAIT)
    groups: dict[tuple[Owner, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for entry in _still_running(running):
        task = entry.change.after
        groups[entry.owner, THREAD if isinstance(task, threading.Thread) else PROCESS][_name(task)] += 1
    for (owner, state), counts in groups.items():
        names = [name if count == 1 else f"{count} of {name}" for name, count in counts.items()]
        owner.note(Leak(state, None, Described(", ".join(names)), restored=False))
