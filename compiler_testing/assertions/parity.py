"""``assert_matches_eager``."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch

from .._compat import uncompiled
from ..comparison.checkpoint import Checkpoint
from ..comparison.closeness import check_tolerances
from ..comparison.copying import copy_call
from ..comparison.outcome import Outcome, differences, repeatable
from ..comparison.walk import leaves, reachable, tensors
from ..recording.recorder import record_compiles
from .counts import NOTHING_COMPILED, listing

__unittest = True

_MAX_LISTED = 10


def check_call(fn: Any, args: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {fn!r}.")
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, got {type(args).__name__}. For one argument, write (x,).")


def _backward(output: Any, inputs: list[torch.Tensor]) -> None:
    outputs = [t for _, t in leaves(output, "") if isinstance(t, torch.Tensor) and t.requires_grad]
    if not outputs or not inputs:
        return
    # Uneven weights: the gradient of a plain sum is zero for softmax, normalisation and the like.
    generator = torch.Generator().manual_seed(0)
    weights = [(torch.rand(t.shape, generator=generator, device="cpu") + 0.5).to(t.device, t.dtype) for t in outputs]
    # Naming the inputs stops short of the caller's own graphs, but re-entrant checkpointing forbids it.
    torch.autograd.backward(outputs, weights, inputs=None if all(t.is_leaf for t in inputs) else inputs)


def _run(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any] | None) -> Outcome:
    call, sources = copy_call(fn, args, kwargs)
    target = call.get("model", fn)
    outcome = Outcome()
    # Functions are not copied, so what they capture has to be put back.
    with repeatable(Checkpoint({"functions": [value for _, value in reachable(call) if inspect.isroutine(value)]})):
        inputs = {path: tensor for path, tensor in (tensors(call) | sources).items() if tensor.requires_grad}
        for tensor in inputs.values():
            if tensor.is_leaf:
                tensor.grad = None
        if options is None:
            target = torch.compiler.set_stance("force_eager")(functools.partial(target))
        else:
            target = torch.compile(target, **options)
        try:
            output = target(*call["args"], **call["kwargs"])
            outcome.add("output", output)
            for path, tensor in tensors(call).items():
                outcome.add(f"{path} (after the call)", tensor)
        except Exception as error:
            outcome.error = error
            return outcome
        try:
            _backward(output, list(inputs.values()))
        except Exception as error:
            outcome.add("backward pass", f"raised {type(error).__name__}")
        for path, tensor in inputs.items():
            # Compiled code may give zeros for an unused input, where eager gives None.
            grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
            outcome.add(f"gradient of {path}", torch.zeros_like(tensor) if grad is None else grad.to_dense())
    return outcome


def assert_matches_eager(
    fn: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    **compile_kwargs: Any,
) -> None:
    """``torch.compile(fn, **compile_kwargs)`` agrees with eager on outputs, gradients and mutations.

    The caller's model and inputs are left as they were. Dynamo's caches are empty afterwards.
    """
    check_call(fn, args)
    check_tolerances(rtol, atol)
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict or None, got {type(kwargs).__name__}.")
    if compile_kwargs.get("options"):  # torch pops keys from the dict that it is given
        compile_kwargs["options"] = dict(compile_kwargs["options"])
    fn, kwargs = uncompiled(fn), dict(kwargs or {})
    eager = _run(fn, args, kwargs, None)
    with record_compiles() as record:
        compiled = _run(fn, args, kwargs, compile_kwargs)

    if found := differences(compiled, eager, rtol, atol):
        name = getattr(fn, "__qualname__", type(fn).__name__)
        lines = [f"{number}. {difference}" for number, difference in enumerate(found[:_MAX_LISTED], start=1)]
        headline = f"Compiled {name} differs from eager in {len(found)} place(s):"
        raise AssertionError("\n".join([headline, *lines])) from compiled.error or eager.error
    # Code that raises may leave no graph, but Dynamo must at least have got to it.
    if not (record._attempts if eager.error else record.graphs):
        raised = f"\nBoth sides raised {eager.error!r}." if eager.error else ""
        raise AssertionError(listing(NOTHING_COMPILED + raised, record.fallbacks)) from eager.error
