"""Keeping a backend that a library has registered, and dropping it when a later test wants its name."""

from __future__ import annotations

import collections
import sys
from typing import Any

from ..._base.gate import Feature, unseen_by_dynamo
from .. import journal
from ..rows.graph_rules import BACKENDS as ROW
from ..set_up import add_name
from .claims import Claim, claim

_REGISTRY = "torch._dynamo.backends.registry"
# Each claim is kept with its backend's id, as the name may have passed to another backend.
_claims: dict[str, tuple[Claim, int]] = {}


def _is_registering() -> bool:
    """Whether our caller has been called by ``register_backend``."""
    return sys._getframe(2).f_code.co_name == "register_backend"


class _Backends(collections.UserDict[str, Any]):
    """A view of Dynamo's table of backends. It is the hook for ``register_backend``, which users import by name."""

    def __init__(self, backends: dict[str, Any]) -> None:
        self.data = backends

    def copy(self) -> Any:
        return self.data.copy()

    @unseen_by_dynamo
    def __contains__(self, name: Any) -> bool:
        earlier, backend = _claims.get(name, (None, 0))
        label = f"registered backends[{name!r}]"
        if earlier and backend == id(self.data.get(name)) and earlier.owner_has_ended(label) and _is_registering():
            journal.for_good(ROW, self.data.pop, name)
            earlier.blame(label)
        return name in self.data

    @unseen_by_dynamo
    def __setitem__(self, name: str, backend: Any) -> None:
        if not _is_registering():
            self.data[name] = backend
            return
        add_name(ROW, self.data.__setitem__, name, backend)
        _claims.pop(name, None)
        if found := claim():
            _claims[name] = found, id(backend)


BACKENDS = Feature(
    "A backend that a library registers on first use is undone",
    [f"{_REGISTRY}.register_backend"],
    {f"{_REGISTRY}._COMPILER_FNS": _Backends},
)
