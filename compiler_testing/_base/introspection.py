"""Looking inside objects without running their code. This leans on CPython's and torch's private API."""

from __future__ import annotations

import functools
import gc
import sys
import threading
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any
from unittest.mock import NonCallableMock

from .gate import with_fallback
from .origin import Origin, author, is_library_file

_CACHE = type(functools.cache(int))
_REAL_ATTRIBUTES = (types.GetSetDescriptorType, types.MemberDescriptorType)
# Wrappers of torch's that only a user puts around a function.
_DECORATORS = ("compile_wrapper", "_contextlib.py", "grad_mode.py", "autocast_mode.py")  # by name or by file
_NESTED = 0x10  # the flag of code that is defined in a function
_MAX_LAYERS = 20
_FOREIGN = {*sys.stdlib_module_names, "_pytest", "compiler_testing", "numpy", "pluggy", "torch", "triton"} - {
    "__main__",
    "test",
}


def _identities(entries: dict[Any, Any]) -> int:
    return hash((*map(id, dict.keys(entries)), *map(id, dict.values(entries))))


#: Returns a function that maps a dict to its version number, at a thousandth of the cost of comparing the dict.
#: From Python 3.12 on, the version misses an ``update`` of an empty dict.
dict_version = with_fallback("torch._C._dynamo.guards.dict_version", _identities, "Isolating a test takes longer")


@functools.cache
def versions_follow_attributes() -> bool:
    """Early releases of Python 3.13 leave the version of an instance's dict as it was when an attribute is set."""
    instance = type("Probe", (), {})()
    instance.value = 0
    version = dict_version()(vars(instance))
    instance.value = 1
    return bool(dict_version()(vars(instance)) != version)


def is_a(value: Any, kinds: Any) -> bool:
    """Check a value's real type. ``isinstance`` would ask a lazy proxy for its class, which loads it."""
    return issubclass(type(value), kinds)


def is_foreign(module: object) -> bool:
    """Whether the objects of a module belong to the process, as loggers and files do, and not to the user's data."""
    return str(module).partition(".")[0] in _FOREIGN


def plain_copy(entries: dict[Any, Any]) -> dict[Any, Any]:
    return entries.copy() if type(entries) is dict else dict(dict.items(entries))


def from_class(cls: type, name: str, default: Any = None, skip: int = 0) -> Any:
    return next((vars(base)[name] for base in cls.__mro__[skip:] if name in vars(base)), default)


def native_method(cls: type, name: str) -> Any:
    """Return a class's C implementation of a method, skipping any override in Python."""
    methods = (vars(base).get(name) for base in cls.__mro__)
    return next(method for method in methods if type(method) is types.WrapperDescriptorType)


def namespace(value: Any) -> dict[str, Any]:
    """Return the live dict of a module's, a class's or an instance's attributes, or an empty dict if it has none."""
    if type(value) is types.ModuleType or type(value) is ModuleSpec:  # each import brings hundreds of these here
        return vars(value)
    if is_a(value, type):
        return gc.get_referents(type.__getattribute__(value, "__dict__"))[0]  # type: ignore[no-any-return]
    if is_a(value, threading.local):
        return threading.local.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    descriptor = from_class(type(value), "__dict__")
    found = descriptor.__get__(value) if is_a(descriptor, _REAL_ATTRIBUTES) else None
    return found if is_a(found, dict) else {}  # type: ignore[return-value]


def has_namespace(value: Any) -> bool:
    return is_a(value, threading.local) or is_a(from_class(type(value), "__dict__"), _REAL_ATTRIBUTES)


def slots(cls: type) -> dict[str, Any]:
    """Return the descriptors of a class's slots, by name."""
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return {name: member for name, member in members if is_a(member, types.MemberDescriptorType)}


def results_of(cached: Any) -> dict[Any, Any] | None:
    """Return the dict in which a ``functools`` cache keeps its results, or None for any other object.

    Removing entries from the dict is safe; adding entries is not.
    """
    if type(cached) is not _CACHE:
        return None
    return [found for found in gc.get_referents(cached) if type(found) is dict and found is not vars(cached)][-1]


def cached_values(cached: Any) -> list[Any]:
    """Return the keys and the results that a ``functools`` cache holds."""
    results = results_of(cached)
    if results is None:
        return []
    held = [*gc.get_referents(cached), *results.values()]
    return [value for value in held if value is not results and value is not vars(cached)]


def was_imported(module: Any) -> bool:
    """Whether an import made this module, and has finished."""
    return namespace(namespace(module).get("__spec__")).get("_initializing") is False


def is_being_imported(module: Any) -> bool:
    return namespace(namespace(module).get("__spec__")).get("_initializing") is True


def is_made_by_torch(value: Any) -> bool:
    """Whether this is a function that torch, or this package, made while it ran."""
    function = value.fget if type(value) is property else value
    if type(function) is not types.FunctionType:
        return False
    code = function.__code__
    if code.co_name == "_fn" and vars(function).get("_torchdynamo_disable_msg", "") is None:
        return False  # torch gives a reason whenever it disables Dynamo for a function of its own
    is_decorator = code.co_name in _DECORATORS or code.co_filename.endswith(_DECORATORS)
    return bool(code.co_flags & _NESTED) and is_library_file(code.co_filename) and not is_decorator


def _enclosed(function: types.FunctionType) -> Iterator[Any]:
    return (found for cell in function.__closure__ or () for found in gc.get_referents(cell) if callable(found))


def bare(value: Any) -> Any:
    """Strip an attribute of its static or class method wrapper, and of the wrappers that torch has added."""
    for _ in range(_MAX_LAYERS):
        if type(value) in (staticmethod, classmethod) or (
            type(value) is types.MethodType and is_a(value.__self__, type)
        ):
            value = value.__func__
        elif type(value) is types.FunctionType and is_made_by_torch(value):
            inner = [vars(value)["__wrapped__"]] if "__wrapped__" in vars(value) else list(_enclosed(value))
            if len(inner) != 1:
                break
            value = inner[0]
        else:
            break
    return value


def _wrapped(value: Any) -> Any:
    """Return the callable inside a method, a property or a partial, or else the value itself."""
    if is_a(value, (types.MethodType, staticmethod, classmethod)):
        return _wrapped(value.__func__)
    if is_a(value, (functools.partial, functools.partialmethod)):
        return _wrapped(value.func)
    return _wrapped(value.fget) if is_a(value, property) else value


_real: dict[int, Any] = {}  # by id, to spare each test judging them again


def is_tests_stand_in(value: Any) -> bool:
    """Whether an attribute that we would patch is a mock, or a function of the tests."""
    if id(value) in _real:
        return False
    is_tests = definer(value) is Origin.TESTS
    if not is_tests and type(value) is types.FunctionType:
        _real[id(value)] = value
    return is_tests


def definer(value: Any) -> Origin:
    """Return whose code defines a function, a class or an object's class. A mock counts as the tests' code."""
    value = _wrapped(value)
    if is_a(value, NonCallableMock):
        return Origin.TESTS
    if type(value) is types.FunctionType:
        if author(value.__globals__) is Origin.TESTS:
            return Origin.TESTS
        name: object = value.__module__  # a decorator's wrapper has that of what it wraps
    elif type(value) is _CACHE or is_a(value, types.BuiltinFunctionType):
        name = value.__module__ or "builtins"
    else:
        name = namespace(value if is_a(value, type) else type(value)).get("__module__", "builtins")
    module = sys.modules.get(name) if isinstance(name, str) else None
    return author(namespace(module))
