"""Every config module, found by its type.

Only overrides are read, straight from the entries. Reading keys the usual way is ten times
slower, warns about deprecated ones and copies default containers.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import gc
import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..._base.gate import lazy
from ..._base.patching import Patch, passing_through
from ..._base.values import CONTAINERS, Held, detached_copy, refill, same, surely_equal
from ..row import Leak, Row, differing

_internals = lazy("torch.utils._config_module")

# torch itself writes to these, so a change is undone without a report.
_SCRATCH = [
    f"torch._inductor.config.{key}"
    for key in (
        "aot_inductor.metadata",
        "compile_threads",
        "rocm.ck_dir",
        "_fuse_ddp_communication",
        "_fuse_ddp_bucket_size",
    )
]


# Deleting a key hides it, and reading it then raises. pytest's monkeypatch leaves a key deleted after an undo.
_DELETED = object()
_is_deleted = operator.attrgetter("hide")


class _Last(NamedTuple):
    """The last reading. It is replaced as a whole, as an import on another thread reads too."""

    mark: Any
    containers: list[Any]
    contents: list[Any]
    value: dict[str, Held]


class _Overrides:
    """Maps the full name of each overridden key to its value. Rebuilt only when something changed."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[Any, str, Any]] = {}  # the module, the key and torch's entry
        self._found_at: tuple[int, int] | None = None
        self._kinds: set[type] = set()
        self._modules: dict[int, Any] = {}
        self._tables: list[dict[str, Any]] = []
        self._torchs: list[Any] = []
        self._slots: list[Any] = []
        self._read: Any = None
        self._last = _Last(None, [], [], {})

    def _find_modules(self, kinds: list[type]) -> None:
        """Find the config modules of new classes, even a module that has been dropped from ``sys.modules``."""
        new = [kind for kind in kinds if kind not in self._kinds]
        self._kinds.update(new)
        found = [module for module in list(sys.modules.values()) if type(module) in new]
        if missing := [kind for kind in new if not kind.__subclasses__() and kind not in map(type, found)]:
            found += [module for module in gc.get_referrers(*missing) if type(module) in missing]
        self._modules |= {id(module): module for module in found}

    def _discover(self) -> None:
        base = _internals().ConfigModule
        # Each config module has its own class, so a new class means a new module. Keys can be added late too.
        kinds = base.__subclasses__()
        kinds += itertools.chain(*map(type.__subclasses__, kinds))
        if (len(kinds), sum(map(len, self._tables))) == self._found_at:
            return
        self._find_modules(kinds)
        self._tables = [module._config for module in self._modules.values()]
        self._found_at = len(kinds), sum(map(len, self._tables))
        imports: collections.Counter[str] = collections.Counter()
        for module in self._modules.values():
            imports[module.__name__] += 1
            suffix = f" ({imports[module.__name__]})" if imports[module.__name__] > 1 else ""
            for key, entry in module._config.items():
                if entry.alias is None:
                    self._entries[f"{module.__name__}.{key}{suffix}"] = module, key, entry
        self._torchs = self._slots = [entry for _, _, entry in self._entries.values()]
        self._read = operator.attrgetter("user_override")
        if self._slots and isinstance(self._slots[0].user_override, contextvars.ContextVar):
            self._slots, self._read = list(map(self._read, self._slots)), contextvars.ContextVar.get
        self.forget()

    def forget(self) -> None:
        self._last = self._last._replace(mark=None)

    def notice_deleted_keys(self) -> None:
        """Look for keys that were deleted while our patch was not in place."""
        with contextlib.suppress(AttributeError):  # the row has then been left out, with a warning
            if any(map(_is_deleted, self._torchs)):
                self.forget()

    def names(self) -> list[str]:
        self._discover()
        return list(self._entries)

    def _overrides(self) -> list[Any]:
        overrides, deleted = list(map(self._read, self._slots)), list(map(_is_deleted, self._torchs))
        if any(deleted):
            return [_DELETED if gone else override for override, gone in zip(overrides, deleted, strict=True)]
        return overrides

    def get(self) -> dict[str, Held]:
        self._discover()
        # Comparing two copies of an unchanged context takes no time, however many keys there are.
        mark: Any = contextvars.copy_context() if self._read is contextvars.ContextVar.get else self._overrides()
        last = self._last
        if not (surely_equal(mark, last.mark) and surely_equal(last.containers, last.contents)):
            unset = _internals()._UNSET_SENTINEL
            pairs = zip(self._entries, self._overrides(), strict=True)
            value = {name: Held(override) for name, override in pairs if override is not unset}
            mutable = [held for held in value.values() if isinstance(held.value, CONTAINERS)]
            if any(held.value is _DELETED for held in value.values()):
                mark = None  # any write brings a deleted key back, so the next reading has to look again
            last = self._last = _Last(mark, [held.value for held in mutable], [h.contents for h in mutable], value)
        return last.value

    def set(self, wanted: dict[str, Held]) -> None:
        internals = _internals()
        for name in differing(self.get(), wanted):
            module, key, _ = self._entries[name]
            held = wanted.get(name)
            if held is not None and isinstance(held.value, CONTAINERS) and not held.is_intact():
                refill(held.value, detached_copy(held.contents))
            value = internals._UNSET_SENTINEL if held is None else held.value
            # The base class's method skips checks of one key against another that is not yet restored.
            # A deprecated key warns only once, which it did when the test used it.
            if value is _DELETED:
                internals.ConfigModule.__delattr__(module, key)
            else:
                internals.ConfigModule.__setattr__(module, key, value)
            self.forget()

    def value_of(self, name: str, overrides: dict[str, Held]) -> Any:
        """Return the value of a key: its override if it has one, or else its default."""
        if name in overrides and overrides[name].value is not _DELETED:
            return overrides[name].contents
        _, _, entry = self._entries[name]
        return entry.default if entry.env_value_default is _internals()._UNSET_SENTINEL else entry.env_value_default


class _ConfigRow(Row):
    def compare(self, before: Any, after: Any) -> list[Leak]:
        """List the keys whose value differs.

        An override that equals the default is no leak. Reading a key that holds a container makes one.
        """
        names = [name for name in differing(before, after) if name not in _SCRATCH]
        found = [Leak(name, _overrides.value_of(name, before), _overrides.value_of(name, after)) for name in names]
        return [leak for leak in found if not same(leak.before, leak.after)]


_overrides = _Overrides()
CONFIG = _ConfigRow(
    "config modules",
    _overrides.get,
    _overrides.set,
    keyed=True,
    needs=["torch.utils._config_module.ConfigModule", "torch.utils._config_module._UNSET_SENTINEL"],
    api="torch._dynamo.config",
)


@passing_through
def _noticing_deletion(delete: Any, module: Any, key: str) -> None:
    _overrides.forget()
    delete(module, key)


def patches() -> Iterator[Patch]:
    """Yield the patch that notices a deleted key. The context may not show a deletion, and a scan is slow."""
    if not CONFIG.feature.works:
        return

    _overrides.notice_deleted_keys()
    yield _internals().ConfigModule, "__delattr__", _noticing_deletion


def key_names() -> list[str]:
    return _overrides.names() if CONFIG.works else []
