"""Dropping the pytree node or the opaque type that an earlier test made of a class."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ..._base.gate import Feature, lazy, unseen_by_dynamo
from ..._base.patching import Patch, passing_through
from ..rows.shapes import describe
from .claims import Claim, claim

_PYTREE, _WITH_OPTREE = "torch.utils._pytree", "torch.utils._cxx_pytree"
_REGISTRIES = ("SUPPORTED_NODES", "CONSTANT_NODES", "SUPPORTED_SERIALIZED_TYPES", "SERIALIZED_TYPE_TO_PYTHON_TYPE")
_REGISTER_OPAQUE = "torch._C._register_opaque_type"
_pytree = lazy(_PYTREE)

# Each claim is kept with its node's id, as other code may have registered the class again.
_nodes: weakref.WeakKeyDictionary[type, tuple[Claim, int]] = weakref.WeakKeyDictionary()
_opaque: dict[str, Claim] = {}


def _deregister(cls: type) -> None:
    """Drop a pytree node.

    torch's own function forgets optree, and fails for the second class that has no serialized name.
    """
    _pytree().SUPPORTED_NODES.pop(cls)
    _pytree().CONSTANT_NODES.discard(cls)
    name = _pytree().SUPPORTED_SERIALIZED_TYPES.pop(cls).serialized_type_name
    if _pytree().SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) is cls:
        del _pytree().SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
    pending = _pytree()._cxx_pytree_pending_imports
    pending[:] = [call for call in pending if call[0][0] is not cls]
    optree = getattr(sys.modules.get(_WITH_OPTREE), "optree", None)
    if optree and optree.register_pytree_node.get(cls, namespace="torch") is not None:
        optree.unregister_pytree_node(cls, namespace="torch")


def _make_room_for(cls: Any) -> None:
    earlier, node = _nodes.get(cls, (None, 0)) if isinstance(cls, type) else (None, 0)
    label = f"registered pytree node {describe(cls)}"
    if earlier and node == id(_pytree().SUPPORTED_NODES.get(cls)) and earlier.owner_has_ended(label):
        _deregister(cls)
        earlier.blame(label)


class _RegistryLock:
    """A wrapper of pytree's lock. It is the hook for ``register_pytree_node``, which users import by name."""

    def __init__(self, lock: Any) -> None:
        self._lock = lock

    @unseen_by_dynamo
    def __enter__(self) -> None:
        caller = sys._getframe(1)
        if caller.f_code.co_name == "register_pytree_node":
            _make_room_for(caller.f_locals.get("cls"))
        self._lock.__enter__()

    def __exit__(self, *error: object) -> None:
        self._lock.__exit__(*error)


@unseen_by_dynamo
def _register_node(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    _make_room_for(cls)
    result = original(cls, *args, **kwargs)
    if not isinstance(cls, type):
        return result
    _nodes.pop(cls, None)
    if found := claim():
        _nodes[cls] = found, id(_pytree().SUPPORTED_NODES.get(cls))
    return result


def _register_with_optree(original: Any, cls: Any, *args: Any, **kwargs: Any) -> Any:
    _make_room_for(cls)
    return original(cls, *args, **kwargs)


def _register_opaque(original: Any, name: str) -> None:
    """Register an opaque type. C++ knows only the name, so a later class just takes it over."""
    label = f"registered opaque type {name}"
    try:
        original(name)
    except RuntimeError:
        if name not in _opaque or not _opaque[name].owner_has_ended(label):
            raise
        _opaque[name].blame(label)
    _opaque.pop(name, None)
    if found := claim():
        _opaque[name] = found


_NODES = Feature(
    "Two tests that register one pytree node may collide",
    [f"{_PYTREE}.{name}" for name in (*_REGISTRIES, "_cxx_pytree_pending_imports")],
    {
        f"{_PYTREE}._NODE_REGISTRY_LOCK": _RegistryLock,
        f"{_PYTREE}._private_register_pytree_node": passing_through(_register_node),
    },
)
_OPAQUE_TYPES = Feature(
    "Two tests that register one opaque type may collide",
    wraps={_REGISTER_OPAQUE: passing_through(_register_opaque)},
    only_with=[_REGISTER_OPAQUE, "torch._C._is_opaque_type_registered"],
)


def patches() -> Iterator[Patch]:
    yield from _NODES.patches
    if _NODES.works and hasattr(sys.modules.get(_WITH_OPTREE), "_private_register_pytree_node"):
        yield sys.modules[_WITH_OPTREE], "_private_register_pytree_node", passing_through(_register_with_optree)
    yield from _OPAQUE_TYPES.patches
