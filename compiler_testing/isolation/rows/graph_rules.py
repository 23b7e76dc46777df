"""What has been registered with Dynamo: backends, and the rules for what goes into a graph."""

from __future__ import annotations

import functools
import importlib.metadata
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from ..._base.gate import lazy
from ..._base.values import refill
from ..row import Row
from .shapes import describe, labelled, remembering

_registry = lazy("torch._dynamo.backends.registry")
_rules = lazy("torch._dynamo.trace_rules")
_variables = lazy("torch._dynamo.variables")
_RULE_MAP = "trace_rules.get_torch_obj_rule_map"


@functools.cache
def _installed_backends() -> set[str]:
    return set(importlib.metadata.entry_points(group="torch_dynamo_backends").names)


def _own_backends(backends: dict[str, Any]) -> dict[str, Any]:
    """Leave out entry points, which torch registers once, when they are first looked up."""
    return {name: fn for name, fn in backends.items() if name not in _installed_backends()}


def _set_backends(wanted: dict[str, Any]) -> None:
    registry = _registry()
    for name in _own_backends(registry._COMPILER_FNS).keys() - wanted.keys():
        del registry._COMPILER_FNS[name]
        registry._BACKENDS.pop(name, None)
    registry._COMPILER_FNS.update(wanted)
    for name in wanted:
        registry._BACKENDS.setdefault(name, None)


def _living_callables() -> dict[int, Any]:
    """Return the callables that Dynamo has been told of, by id.

    Dynamo keeps only ids. Each allowed callable has a finalizer, which leads back to the callable.
    """
    found = (finalizer.peek() for finalizer in list(weakref.finalize._registry))  # type: ignore[attr-defined]
    return {id(entry[0]): entry[0] for entry in found if entry}


def _outlives_its_test(fn: Any) -> bool:
    """Whether a function outlives its test.

    A local function whose enclosing call has returned does not, as no other test can reach it.
    """
    if "<locals>" not in getattr(fn, "__qualname__", ""):
        return True
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return inspect.isfunction(fn) and any(fn.__code__ in frame.f_code.co_consts for frame in frames)


def _ids_to_keep(living: dict[int, Any]) -> set[int]:
    """Return the ids of the functions that have to stay allowed, and that affect no other function.

    These are the new functions that ``nonstrict_trace`` and ``leaf_function`` return, and
    some of torch's own functions, which torch allows once, on first use.
    """
    names = ("_nonstrict_trace_callable_ids", "_leaf_function_ids")
    own = ("torch._", "torch.sparse.")
    private = {key for key, fn in living.items() if str(getattr(fn, "__module__", "")).startswith(own)}
    return private.union(*(getattr(_rules(), name, set)() for name in names))


def _allowed() -> set[int]:
    return _rules()._allowed_callable_ids()  # type: ignore[no-any-return]


def _disallowed() -> set[int]:
    return _rules()._disallowed_callable_ids()  # type: ignore[no-any-return]


def _ids(read: Callable[[], set[int]]) -> Callable[[], dict[int, bool]]:
    return remembering(read)(lambda ids: dict.fromkeys(ids, True))


def _set_allowed(wanted: dict[int, bool]) -> None:
    ids, living = _allowed(), _living_callables()
    # The id of a collected function must not come back: another object may have it by now.
    refill(ids, (ids & (wanted.keys() | _ids_to_keep(living))) | (wanted.keys() & living.keys()))


def _allowed_view(ids: dict[int, bool]) -> dict[str, bool]:
    living, built_in = _living_callables(), set(map(id, _rules().get_torch_obj_rule_map()))
    functions = (living[key] for key in (ids.keys() & living.keys()) - built_in - _ids_to_keep(living))
    return {f"allow_in_graph({describe(fn)})": True for fn in functions if _outlives_its_test(fn)}


def _disallowed_view(ids: dict[int, bool]) -> dict[str, bool]:
    known = {id(fn): fn for fn in _rules().get_torch_obj_rule_map()} | _living_callables()
    names = (describe(known[key]) if key in known else hex(key) for key in ids if _outlives_its_test(known.get(key)))
    # torch.func.linearize disallows parts of FX each time it runs.
    return {f"disallow_in_graph({name})": True for name in names if not name.startswith("torch.fx.")}


def _polyfills() -> dict[Any, Any]:
    return _variables().PolyfilledFunctionVariable._get_polyfill_handlers()  # type: ignore[no-any-return]


def _set_polyfills(wanted: dict[Any, Any]) -> None:
    for fn in _polyfills().keys() - wanted.keys():
        del _polyfills()[fn]
        _rules().get_torch_obj_rule_map().pop(fn, None)
        _rules()._polyfilled_function_ids.remove(id(fn))
        _variables().builder.VariableBuilder._id_dispatch().pop(id(fn), None)


def _polyfills_view(handlers: dict[Any, Any]) -> dict[str, bool]:
    originals = (fn for fn, handler in handlers.items() if fn is not handler and _outlives_its_test(fn))
    return {f"substitute_in_graph({describe(fn)})": True for fn in originals}


def _registration(name: str, get: Any, put: Any, view: Any, api: str, needs: list[str], entry: str = "(*)") -> Row:
    needs = [f"torch._dynamo.{path}" for path in needs]
    return Row(name, get, put, view=view, keyed=True, declaration=True, needs=needs, entry_names=name + entry, api=api)


BACKENDS = _registration(
    "registered backends",
    lambda: _registry()._COMPILER_FNS.copy(),
    _set_backends,
    view=lambda backends: labelled("registered backends")(_own_backends(backends)),
    entry="[*]",
    needs=["backends.registry._COMPILER_FNS", "backends.registry._BACKENDS"],
    api="torch._dynamo.register_backend",
)
ALLOWED = _registration(
    "allow_in_graph",
    _ids(_allowed),
    _set_allowed,
    view=_allowed_view,
    needs=["trace_rules._allowed_callable_ids", "trace_rules._nonstrict_trace_callable_ids", _RULE_MAP],
    api="torch.compiler.allow_in_graph",
)
SETTINGS = [
    BACKENDS,
    ALLOWED,
    _registration(
        "disallow_in_graph",
        _ids(_disallowed),
        lambda ids: refill(_disallowed(), ids),
        view=_disallowed_view,
        needs=["trace_rules._disallowed_callable_ids", _RULE_MAP],
        api="torch._dynamo.disallow_in_graph",
    ),
    _registration(
        "substitute_in_graph",
        lambda: _polyfills().copy(),
        _set_polyfills,
        view=_polyfills_view,
        needs=[
            "variables.PolyfilledFunctionVariable._get_polyfill_handlers",
            "variables.builder.VariableBuilder._id_dispatch",
            "trace_rules._polyfilled_function_ids",
            _RULE_MAP,
        ],
        api="torch.compiler.substitute_in_graph",
    ),
]
