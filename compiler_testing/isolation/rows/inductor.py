"""What Inductor and Triton keep outside the config modules."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from ..._base.gate import Feature, lazy, resolve
from ..._base.introspection import is_being_imported, namespace, results_of, was_imported
from ..._base.origin import LIBRARIES, Origin
from ..._base.patching import passing_through
from ..objects.container_row import ContainerRow
from ..objects.containers import Attributes, Container, Items
from ..objects.contents import CachedResults
from ..row import UNSET, Policy, Row
from .shapes import labelled

_virtualized = lazy("torch._inductor.virtualized")
_TRITON = "torch._higher_order_ops.triton_kernel_wrap"
# The module and the name of each table of kernels. Importing CuTeDSL's would register that language.
_KERNEL_TABLES = {
    _TRITON: "kernel_side_table",
    "torch._higher_order_ops.cutedsl_kernel_wrap": "cutedsl_kernel_side_table",
}
_NEEDED_PARTS = ("id_to_kernel", "kernel_to_id", "constant_args")
_PARTS = (*_NEEDED_PARTS, "_constant_args_index", "_constant_args_keys")
_CHOICES, _REGISTERED = "torch._inductor.choices", "_registered_inductor_choices"
_REGISTERING = Feature(
    "compiler_testing cannot isolate 'registered Inductor choices'",
    [f"{_CHOICES}.{_REGISTERED}"],
    only_with=[f"{_CHOICES}.register_inductor_choices"],
)
_SET_BY_TORCH = ("libdevice_path",)

_made_from_config: weakref.WeakSet[Any] = weakref.WeakSet()


def _choices() -> Any:
    return getattr(_virtualized().threadlocal, _virtualized()._choices._key, None)


def _set_choices(handler: Any) -> None:
    handlers, key = vars(_virtualized().threadlocal), _virtualized()._choices._key
    handlers.pop(key, None)
    if handler is not None:
        handlers[key] = handler


def _noting_own_handler(make: Any) -> Any:
    """Note each handler that Inductor makes for itself.

    Inductor makes a handler from its config on first use, and keeps it even after a patch of the config has ended.
    """
    _made_from_config.add(handler := make())
    return handler


OWN_CHOICES = Feature(
    "The choices handler that Inductor makes for itself may be called a leak",
    wraps={"torch._inductor.virtualized._choices._default": passing_through(_noting_own_handler)},
)


def _registered_choices() -> dict[str, Any]:
    module = sys.modules.get(_CHOICES)  # never imported here, as the import is slow
    return dict(getattr(module, _REGISTERED)) if was_imported(module) and _REGISTERING.works else {}


def _is_inductors_own(before: Any, after: Any) -> bool:
    """Whether Inductor has made a new handler, from its config or after a tidy ``register_inductor_choices``."""
    if after is None or after in _made_from_config:
        return True
    registered = _registered_choices().values()
    is_registered = type(after) in registered or (type(after) is type(before) and bool(registered))
    return is_registered or type(after).__module__ == _CHOICES


def _kernel_tables() -> dict[tuple[str, str], dict[Any, Any]]:
    """Copy the parts of each kernel table. Empty parts are left out, so that importing a table is no change."""
    found = {}
    for module, name in _KERNEL_TABLES.items():
        table = namespace(sys.modules.get(module)).get(name)
        for part in _PARTS:
            if entries := getattr(table, part, None):
                found[module, part] = entries.copy()
    return found


def _set_kernel_tables(wanted: dict[tuple[str, str], dict[Any, Any]]) -> None:
    for module, part in _kernel_tables() | wanted:
        table = getattr(sys.modules[module], _KERNEL_TABLES[module])
        setattr(table, part, wanted.get((module, part), {}).copy())


class _Knobs(Attributes):
    def stays(self, key: Any, old: Any, new: Any) -> bool:
        return key in _SET_BY_TORCH or super().stays(key, old, new)

    def is_quiet(self, key: Any, old: Any, new: Any) -> bool:
        return (old is UNSET and new is None) or super().is_quiet(key, old, new)


class _Triton(ContainerRow):
    is_loaded = False

    def discover(self) -> None:
        knobs = sys.modules.get("triton.knobs")
        if self.is_loaded or "base_knobs" not in namespace(knobs) or is_being_imported(knobs):
            return
        self.is_loaded = True
        for name, group in vars(knobs).items():
            if isinstance(group, vars(knobs)["base_knobs"]):
                self.add(_Knobs(f"triton.knobs.{name}", group))
                for hook, chain in vars(type(group)).items():
                    if type(namespace(chain).get("calls")) is list:
                        self.add(Items(f"triton.knobs.{name}.{hook}", chain.calls))


class _ByOperator(Container):
    def name(self, key: Any) -> str:
        return f"{self.label} of {key}"

    def stays(self, key: Any, old: Any, new: Any) -> bool:
        """Keep what torch or a library adds for a new operator, as that is done once and often lazily."""
        return super().stays(key, old, new) or self.is_added_by((Origin.TORCH, *LIBRARIES), key, old, new)


class _OperatorTables(ContainerRow):
    """Tables keyed by operator. Each is watched once other code has imported its module, which takes seconds."""

    def __init__(self, noun: str, *paths: str) -> None:
        super().__init__()
        self._noun = noun
        self._waiting = {path: Feature(f"compiler_testing cannot isolate each {noun}", [path]) for path in paths}

    def discover(self) -> None:
        for path in list(self._waiting):
            module = sys.modules.get(path.rpartition(".")[0])
            if module is None or not was_imported(module) or not self._waiting.pop(path).works:
                continue
            table = resolve(path)
            if (results := results_of(table)) is not None:  # a copy of a table, made on first use
                self.add(CachedResults(path, table, results))
            else:
                self.add(_ByOperator(self._noun, table))


def _by_operator(noun: str, api: str, *paths: str) -> Row:
    return _OperatorTables(noun, *paths).row(f"{noun}s", entry_names=f"{noun} of *", declaration=True, api=api)


OPERATOR_TABLES = [
    _by_operator("lowering", "torch._inductor.lowering.register_lowering", "torch._inductor.lowering.lowerings"),
    _by_operator(
        "decomposition",
        "torch._inductor.decomposition.register_decomposition",
        "torch._inductor.decomposition.decompositions",
        "torch._inductor.decomposition.fast_random_decomps",
        "torch._decomp.decomposition_table",
        "torch._decomp.pre_autograd_decomposition_table",
    ),
]
# Graphs name their kernels by place in these tables, so they have to last for as long as compiled code does.
KERNEL_TABLE = Row(
    "Triton's kernel table",
    _kernel_tables,
    _set_kernel_tables,
    policy=Policy.RESTORE,
    needs=[f"{_TRITON}.kernel_side_table.{part}" for part in _NEEDED_PARTS],
    api=f"{_TRITON}.kernel_side_table",
)
SETTINGS = [
    Row(
        "registered Inductor choices",
        _registered_choices,
        lambda wanted: setattr(sys.modules[_CHOICES], _REGISTERED, dict(wanted)),
        view=labelled("registered Inductor choices"),
        keyed=True,
        declaration=True,
        entry_names="registered Inductor choices[*]",
        api=f"{_CHOICES}.register_inductor_choices",
    ),
    Row(
        "Inductor's choices handler",
        _choices,
        _set_choices,
        excuse=_is_inductors_own,
        needs=["torch._inductor.virtualized.threadlocal", "torch._inductor.virtualized._choices._key"],
        api="torch._inductor.virtualized.V.set_choices_handler",
    ),
    _Triton().row("Triton's knobs", entry_names="triton.knobs.*", api="triton.knobs"),
    KERNEL_TABLE,
    *OPERATOR_TABLES,
]
