"""``operators_of``. It watches the dispatcher, which is private API of torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.blocks import Manager
from ..comparison import internals, walk
from ..comparison.calls import CallRunner, check_call
from ..comparison.copying import Call
from ..comparison.criteria import Criteria
from ..comparison.wrappers import uncompiled
from ..recording.operators import identify
from .tested import OperatorSample, TestedOperator, detached, moved

_BOOKKEEPING = ("profiler::", "prim::", "aten::detach", "aten::lift_fresh", "aten::_local_scalar_dense")


class ModelOperator(TestedOperator):
    """An overload that a model has run, with the arguments that it had."""

    def __init__(self, overload: Any) -> None:
        super().__init__(str(overload).removesuffix(".default"), overload)
        #: By dtype and then by name, the samples.
        self.dtypes: dict[torch.dtype, dict[str, Call]] = {}

    def grad_mode(self) -> Manager:
        """An inference graph runs with no gradients, and some kernels then return no workspace."""
        return super().grad_mode() if self.is_custom else torch.no_grad()

    def samples(self, dtype: torch.dtype, requires_grad: bool) -> list[Call]:
        return [call if requires_grad else detached(call) for call in self.dtypes[dtype].values()]

    def joined(self, other: ModelOperator) -> ModelOperator:
        """Return the operator with the samples of another model too."""
        both = ModelOperator(self.function)
        both.dtypes = {key: self.dtypes.get(key, {}) | other.dtypes.get(key, {}) for key in self.dtypes | other.dtypes}
        return both


class _Dispatches(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.operators: dict[Any, ModelOperator] = {}
        #: For each sample of a custom operator, the inputs that needed gradients, and the results.
        self._custom: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, found = Call(tuple(args), dict(kwargs or {})), identify(func)
        if not (found and found.overload) or str(found.name).startswith(_BOOKKEEPING):
            return func(*call.args, **call.kwargs)
        operator = self.operators.setdefault(func, ModelOperator(func))
        name, given = operator.name_of(OperatorSample(call)), walk.tensors({"call": call[:2]})
        if any(name in samples for samples in operator.dtypes.values()):
            return func(*call.args, **call.kwargs)
        before = moved(detached(call), None)
        result = func(*call.args, **call.kwargs)
        results = walk.tensors({"result": result})
        if tensors := [tensor for tensor in given + results if tensor.is_floating_point()] + given + results:
            operator.dtypes.setdefault(tensors[0].dtype, {})[name] = before
        if operator.is_custom:
            pairs = zip(given, walk.tensors({"call": before[:2]}), strict=False)
            self._custom.append(([copy for tensor, copy in pairs if tensor.requires_grad], results))
        return result

    def restore_gradients(self) -> None:
        """Have the samples of custom operators need gradients where the model has used their formulas."""
        for inputs, results in self._custom:
            for tensor in inputs if any(result.grad_fn for result in results) else ():
                tensor.requires_grad_()


def operators_of(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None
) -> list[Any]:
    """Run a module or a function once, forward and backward, and return what ran, for an ``OperatorTestCase``.

    A failed model names one site. These tests list every kernel that is wrong for it, in one run. Each distinct ATen or
    custom operator has its real arguments as samples, at their own shapes and strides. Under ``torch.no_grad()`` there
    is no backward pass. Your model and inputs are left as they were.

    >>> with torch.no_grad():
    ...     operators_of(torch.nn.Linear(3, 3), (torch.randn(4, 3),))
    [<operator aten.t>, <operator aten.addmm>]
    """
    check_call(model, args, kwargs)
    runner = CallRunner(uncompiled(model), [Call(args, dict(kwargs or {}))], Criteria())
    copies, dispatches = runner.copier.copy(), _Dispatches()
    leaves = [copies.leaves.get(id(tensor), tensor) for tensor in walk.tensors(copies.roots) if tensor.requires_grad]
    with runner.undone(is_eager=True), internals.eagerly():
        with dispatches:
            output = copies.fn(*copies.calls[0].args, **copies.calls[0].kwargs)
        terms = [tensor for tensor in walk.tensors({"output": output}) if tensor.grad_fn]
        weights = [torch.rand_like(tensor) + 0.5 for tensor in terms]
        if terms and leaves:
            with dispatches:
                torch.autograd.grad(terms, leaves, weights, allow_unused=True)
    dispatches.restore_gradients()
    if operators := [operator for operator in dispatches.operators.values() if operator.dtypes]:
        return operators
    raise ValueError(f"operators_of saw no operator, as {model!r:.100} computed nothing with torch on these arguments.")
