"""torch's operator database and ``opcheck``, which bring in ``torch.testing._internal``. This is private API."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import functools
import importlib
import importlib.util
import sys
from typing import Any
from unittest import mock

import torch

from ..._base.patching import patched
from ...isolation import journal
from ...isolation.catalogue import ROWS, TORCH_STATE
from ...isolation.generators import SavedGenerators
from ...isolation.table import Table, write
from ..comparison.copying import Call
from ..comparison.further import inputs_of, with_inputs
from .tested import OperatorSample, TestedOperator

_MODULE = "torch.testing._internal.common_methods_invocations"
_OPCHECK = "torch.testing._internal.optests"
# Importing either freezes torch.backends' flags, and the packages that it brings add warning filters.
_SPOILT = Table([*ROWS["Backends"], *(row for row in ROWS["The interpreter"] if row.name == "warning filters")])


@functools.cache
def _imported(name: str) -> Any:
    with journal.begin(journal.SURROUNDINGS), contextlib.ExitStack() as stack:
        before, generators = _SPOILT.read(), SavedGenerators(TORCH_STATE.generators)
        try:
            if importlib.util.find_spec("hypothesis"):  # torch would load a profile of its own
                stack.enter_context(mock.patch("hypothesis.settings"))
            return importlib.import_module(name)
        except ImportError as error:
            raise ImportError(
                f"OperatorTestCase cannot import {name}: {error}. It needs NumPy, so try: pip install numpy"
            ) from error
        finally:
            write(before, _SPOILT.read())
            generators.restore()  # some releases seed them


def _as_call(sample: Any) -> Call:
    return Call((sample.input, *sample.args), dict(sample.kwargs))


def _with_gradient(call: Call) -> Call:
    floats = [tensor for tensor in inputs_of(call._asdict()).values() if tensor.is_floating_point()]
    return with_inputs(call, {id(tensor): tensor.detach().requires_grad_() for tensor in floats[:1]})


class DatabaseOperator(TestedOperator):
    """An ``OpInfo``, of the database or of the user's. Its name has its variant, as in ``div.floor_rounding``."""

    def __init__(self, info: Any) -> None:
        super().__init__(".".join(filter(None, [info.name, info.variant_test_name])), info.op)
        self._info, self.in_place = info, info.inplace_variant

    @property
    def takes_any_number(self) -> bool:
        """Whether it works element by element or is a reduction, so that no input is an index or a size."""
        kinds = {"UnaryUfuncInfo", "BinaryUfuncInfo", "ReductionOpInfo"}
        return not kinds.isdisjoint(cls.__name__ for cls in type(self._info).__mro__)

    def matches(self, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name in (self.name, self._info.name))

    def why_untestable(self, dtype: torch.dtype) -> str | None:
        if dtype not in self._info.supported_dtypes("cpu"):
            return f"torch's CPU kernel does not take {dtype}"
        return super().why_untestable(dtype)

    def samples(self, dtype: torch.dtype, requires_grad: bool) -> list[Call]:
        """They are made on the CPU, so that a device needs no kernel for that."""
        has_gradient = self._info.supports_autograd and dtype in self._info.supported_backward_dtypes("cpu")
        needs_one = requires_grad and has_gradient and (dtype.is_floating_point or dtype.is_complex)
        calls = list(map(_as_call, self._info.sample_inputs("cpu", dtype, requires_grad=needs_one)))
        plain = list(map(_as_call, self._info.sample_inputs("cpu", dtype))) if needs_one else calls
        if len(plain) > len(calls):  # torch keeps some from its numerical gradients, as those with a padding_idx
            seen = {self.name_of(OperatorSample(call)) for call in calls}
            calls += [_with_gradient(call) for call in plain if self.name_of(OperatorSample(call)) not in seen]
        return calls

    def reference_inputs(self, dtype: torch.dtype) -> list[Call]:
        """Return the harder samples that some operators have."""
        return list(
            map(_as_call, self._info.reference_inputs("cpu", dtype) if self._info.reference_inputs_func else ())
        )

    def dim_arguments(self) -> set[int | str]:
        """Return the keywords, and the positions, at which some overload of the operator takes dimensions."""
        packet = getattr(torch.ops.aten, self._info.aten_name or self._info.name, None)
        schemas = [getattr(packet, name)._schema for name in packet.overloads()] if packet else []
        arguments = [pair for schema in schemas for pair in enumerate(schema.arguments)]
        return {"dim", "dims", *(index for index, given in arguments if given.name.startswith("dim"))}

    def paths_on_host(self, dtype: torch.dtype) -> set[str]:
        """Ask for samples on another device, and see which arguments are on the CPU all the same."""
        on_host: dict[str, bool] = {}
        with contextlib.suppress(Exception):  # some are made from their own values
            for sample in self._info.sample_inputs("meta", dtype):
                tensors = inputs_of(_as_call(sample)._asdict())
                if any(tensor.is_meta for tensor in tensors.values()):
                    on_host |= {path: on_host.get(path, True) and tensor.is_cpu for path, tensor in tensors.items()}
        return {path for path in on_host if on_host[path]}


def is_op_info(value: object) -> bool:
    core = sys.modules.get("torch.testing._internal.opinfo.core")
    return core is not None and isinstance(value, core.OpInfo)


def matching(pattern: str, owner: str) -> list[DatabaseOperator]:
    operators = list(map(DatabaseOperator, _imported(_MODULE).op_db))
    if found := [operator for operator in operators if operator.matches(pattern)]:
        return found
    names = [operator.name for operator in operators]
    close = [name for name in names if name.endswith(f".{pattern}")] or difflib.get_close_matches(pattern, names)
    advice = f"Did you mean {close[0]!r}?" if close else "Use OpInfo names, such as 'nn.functional.*'."
    raise ValueError(f"{owner}.operators has {pattern!r}, which matches no operator. {advice}")


def opcheck(operator: TestedOperator, call: Call) -> None:
    """Check a custom operator's schema, fake kernel and autograd formula against what it does."""
    _imported(_OPCHECK)
    try:
        torch.library.opcheck(operator.function, call.args, call.kwargs)  # type: ignore[arg-type]
    except Exception as error:
        raise AssertionError(f"{operator.name} fails torch.library.{error}") from error.__cause__


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def without_reseeding() -> contextlib.AbstractContextManager[None]:
    """Take away the seeding around the database's random operators, which hides them from Dynamo and from us."""
    module = sys.modules.get(_MODULE)
    return patched([(module, "wrapper_set_seed", lambda _: _call)] if hasattr(module, "wrapper_set_seed") else [])
