"""Telling whether the code on the stack is a library's set-up, which will not run again.

That is so in a function with a ``functools`` cache, and under an ``if`` or an ``except`` that tests a variable which
the same code sets and which outlives the call. Nothing can be seen of either at run time, so the source is read.
"""

from __future__ import annotations

import ast
import functools
import inspect
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

from .._base.origin import Origin, author, callers
from .journal import running_turns

_CACHING = re.compile(r"(\w+\.)*(lru_cache|cache|\w*once\w*)\b")
_ADDERS = ("add", "append", "set", "setdefault", "update")
# A check of what is undone passes again afterwards.
_UNDONE = {"environ", "path", "filters"}
_NOT_THERE = {"KeyError", "AttributeError", "NameError"}
_MAX_FRAMES = 4


class _Store(NamedTuple):
    #: The variable that the expression starts with, and the last name in it: ``cls`` and ``done`` of ``cls.done``.
    root: str
    name: str


class _Function(NamedTuple):
    is_cached: bool = False
    stores: tuple[_Store, ...] = ()
    #: For each ``if`` and ``except``, the words of its condition and the lines that depend on it.
    checks: tuple[tuple[set[str], range], ...] = ()
    adds_handler: bool = False


def _store(target: ast.expr) -> _Store:
    while isinstance(target, ast.Subscript):
        target = target.value
    words = re.findall(r"\w+", ast.unparse(target)) or [""]
    return _Store(words[0], words[-1])


def _stores(function: ast.AST) -> Iterator[_Store]:
    for node in ast.walk(function):
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            yield _store(node)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDERS:
            yield _store(node.func.value)


def _words(node: ast.AST) -> set[str]:
    return set(re.findall(r"\w+", ast.unparse(node)))


def _checks(function: ast.FunctionDef) -> Iterator[tuple[set[str], range]]:
    for node in ast.walk(function):
        if isinstance(node, ast.If):
            last = function.end_lineno if isinstance(node.body[-1], ast.Return) else node.end_lineno
            yield _words(node.test), range(node.lineno, (last or 0) + 1)
        elif isinstance(node, ast.Try) and node.handlers and _words(node.handlers[0]) & _NOT_THERE:
            last = function.end_lineno if isinstance(node.body[-1], ast.Return) else node.end_lineno
            yield _words(node.body[0]), range(node.handlers[0].lineno, (last or 0) + 1)


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType, file: str) -> _Function:
    """Read a function's source. Code objects are equal whatever their files, so that is a key too."""
    if code.co_name.startswith("<"):
        return _Function()
    try:
        lines, first = inspect.getsourcelines(code)
        source = "".join(lines)
        if source[0].isspace():
            source, first = f"if True:\n{source}", first - 1
        tree = ast.increment_lineno(ast.parse(source), first - 1)
        function = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    except (OSError, SyntaxError, StopIteration):
        return _Function()
    decorators = [ast.unparse(decorator) for decorator in function.decorator_list]
    stores, checks = set(_stores(function)), list(_checks(function))
    if any(decorator.endswith("cached_property") for decorator in decorators):  # as if it checked and set that itself
        stores.add(_Store("self", function.name))
        checks.append(({function.name}, range(function.lineno, (function.end_lineno or 0) + 1)))
    is_cached = any(map(_CACHING.match, decorators))
    return _Function(is_cached, tuple(stores), tuple(checks), "addHandler" in code.co_names)


def _with_getters(words: set[str], frame: types.FrameType) -> set[str]:
    """Add the variables of the functions that a condition calls, as in ``if is_initialized()``."""
    functions = [frame.f_globals.get(word) for word in words]
    return words.union(*(function.__code__.co_names for function in functions if type(function) is types.FunctionType))


def _outlives_the_call(store: _Store, frame: types.FrameType) -> bool:
    """Whether a store is to a global, or into a class or an object that is one."""
    if store.root not in (*frame.f_code.co_varnames, *frame.f_code.co_cellvars):
        return True
    if store.root == store.name:
        return False
    holder = frame.f_locals.get(store.root)
    is_global = holder is not None and any(holder is value for value in list(frame.f_globals.values()))
    return is_global or issubclass(type(holder), type)


def is_remembered_by(frame: types.FrameType) -> bool:
    """Whether a frame is outside the tests, and not in a watched package, whose variables are put back."""
    module = f"{frame.f_globals.get('__name__')}."
    if any(module.startswith(f"{package}.") for turn in running_turns() for package in turn.owner.root.packages):
        return False
    return author(frame.f_globals) not in (Origin.TESTS, Origin.RUNNER)


def runs_once() -> bool:
    """Whether our caller is, or has been called by, set-up outside the tests that remembers having run."""
    tested: set[str] = set()
    seen: list[tuple[types.FrameType, _Function]] = []
    for frame in callers():
        if author(frame.f_globals) is Origin.STANDARD_LIBRARY:
            continue
        if len(seen) == _MAX_FRAMES or not is_remembered_by(frame):
            break
        function = _read(frame.f_code, frame.f_code.co_filename)
        seen.append((frame, function))
        words = {word for condition, lines in function.checks if frame.f_lineno in lines for word in condition}
        if function.is_cached or (function.adds_handler and words & {"handlers", "hasHandlers"}):
            return True
        tested |= _with_getters(words, frame) - _UNDONE
    stores = ((store, frame) for frame, function in seen for store in function.stores)
    return any(store.name in tested and _outlives_the_call(store, frame) for store, frame in stores)
