"""Dropping a backend that a library has registered in an earlier test, when its name is wanted again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..._base.patching import Patch, in_place
from ..._torch import Feature, bind, lazy, unseen_by_dynamo
from .. import journal
from ..set_up import add_name
from .claims import Claim, claim, expects_a_collision

_REGISTRY = "torch._dynamo.backends.registry"
_registry = lazy(_REGISTRY)
# With each claim its backend, as the name may have passed to another.
_claims: dict[str, tuple[Claim, int]] = {}


@unseen_by_dynamo
def _register(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, *args, **kwargs).arguments
    backend, backends = given.get("compiler_fn"), _registry()._COMPILER_FNS
    if backend is None:  # it is a decorator, which comes back with one
        return original(*args, **kwargs)
    name = given.get("name") or getattr(backend, "__name__", "")
    label = f"registered backends[{name!r}]"
    if name in backends and name in _claims and _claims[name][1] == id(backends[name]):
        earlier = _claims[name][0]
        if earlier.owner_has_ended(label) and not expects_a_collision():
            journal.as_an_import(backends.pop, name)
            earlier.blame(label)
    result = add_name(original, *args, **kwargs)
    _claims.pop(name, None)
    if found := claim():
        _claims[name] = found, id(backend)
    return result


_BACKENDS = Feature(
    "A backend that a library registers on first use is undone",
    [f"{_REGISTRY}.register_backend", f"{_REGISTRY}._COMPILER_FNS"],
)


def patches() -> Iterator[Patch]:
    if _BACKENDS.works:
        yield from in_place(_registry().register_backend, _register)
