"""torch's operator database, which is private API, and the operators in it that have no answer to compare."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ..._base.patching import patched
from ...isolation import journal
from ...isolation.catalogue import ROWS, TORCH_STATE
from ...isolation.generators import SavedGenerators
from ...isolation.table import Table, write
from ..comparison.copying import Call, Copier

_MODULE = "torch.testing._internal.common_methods_invocations"
# Importing it freezes torch.backends' flags, and the packages that it brings add warning filters.
_SPOILT = Table([*ROWS["Backends"], *(row for row in ROWS["The interpreter"] if row.name == "warning filters")])

_NO_INPUTS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_NO_ANSWER = {
    "it returns uninitialised memory": (
        *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
        *("resize_", "resize_as_"),
    ),
    "its result is unique only up to signs or order": (
        *("linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank"),
        *("linalg.qr", "qr", "geqrf"),
    ),
    "it reads memory outside its input": ("as_strided.partial_views",),
}


@functools.cache
def _module() -> Any:
    with journal.begin(journal.SURROUNDINGS):
        before, generators = _SPOILT.read(), SavedGenerators(TORCH_STATE.generators)
        try:
            return importlib.import_module(_MODULE)
        except ImportError as error:
            raise ImportError(
                f"OperatorTestCase cannot import torch's operator database: {error}. "
                "It needs NumPy, so try: pip install numpy"
            ) from error
        finally:
            write(before, _SPOILT.read())
            generators.restore()  # some releases seed them


class DatabaseOperator:
    """One entry of the database."""

    def __init__(self, info: Any) -> None:
        self._info = info
        #: With its variant, as in ``div.floor_rounding``.
        self.name = ".".join(filter(None, [info.name, info.variant_test_name]))

    def matches(self, pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for name in (self.name, self._info.name))

    def why_untestable(self, dtype: torch.dtype) -> str | None:
        if dtype not in self._info.supported_dtypes("cpu"):
            return f"torch's CPU kernel does not take {dtype}"
        return next((reason for reason, names in _NO_ANSWER.items() if self.name in names), None)

    def module(self) -> torch.nn.Module:
        return _Operator(self._info.op).eval()

    def samples(self, dtype: torch.dtype, requires_grad: bool) -> Iterator[Call]:
        """Yield the arguments of each sample. They are made on the CPU, so that a device needs no kernel for that."""
        has_gradient = self._info.supports_autograd and dtype in self._info.supported_backward_dtypes("cpu")
        for sample in self._info.sample_inputs("cpu", dtype, requires_grad=requires_grad and has_gradient):
            yield Call((sample.input, *sample.args), dict(sample.kwargs))


def moved(call: Call, device: torch.device) -> Call:
    """Give a copy of a sample on a device."""
    (own,) = Copier(None, [call]).copy(device).calls
    if own.kwargs.get("device") is not None:
        own.kwargs["device"] = str(device)
    return own


def for_export(model: torch.nn.Module, kwargs: Mapping[str, Any]) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Move the keywords that an export cannot take, such as a dtype, into an operator's module."""
    fixed = {key: value for key, value in kwargs.items() if isinstance(value, _NO_INPUTS)}
    if not (fixed and isinstance(model, _Operator)):
        return model, dict(kwargs)
    rest = {key: value for key, value in kwargs.items() if key not in fixed}
    return _Operator(functools.partial(model.function, **fixed)).train(model.training), rest


class _Operator(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def chosen(patterns: Sequence[str], owner: str) -> list[DatabaseOperator]:
    operators = list(map(DatabaseOperator, _module().op_db))
    for pattern in patterns:
        if not any(operator.matches(pattern) for operator in operators):
            names = [operator.name for operator in operators]
            close = [name for name in names if name.endswith(f".{pattern}")] or difflib.get_close_matches(
                pattern, names
            )
            advice = f"Did you mean {close[0]!r}?" if close else "Use OpInfo names, such as 'nn.functional.*'."
            raise ValueError(f"{owner}.operators has {pattern!r}, which matches no operator. {advice}")
    return [operator for operator in operators if any(map(operator.matches, patterns))]


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def without_reseeding() -> contextlib.AbstractContextManager[None]:
    """Take away the seeding around the database's random operators, which hides them from Dynamo and from us."""
    return patched([(_module(), "wrapper_set_seed", lambda _: _call)] if hasattr(_module(), "wrapper_set_seed") else [])
