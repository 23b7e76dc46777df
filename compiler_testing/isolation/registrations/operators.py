"""Dropping an earlier test's ``torch.library.Library`` when torch refuses a new registration because of it."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._base.gate import Feature, resolve
from ..._base.origin import Origin, author, callers
from ..._base.patching import passing_through
from ..rows import kernels
from .claims import Claim, claim

_LIBRARY = "torch.library.Library"
_SIGNATURES = "torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE"


@dataclasses.dataclass(eq=False)
class _Made:
    claim: Claim
    #: The namespace, if no other library may define operators in it.
    reserves: str | None
    library: Callable[[], Any] = lambda: None
    defines: set[str] = dataclasses.field(default_factory=set)
    serves: set[str] = dataclasses.field(default_factory=set)


class _Definition(NamedTuple):
    """An operator whose ``Library`` must stay or may still be in use, so that an identical definition reuses it."""

    claim: Claim
    schema: str
    library: weakref.ref[Any]
    is_taken_over: bool = False


_to_take_over: dict[str, _Definition] = {}
# For each library that has taken operators over, the libraries that define them.
_defined_in: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
# Keyed by the library's C++ handle, so that a collected library is forgotten.
_made: weakref.WeakKeyDictionary[Any, _Made] = weakref.WeakKeyDictionary()
# Who has defined each operator, with all its overloads.
_definers: dict[str, Claim] = {}


def _label(name: str) -> str:
    return f"registered operator {name}"


def _destroy(handle: Any) -> None:
    made = _made.pop(handle)
    library = made.library()
    if library is None:
        handle.reset()
        return
    library._destroy()
    library._op_defs.clear()  # or its finalizer would later take the new operator out of torch's tables
    library._op_impls.clear()
    signatures = resolve(_SIGNATURES)
    for name in made.defines:
        signatures.pop(name.partition(".")[::2], None)


def _drop(name: str, is_in_the_way: Callable[[_Made], bool]) -> bool:
    label = _label(name)
    ended = {handle: made for handle, made in _made.items() if made.claim.owner_has_ended(label)}
    culprits = {handle: made for handle, made in ended.items() if is_in_the_way(made)}
    defined = set().union(*(made.defines for made in culprits.values()))
    for handle, made in ended.items():  # kernels outlive their operator, and would serve the new one
        if handle in culprits or (made.serves & defined and not made.defines):
            _destroy(handle)
    for found in {made.claim.owner: made.claim for made in culprits.values()}.values():
        found.blame(label)
    return bool(culprits)


def _making_room(register: Callable[[], Any], name: str, is_in_the_way: Callable[[_Made], bool]) -> Any:
    try:
        return register()
    except RuntimeError as error:
        is_collision = any(text in str(error) for text in ("already", "multiple times", "Only a single"))
        if not is_collision or not _drop(name, is_in_the_way):
            raise
    return register()


def _note(library: Any) -> _Made | None:
    made = _made.get(library.m)
    if made:
        made.library = weakref.ref(library)
    return made


def _qualified(library: Any, operator: Any) -> str:
    name = operator if isinstance(operator, str) else operator.name()
    return f"{library.ns}::{name.partition('(')[0].rpartition('::')[2].strip()}"


def _open(original: Any, kind: str, namespace: str, *args: Any) -> Any:
    handle = _making_room(
        lambda: original(kind, namespace, *args), f"{namespace}::*", lambda m: m.reserves == namespace
    )
    if found := claim():
        _made[handle] = _Made(found, namespace if kind == "DEF" else None)
    return handle


def _define(original: Any, library: Any, schema: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(schema, str):
        return original(library, schema, *args, **kwargs)
    name, found = _qualified(library, schema), claim()
    earlier = _definition(name)
    if earlier and earlier.schema == schema and earlier.claim.owner_has_ended(_label(name)):
        earlier.claim.blame(_label(name))
        _to_take_over[name] = earlier._replace(claim=found or earlier.claim, is_taken_over=True)
        if earlier.library() is not library:
            _defined_in.setdefault(library, []).append(earlier.library())
        result = name.partition("::")[2].partition(".")[0]
    else:
        result = _making_room(lambda: original(library, schema, *args, **kwargs), name, lambda m: name in m.defines)
        _to_take_over.pop(name, None)
        if made := _note(library):
            made.defines.add(name)
        if found and (found.is_librarys or not made):
            _to_take_over[name] = _Definition(found, schema, weakref.ref(library))
    if found:
        _definers[name.partition(".")[0]] = found
    return result


def _definition(name: str) -> _Definition | None:
    """Return the definition of an operator that may be taken over, unless its library has been destroyed."""
    found = _to_take_over.get(name)
    return found if found and getattr(found.library(), "m", None) is not None else None


def _is_taken_over(name: str) -> bool:
    found = _definition(name)
    return found is not None and found.is_taken_over


def _serves_only(name: str) -> Callable[[_Made], bool]:
    """Return a test for libraries that have a kernel for an operator but define none. The definer has to stay."""
    return lambda made: name in made.serves and not made.defines


def _is_tests_patch(name: str) -> bool:
    """Whether the tests' own code is adding a kernel to an operator that the running test has not defined."""
    definer = _definers.get(name.partition(".")[0])
    if not claim() or (definer and not definer.owner.root.has_ended):
        return False
    caller = next(frame for frame in callers() if frame.f_globals is not vars(torch.library))
    return author(caller.f_globals) is Origin.TESTS and kernels.KERNELS.works


def _implement(original: Any, library: Any, op_name: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(op_name, str) and not hasattr(op_name, "_schema"):
        return original(library, op_name, *args, **kwargs)
    name = _qualified(library, op_name)
    if original.__name__ == "impl" and _is_taken_over(name):
        kwargs["allow_override"] = True
    if original.__name__ == "impl" and library.m is not None and _is_tests_patch(name):

        def register(own: Any) -> Any:
            return _making_room(lambda: original(own, op_name, *args, **kwargs), name, _serves_only(name))

        return kernels.add(library, name, register)
    result = _making_room(lambda: original(library, op_name, *args, **kwargs), name, _serves_only(name))
    if made := _note(library):
        made.serves.add(name)
    return result


def _register_fake(original: Any, holder: Any, *args: Any, **kwargs: Any) -> Any:
    if _is_taken_over(holder.qualname):
        kwargs["allow_override"] = True
    return _making_room(lambda: original(holder, *args, **kwargs), holder.qualname, _serves_only(holder.qualname))


OPERATORS = Feature(
    "Two tests that register one operator may collide",
    [f"{_LIBRARY}._destroy", _SIGNATURES],
    {
        "torch._C._dispatch_library": passing_through(_open),
        f"{_LIBRARY}.define": passing_through(_define),
        f"{_LIBRARY}.impl": passing_through(_implement),
        f"{_LIBRARY}._register_torch_dispatch_rule": passing_through(_implement),
        "torch._library.fake_impl.FakeImplHolder.register": passing_through(_register_fake),
    },
)
