"""An operator that gets tests, wherever it comes from, and one sample of it."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from ..._base.blocks import Manager
from ..assertions.export import NO_INPUTS
from ..comparison.copying import Call, Copier
from ..comparison.further import inputs_of, with_inputs
from ..recording.operators import identify, signature

_TORCHS = "aten::", "prim::", "prims::"
#: The inputs of a backward kernel belong together. as_strided, given an offset, and ctc_loss, given fewer classes,
#: read outside an input. The others write at indices, and if two of those become equal, either write may win.
_NOT_VARIED = re.compile(r"backward|as_strided|ctc_loss|max_unpool|index_copy|(\b|_)put|\bscatter_?\b")
_NO_ANSWER = {
    "it returns uninitialised memory": (
        *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
        *("resize_", "resize_as_"),
    ),
    "its result is unique only up to signs or order": (
        *("linalg.eig", "linalg.eigvals", "linalg.eigh", "linalg.svd", "svd", "svd_lowrank", "pca_lowrank"),
        *("linalg.qr", "qr", "geqrf", "linalg_eig", "_linalg_eigh", "_linalg_svd", "linalg_qr"),
    ),
    "it reads memory outside its input": ("as_strided.partial_views",),
}


class OperatorSample(NamedTuple):
    call: Call
    #: What its signature does not show, such as "with a NaN". It is empty for a sample that is taken as it comes.
    how: str = ""
    is_in_place: bool = False


class TestedOperator:
    __test__ = False
    #: None where the test class chooses them.
    dtypes: Collection[torch.dtype] | None = None
    in_place: Callable[..., Any] | None = None

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        #: The ``vary`` of a comparison that names none.
        self.vary = () if _NOT_VARIED.search(name) else None

    def __repr__(self) -> str:
        return f"<operator {self.name}>"

    @property
    def is_custom(self) -> bool:
        found = identify(self.function)
        return bool(found and found.function is None and not str(found.name).startswith(_TORCHS))

    def grad_mode(self) -> Manager:
        """Return the block in which its samples are checked."""
        return contextlib.nullcontext()

    def why_untestable(self, dtype: torch.dtype) -> str | None:
        plain = self.name.split(".")[1] if self.name.startswith("aten.") else self.name
        return next((reason for reason, names in _NO_ANSWER.items() if plain in names), None)

    def samples(self, dtype: torch.dtype, requires_grad: bool) -> list[Call]:
        raise NotImplementedError

    def paths_on_host(self, dtype: torch.dtype) -> set[str]:
        """Name the arguments that stay on the CPU, wherever the others are."""
        return set()

    def module(self, sample: OperatorSample) -> OperatorModule:
        return OperatorModule(self.in_place if sample.is_in_place else self.function).eval()

    def run_eagerly(self, sample: OperatorSample, device: torch.device | None = None) -> Any:
        own = moved(sample.call, device)
        return self.module(sample)(*own.args, **own.kwargs)

    def name_of(self, sample: OperatorSample, with_all: bool = False) -> str:
        """Name a sample by what it is, and not by its place in a list, which another release of torch would change."""
        call = signature(self.name + "_" * sample.is_in_place, sample.call.args, sample.call.kwargs, with_all)
        return f"{call} {sample.how}".strip()


def moved(call: Call, device: torch.device | None, on_host: Collection[str] = ()) -> Call:
    """Give a copy of a sample, on a device if one is given."""
    (own,) = Copier(None, [call]).copy(device).calls
    if device and own.kwargs.get("device") is not None:
        own.kwargs["device"] = str(device)
    if not on_host:
        return own
    there, here = inputs_of(own._asdict()), inputs_of(moved(call, None)._asdict())
    return with_inputs(own, {id(there[path]): here[path] for path in on_host if path in here})


def detached(call: Call) -> Call:
    """Give a sample whose tensors need no gradients, so that it gets an inference graph."""
    return call._replace(args=_detached(call.args), kwargs={key: _detached(item) for key, item in call.kwargs.items()})


def _detached(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    return value.detach() if isinstance(value, torch.Tensor) and value.requires_grad else value


class OperatorModule(torch.nn.Module):
    """The ``fn`` of a check."""

    #: How often any operator has run as plain Python. It is on the class, where no comparison takes it for a write.
    eager_calls = 0

    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            OperatorModule.eager_calls += 1
        return self.function(*args, **kwargs)


def for_export(model: torch.nn.Module, kwargs: Mapping[str, Any]) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Move the keywords that an export cannot take, such as a dtype, into an operator's module."""
    fixed = {key: value for key, value in kwargs.items() if isinstance(value, NO_INPUTS)}
    if not (fixed and isinstance(model, OperatorModule)):
        return model, dict(kwargs)
    rest = {key: value for key, value in kwargs.items() if key not in fixed}
    return OperatorModule(functools.partial(model.function, **fixed)).train(model.training), rest
