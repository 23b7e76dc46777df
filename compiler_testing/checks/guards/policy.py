"""``NpuGuardPolicy``: a guard filter for every frame that is compiled during a block."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple, cast

from ..._base.blocks import F, decorate
from ..._base.patching import POLICIES, Patch
from ..._base.showing import shown
from ..recording.entries import note_discard
from . import dynamo
from .filters import SWITCHES, FilterFn, apply_filter, check_filter, filter_from_switches


class DroppedGuard(NamedTuple):
    """A guard that a filter dropped. It tells you what the compiled code no longer checks.

    >>> scale = torch.compile(lambda x, factor: x * factor, backend="eager")
    >>> with NpuGuardPolicy(filter_fn=lambda entries: [e.name != "factor" for e in entries]) as policy:
    ...     result = scale(torch.ones(1), 2)
    >>> policy.dropped[0].name
    'factor'
    """

    #: Such as ``"TYPE_MATCH"``.
    guard_type: str
    #: The variable or attribute that it checks. It is empty for a guard on global state.
    name: str

    @classmethod
    def of(cls, entry: Any) -> DroppedGuard:
        return cls(entry.guard_type, entry.name)

    def __str__(self) -> str:
        return f"{self.guard_type} on {self.name}" if self.name else self.guard_type


class _Activation:
    """One entry into a policy, and the code that was compiled with guards missing during it."""

    def __init__(self, policy: NpuGuardPolicy, is_decorator: bool = False) -> None:
        self.policy, self.is_decorator = policy, is_decorator
        self._touched: dict[int, CodeType] = {}  # by id, as code objects compare by content

    def __repr__(self) -> str:
        return repr(self.policy)

    def filter(self, code: CodeType, entries: Sequence[Any]) -> list[bool]:
        keep = apply_filter(self.policy.filter_fn, entries)
        if dropped := [DroppedGuard.of(entry) for entry, kept in zip(entries, keep, strict=True) if not kept]:
            self._touched[id(code)] = code
            self.policy.dropped += dropped
        return keep

    def open(self) -> None:
        if all(active.policy is not self.policy for active in POLICIES):
            self.policy.dropped = []
        POLICIES.enter(self, _patches)

    def close(self) -> None:
        POLICIES.leave(self)
        while self._touched:
            code = self._touched.popitem()[1]
            note_discard(code, self.policy if self.is_decorator else None)
            dynamo.reset_code(code)

    def close_with_inner(self) -> None:
        while self in POLICIES:
            POLICIES[-1].close()

    def __enter__(self) -> _Activation:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close_with_inner()


def _filtering(code: CodeType) -> dynamo.Keep | None:
    return functools.partial(POLICIES[-1].filter, code) if POLICIES else None


def _patches() -> Iterable[Patch]:
    return dynamo.supply_filter(_filtering)


class NpuGuardPolicy:
    """Filters the guards of every frame that is compiled, on any thread, while it is active.

    Use it to spare a slow compiler the recompiles that you know to be needless, without touching the calls to
    ``torch.compile``. It takes either ``filter_fn`` or the switches of :func:`make_npu_guard_filter`, and is a context
    manager and a decorator. Code that was compiled with a guard dropped is discarded on exit.

    >>> scale = torch.compile(lambda x, options: x * 2 if "double" in options else x + 0, backend="eager")
    >>> with NpuGuardPolicy(disable_dict_version=True) as policy:
    ...     result = scale(torch.ones(1), {"double": True})
    >>> len(policy.dropped) > 0
    True
    """

    def __init__(
        self,
        *,
        filter_fn: FilterFn | None = None,
        disable_dict_version: bool = False,
        disable_optional_type: bool = False,
        disable_hasattr: bool = False,
        disable_runtime_state: bool = False,
    ) -> None:
        values = disable_dict_version, disable_optional_type, disable_hasattr, disable_runtime_state
        switches = {name: True for name, on in zip(SWITCHES, values, strict=True) if on}
        if filter_fn is not None and switches:
            raise ValueError(
                f"NpuGuardPolicy got both filter_fn and {', '.join(switches)}. Pass one kind; "
                "to combine them, call make_npu_guard_filter() from your own filter."
            )
        if filter_fn is not None:
            check_filter(filter_fn)
        self.filter_fn = filter_from_switches(switches) if filter_fn is None else filter_fn
        #: The guards dropped since the policy last became active. It stays readable after exit.
        self.dropped: list[DroppedGuard] = []
        self._arguments: dict[str, Any] = switches if filter_fn is None else {"filter_fn": filter_fn}
        self._entries: list[_Activation] = []

    def __repr__(self) -> str:
        return f"NpuGuardPolicy({', '.join(f'{key}={shown(key, value)}' for key, value in self._arguments.items())})"

    def _activation(self) -> _Activation:
        return _Activation(self)

    def __enter__(self) -> NpuGuardPolicy:
        activation = self._activation()
        activation.open()
        self._entries.append(activation)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._entries:
            raise RuntimeError(f"{self!r} was exited without being entered. Use it in a with statement.")
        activation = self._entries.pop()
        inner = POLICIES[POLICIES.index(activation) + 1 :] if activation in POLICIES else []
        activation.close_with_inner()
        if inner and kind is None:
            raise RuntimeError(
                f"Guard policies were exited out of order: {self!r} was exited while {inner[-1]!r}, entered "
                "after it, was still active. Both are now closed. Exit the innermost first, as nested "
                "with statements do."
            )

    def __call__(self, fn: F) -> F:
        block = functools.partial(_Activation, self, is_decorator=True)
        if inspect.isgeneratorfunction(fn):
            return cast(F, dynamo.around_each_step(fn, block))
        return decorate(fn, block, "set guard_policy on a CompilerTestCase instead")


def get_installed_guard_filter() -> FilterFn | None:
    """Return the filter of the innermost active ``NpuGuardPolicy``, or None. Use it to check that a policy is on.

    >>> with NpuGuardPolicy(disable_hasattr=True) as policy:
    ...     get_installed_guard_filter() is policy.filter_fn
    True
    """
    return POLICIES[-1].policy.filter_fn if POLICIES else None
