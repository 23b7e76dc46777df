"""The verdicts on one noted call, which come from the two comparisons with eager."""

from __future__ import annotations

import dataclasses
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._base.secrets import masked
from ...report.survey import PASSED, UNCHECKED, UNSUPPORTED, WRONG, Break, Judgement
from ..assertions.export import NO_INPUTS, assert_export_matches_eager
from ..assertions.parity import assert_matches_eager
from ..assertions.verdicts import ParityError
from ..comparison import further, inputs
from ..comparison.calls import CallRunner
from ..comparison.copying import Call
from ..comparison.criteria import Criteria
from ..comparison.originals import entry_point
from ..comparison.variations import Variation
from ..recording.events import CompileRecord
from ..recording.recorder import recording
from .samples import Sample

_TORCH_REFUSES = ("Dynamo skips it", "torch cannot trace it for a backend", "torch.export cannot export it")


def _reason(error: BaseException) -> str:
    """Put a failure on one line: its title, and the first item if it lists some."""
    title, *rest = map(str.strip, str(error).strip().splitlines() or [""])
    return textwrap.shorten(masked(" ".join([title, *rest[:1]]) if title.endswith(":") else title), 300)


def _judgement(compare: Callable[[], object]) -> Judgement:
    try:
        compare()
    except ParityError as error:
        if error._says_nothing not in (None, *_TORCH_REFUSES):
            return Judgement(UNCHECKED, error._says_nothing)
        is_refused = error._says_nothing or error.kind in ("exception", "not compiled")
        return Judgement(UNSUPPORTED if is_refused else WRONG, _reason(error), str(error.site or "") or None)
    except Exception as error:
        return Judgement(UNCHECKED, f"{type(error).__name__}: {_reason(error)}")
    return Judgement(PASSED)


def _why_unusable(sample: Sample) -> str | None:
    """Run a call eagerly, which spares the compiles if it is one that raises."""
    try:
        with sample.surroundings():
            (outcome,) = CallRunner(sample.fn, [sample.call], Criteria()).run_eagerly(Variation())
    except Exception as error:
        return f"{type(error).__name__}: {_reason(error)}"
    return f"its calls raise {type(outcome.error).__name__}" if outcome.error else None


def _breaks(record: CompileRecord, packages: Sequence[str]) -> Iterator[Break]:
    """Place each break at the innermost line of the packages that leads to it, in a file named from their root."""
    roots = {}
    for package in filter(sys.modules.__contains__, packages):
        module = sys.modules[package]
        for path in getattr(module, "__path__", None) or [str(module.__file__)]:
            roots[path] = os.path.join(*package.split(".")[:-1], os.path.basename(path))
    for found in record.graph_breaks:
        places = ((caller, root) for caller in found._callers for root in roots)
        own = [(caller, root) for caller, root in places if f"{caller.filename}{os.sep}".startswith(root + os.sep)]
        for caller, root in own[:1]:
            file = (roots[root] + caller.filename.removeprefix(root)).replace(os.sep, "/")
            yield Break(file, caller.lineno, caller.own_function, found.reason, found.fix)


def check_compiled(sample: Sample, with_sizes: bool, backend: str | None, packages: Sequence[str]) -> Judgement:
    """Compare a call compiled. With no ``backend``, torch's default is the one that was chosen for the run."""
    if why := _why_unusable(sample):
        return Judgement(UNCHECKED, why)
    options: dict[str, Any] = {"vary": further.Frugal(["values", "sizes"] if with_sizes else ["values"])}
    options |= {"backend": backend} if backend else {}
    with sample.surroundings(), recording() as record:
        found = _judgement(lambda: assert_matches_eager(sample.fn, sample.call.args, sample.call.kwargs, **options))
    return found._replace(graph_breaks=tuple(dict.fromkeys(_breaks(record, packages))))


def _with_batch(call: Call, size: int) -> tuple[Call, list[torch.Tensor]]:
    """Give another size to the first dimension of the first tensor, and of those that agree with it there."""
    tensors = [tensor for tensor in further.inputs_of(call._asdict()).values() if tensor.dim() and len(tensor)]
    new = {}
    for tensor in tensors:
        if len(tensor) == len(tensors[0]) and inputs.is_varied(tensor):
            values = inputs.resized(tensor, {0: size})
            new[id(tensor)] = inputs.placed(values, tensor, values.contiguous().stride())
    return further.with_inputs(call, new), list(new.values())


def _export_for_any_batch(sample: Sample) -> Judgement:
    (first, batched), (second, _) = _with_batch(sample.call, 5), _with_batch(sample.call, 7)
    if not batched or _why_unusable(dataclasses.replace(sample, call=first)):  # eager itself takes no other
        return Judgement(UNCHECKED)
    if not first.kwargs.keys() <= inspect.signature(entry_point(sample.fn)).parameters.keys():
        return Judgement(UNCHECKED)  # torch takes no dynamic_shapes for a call that fills **kwargs
    shapes = torch.export.ShapesCollection()
    for tensor in batched:
        shapes[tensor] = {0: torch.export.Dim.AUTO}
    options: dict[str, Any] = {"also": [second], "dynamic_shapes": shapes, "vary": ()}
    return _judgement(lambda: assert_export_matches_eager(sample.fn, first.args, first.kwargs, **options))


def _with_constants(sample: Sample) -> Sample:
    """Bind a function's arguments that an export cannot take, such as a device, as its caller's module would."""
    fn, (args, kwargs, *_) = sample.fn, sample.call
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    rest = {key: value for key, value in given.items() if not isinstance(value, NO_INPUTS)}
    if len(rest) == len(given) or not inspect.isfunction(fn):
        return sample
    constants, keys, count = {key: given[key] for key in given.keys() - rest.keys()}, list(rest), len(args)

    def bound(*values: Any) -> Any:
        own = constants | dict(zip(keys, values, strict=True))
        return fn(*[own.pop(index) for index in range(count)], **own)

    bound.__qualname__ = fn.__qualname__
    return dataclasses.replace(sample, fn=bound, call=Call(tuple(rest.values()), {}))


def check_exported(sample: Sample, with_sizes: bool) -> Judgement:
    sample = _with_constants(sample)
    if why := _why_unusable(sample):
        return Judgement(UNCHECKED, why)
    with sample.surroundings():
        found = _judgement(lambda: assert_export_matches_eager(sample.fn, sample.call.args, sample.call.kwargs))
        if not (found.verdict == PASSED and with_sizes):
            return found
        dynamic = _export_for_any_batch(sample)
    if dynamic.verdict == WRONG:
        return dynamic._replace(reason=f"With a dynamic batch size: {dynamic.reason}", serves_other_batches=False)
    return found._replace(serves_other_batches={PASSED: True, UNSUPPORTED: False}.get(dynamic.verdict))
