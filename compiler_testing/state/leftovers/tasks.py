"""Naming the threads and child processes that an owner has started and left running. None is ever ended."""

from __future__ import annotations

import collections
import concurrent.futures
import gc
import multiprocessing.process
import re
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from os import fsdecode, getpid
from os.path import basename
from time import sleep
from typing import Any, NamedTuple

from ..._base.findings import PROCESS, THREAD
from ..._base.origin import Origin, author, callers
from ..._base.patching import Patch
from ..journal import Owner, has_own_turn, running_owner
from ..once import runs_once
from ..row import Described, Leak
from ..set_up import observing
from . import holders

_HELPERS = ("multiprocessing.queues", "multiprocessing.resource_sharer", "concurrent.futures.process", "asyncio.")
_WAITS = 0.002, 0.008, 0.04, 0.15  # in seconds, for one that has been told to stop
_POPEN = subprocess.Popen  # taken now, as tests mock it


class _Task(NamedTuple):
    owner: Owner
    #: Gives the thread or the process. It is not held, as some end when their object is dropped.
    get: weakref.ref[Any]
    pid: int
    #: Whether it is a worker of a ``DataLoader``.
    is_loaders: bool


_tasks: list[_Task] = []
#: The executors that the tests' own code has made, and in whose turn.
_executors: weakref.WeakKeyDictionary[Any, Owner] = weakref.WeakKeyDictionary()


def _note_executor(original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> None:
    original(executor, *args, **kwargs)
    owner = running_owner()
    if owner and author(next(callers()).f_globals) is Origin.TESTS:
        _executors[executor] = owner


def _starter(task: Any) -> Owner | None:
    """Find who answers for what is being started, unless it is a runner's, a helper of Python's or a library's pool."""
    if isinstance(task, threading.Thread) and str(next(callers()).f_globals.get("__name__")).startswith(_HELPERS):
        return None
    for frame in callers():
        if frame.f_code.co_name == "submit" and frame.f_globals.get("__package__") == "concurrent.futures":
            return _executors.get(frame.f_locals["self"])  # its workers start on demand, whoever has made it
        if (found := author(frame.f_globals)) is not Origin.STANDARD_LIBRARY:
            return None if found is Origin.RUNNER or runs_once() else running_owner()
    return None


def _note_start(original: Any, task: Any, /, *args: Any, **kwargs: Any) -> None:
    owner = _starter(task) if has_own_turn() else None
    original(task, *args, **kwargs)
    if owner and owner.kind and not owner.root.has_ended:  # one of no kind, such as the hooks, is never named
        is_loaders = next(callers()).f_globals.get("__name__") == "torch.utils.data.dataloader"
        _tasks.append(_Task(owner, weakref.ref(task), getpid(), is_loaders))


def _is_running(task: _Task) -> bool:
    found = task.get()
    if found is None or task.pid != getpid():
        return False
    try:
        return bool(found.poll() is None if isinstance(found, _POPEN) else found.is_alive())
    except ValueError:  # a process that has been closed
        return False


def _name(task: _Task, found: Any) -> str:
    """Give a name without the numbers that differ from run to run, and without arguments, which may be secrets."""
    if task.is_loaders:
        return "DataLoader worker"
    if isinstance(found, _POPEN):
        args: Any = found.args
        program = args[0] if isinstance(args, list | tuple) else args
        return basename(fsdecode(program).split()[0]).partition("=")[0]
    target = getattr(getattr(found, "_target", None), "__qualname__", None)
    if target == "_worker":  # an executor's, which is named after that
        return re.sub(r"[-_\d]+$", "", found.name)
    return str(target or type(found).__qualname__)


def _pass_on(task: _Task) -> bool:
    """Leave a task to the class or the fixture that holds it, if one does, as that may yet end it."""
    for owner, objects in reversed(holders.shared.items()):
        if holders.holds(objects(), task.get()):
            _tasks.append(task._replace(owner=owner))
            return True
    return False


def note_survivors(root: Owner, passing: Callable[[], Iterable[Any]], has_failed: bool) -> None:
    """Give an owner that is ending a leak for what it has started and is still running.

    A loader's workers end with the loader, which may be among the ``passing`` objects or in a failure's traceback.
    """
    own = [task for task in _tasks if task.owner.root is root]
    if not own:
        return
    _tasks[:] = [task for task in _tasks if task.owner.root is not root]
    running = []
    for task in filter(_is_running, own):
        will_end = task.is_loaders and (has_failed or holders.holds(passing(), task.get()))
        if not (_pass_on(task) or will_end):
            running.append(task)
    for seconds in _WAITS:
        if not (running := list(filter(_is_running, running))):
            return
        if seconds == _WAITS[-1]:
            gc.collect()  # a loader or a pool in a cycle stops its workers only now
        sleep(seconds)
    groups: dict[tuple[Owner, str], collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for task in running:
        if (found := task.get()) and _is_running(task):
            groups[task.owner, THREAD if isinstance(found, threading.Thread) else PROCESS][_name(task, found)] += 1
    for (owner, state), counts in groups.items():
        names = [name if count == 1 else f"{count} of {name}" for name, count in counts.items()]
        owner.note(Leak(state, None, Described(", ".join(names)), restored=False))


def patches() -> Iterator[Patch]:
    starting, making = observing(_note_start), observing(_note_executor)
    yield threading.Thread, "start", starting
    yield multiprocessing.process.BaseProcess, "start", starting
    yield _POPEN, "__init__", starting
    yield concurrent.futures.ThreadPoolExecutor, "__init__", making
    yield concurrent.futures.ProcessPoolExecutor, "__init__", making
