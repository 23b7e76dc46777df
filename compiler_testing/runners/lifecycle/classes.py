"""The bracket around a class. There is no instance to hook, so ``setUpClass`` and ``tearDownClass`` are wrapped."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ...isolation.scope import note_failure

__unittest = True

open_classes: dict[type, contextlib.ExitStack] = {}
_in_class_fixture: list[Any] = []


def bound(attribute: Any, instance: Any, cls: type) -> Any:
    return attribute.__get__(instance, cls) if hasattr(attribute, "__get__") else attribute


def open_class(cls: Any) -> None:
    close_class(cls)  # an earlier run was cut short
    stack = open_classes[cls] = contextlib.ExitStack()
    try:
        cls._compiler_testing_open_class(stack)
    except BaseException:
        close_class(cls)
        raise


def close_class(cls: type) -> None:
    if cls in open_classes:
        try:
            open_classes.pop(cls).close()
        except AssertionError as error:
            if hasattr(error, "compiler_leaks"):
                error.__traceback__ = None  # the traceback has only our frames and ExitStack's
            raise error


def _close_class_last(cls: Any) -> None:
    if cls._class_cleanups:
        cls._class_cleanups.insert(0, (close_class, (cls,), {}))
    else:
        close_class(cls)


def _run_class_fixture(cls: Any, name: str, call: Callable[[], Any]) -> Any:
    for outer in _in_class_fixture:
        if issubclass(outer, cls):
            if outer is not cls:  # a base was called by name, with its own cls
                cls._exit_stack = getattr(outer, "_exit_stack", None)
            return call()
    depth = len(_in_class_fixture)
    try:
        _in_class_fixture.append(cls)
        if name == "setUpClass":
            open_class(cls)
        result = call()
        del _in_class_fixture[depth:]
        if name == "tearDownClass":
            _close_class_last(cls)
        return result
    except BaseException as error:
        del _in_class_fixture[depth:]
        note_failure()
        # A runner goes on to the class's cleanups after an error, but not after an interrupt.
        (_close_class_last if isinstance(error, Exception) else close_class)(cls)
        raise


def _class_fixture(cls: Any, name: str) -> Any:
    own = vars(cls).get(name)

    def fixture(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        inner = getattr(super(cls, target), name) if own is None else bound(own, None, target)
        return _run_class_fixture(target, name, functools.partial(inner, *args, **kwargs))

    return fixture


_CLASS_FIXTURE_CODE = _class_fixture(object, "").__code__


def wrap_class_fixtures(cls: Any) -> None:
    for name in ("setUpClass", "tearDownClass"):
        if getattr(getattr(cls, name), "__code__", None) is not _CLASS_FIXTURE_CODE:
            setattr(cls, name, classmethod(functools.wraps(getattr(cls, name))(_class_fixture(cls, name))))
