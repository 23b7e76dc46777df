"""Which operator a node of a graph calls, whether Dynamo or ATen spells it. This is private API of torch."""

from __future__ import annotations

import inspect
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._base.gate import Feature, lazy, resolve
from ..._base.secrets import masked

_ops = lazy("torch._ops")
IDENTIFYING = Feature(
    "assert_ops cannot work",
    [f"torch._ops.{name}" for name in ("HigherOrderOperator", "OpOverload", "OpOverloadPacket")],
)

_MAKE_FX = "torch.fx.experimental.proxy_tensor.make_fx"
_ATEN_NAMES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "invert": "bitwise_not"}
_ATEN_NAMES |= {"and_": "bitwise_and", "or_": "bitwise_or", "xor": "bitwise_xor"}
_ATEN_NAMES |= {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}

_LONGEST_CHOSEN_NUMBER = 8
_FUNCTIONAL = {"cross_entropy": "cross_entropy_loss", "unfold": "im2col", "fold": "col2im"}


class Operator(NamedTuple):
    #: Such as ``aten::add``, or None for a function that is no operator.
    name: str | None
    #: None for all of them, or where a graph does not say which.
    overload: str | None
    #: None for an overload or a packet.
    function: Any

    @property
    def plain_name(self) -> str | None:
        """The name less the prefix of a kernel, as ``_softmax`` and ``native_layer_norm`` have."""
        return self.name and re.sub("^aten::(?:_|native_)", "aten::", self.name)

    @property
    def is_torchs(self) -> bool:
        return str(getattr(self.function, "__module__", "")).startswith("torch")

    def __str__(self) -> str:
        if self.function is not None:
            return str(getattr(self.function, "__name__", self.function))
        return ".".join(filter(None, [str(self.name).replace("::", "."), self.overload]))


def _aten_name(name: str) -> str | None:
    return f"aten::{name}" if isinstance(getattr(torch.ops.aten, name, None), _ops().OpOverloadPacket) else None


def identify(target: Any) -> Operator | None:
    """Find the operator that a target calls, or give None for what cannot be one."""
    target = getattr(target, "_opoverload", target)  # what torch.library.custom_op returns
    if not isinstance(target, _ops().OpOverload | _ops().OpOverloadPacket):
        target = getattr(target, "_op", target)  # ExecuTorch's wrapper
    if isinstance(target, _ops().OpOverload):
        return Operator(target._schema.name, target._overloadname, None)
    if isinstance(target, _ops().OpOverloadPacket):
        return Operator(target._qualified_op_name, None, None)
    if not (inspect.isroutine(target) or isinstance(target, _ops().HigherOrderOperator)):
        return None
    name = target.__name__
    if getattr(operator, name, None) is target:
        return Operator(_aten_name(_ATEN_NAMES.get(name, name)), None, target)
    home = getattr(target, "__objclass__", target).__module__ or ""
    if home.partition(".")[0] != "torch":
        return Operator(None, None, target)
    if home == "torch.nn.functional":
        name = _FUNCTIONAL.get(name, name)
    is_higher_order = hasattr(torch.ops.higher_order, name)  # torch.cond and its kin
    return Operator(f"higher_order::{name}" if is_higher_order else _aten_name(name), None, target)


def called_by(node: Any) -> Iterator[Operator]:
    if node.op == "call_method":
        yield Operator(_aten_name(node.target), None, getattr(torch.Tensor, node.target, node.target))
    elif node.op == "call_function":
        found = identify(node.target) or Operator(None, None, node.target)
        value = node.meta.get("val", node.meta.get("example_value"))
        is_on_sizes = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and found.function is not None
        yield found._replace(name=None) if is_on_sizes else found
        # An operator that writes to its inputs, or has effects, is passed to a wrapper.
        yield from filter(None, (identify(arg) for arg in node.args if isinstance(arg, _ops().OpOverload)))


def aten_operators(graph: torch.fx.GraphModule) -> list[Operator]:
    """Run a graph of Dynamo's on its fake inputs, and list the operators that it dispatches. Other graphs have none."""
    metas = [node.meta for node in graph.graph.nodes if node.op.startswith("call_")]
    # A strict export keeps Dynamo's examples, next to its own.
    if not any("example_value" in meta for meta in metas) or all("val" in meta for meta in metas):
        return []
    inputs = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    traced = resolve(_MAKE_FX)(torch.fx.Interpreter(graph).run, tracing_mode="symbolic")(*inputs)
    modules = [module for module in traced.modules() if isinstance(module, torch.fx.GraphModule)]
    return [found for module in modules for node in module.graph.nodes for found in called_by(node)]


def _described(value: Any, with_all: bool) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(_described(item, with_all) for item in value)}]"
    if isinstance(value, torch.Tensor):
        text = str(value.dtype).removeprefix("torch.")
        if value.is_nested:
            return f"nested {text}{[list(part.shape) for part in value.unbind()]}"
        text += str(list(value.shape))
        has_strides = value.layout == torch.strided and value.dim() and (with_all or not value.is_contiguous())
        text += f" strides {value.stride()}" if has_strides else ""
        return (
            f"{text} offset {value.storage_offset()}" if with_all and has_strides and value.storage_offset() else text
        )
    if isinstance(value, float | complex) and not with_all and len(repr(value)) > _LONGEST_CHOSEN_NUMBER:
        return f"<{type(value).__name__}>"
    return (masked(repr(value)) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value)))[:60]


def signature(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], with_all: bool = True) -> str:
    """Describe a call, with the dtypes, shapes and strides of its tensors.

    Without ``with_all``, it leaves out offsets, the strides of a contiguous tensor, and a number that looks random.
    """
    keywords = [f"{key}={_described(value, with_all)}" for key, value in kwargs.items()]
    return f"{name}({', '.join([*(_described(value, with_all) for value in args), *keywords])})"
