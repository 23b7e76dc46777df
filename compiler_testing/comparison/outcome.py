"""One call of the user's code, reduced to values that can be compared with another's."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .._values import detached_copy, has_only_identity, is_array, same
from . import internals
from .walk import edges, leaves

_EARLIER = "what an earlier call returned"


class Role(enum.Enum):
    OUTPUT = enum.auto()
    STATE = enum.auto()
    GRADIENT = enum.auto()


class Entry(NamedTuple):
    role: Role
    value: Any
    requires_grad: bool = False
    #: For state: whether the call changed it.
    is_written: bool = True


@dataclasses.dataclass(frozen=True)
class Passed:
    """Stands for an object that came out as it went in, where each run has a copy of its own."""

    path: str

    def __repr__(self) -> str:
        return f"the object at {self.path}"


class Sharing(NamedTuple):
    """The tensors whose memory one overlaps."""

    paths: frozenset[str]
    is_same_object: bool


@dataclasses.dataclass
class Outcome:
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    sharing: dict[str, Sharing] = dataclasses.field(default_factory=dict)
    #: What ended the call, or else the backward pass.
    error: Exception | None = None
    backward_error: Exception | None = None


def pieces(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A nested tensor or a subclass as its type and the tensors in it, and anything else as it is."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        yield path, f"a nested tensor of layout {value.layout}"
        yield from ((f"{path}[{index}]", part) for index, part in enumerate(value.detach().unbind()))
    elif isinstance(value, torch.Tensor) and (inner := internals.inner_tensors(value)):
        yield path, f"a {type(value).__name__} of shape {tuple(value.shape)}"
        for name, part in inner.items():
            yield from pieces(f"{path}.{name}", part)
    else:
        yield path, value


def _is_data(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float | str | None) or is_array(value)


def is_identical(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and same(a, b)
    if a is b or (a.layout, a.device) != (b.layout, b.device):
        return a is b
    if a.layout != torch.strided and not a.is_mkldnn:
        a, b = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
        return a.shape == b.shape and same(a.indices(), b.indices()) and same(a.values(), b.values())
    return same(a, b)


class State:
    """The data that can be reached from some roots at one moment. It shares unchanged copies with ``earlier``."""

    def __init__(self, roots: Mapping[str, Any], earlier: State | None = None) -> None:
        self.objects = dict(edges(roots))
        self.tensors = {path: value for path, value in self.objects.items() if isinstance(value, torch.Tensor)}
        data = {path: value for path, value in self.objects.items() if _is_data(value)}
        self.grads = {f"{path}.grad": tensor.grad for path, tensor in self.tensors.items() if tensor.is_leaf}
        self.values: dict[str, Any] = {}
        self.grad_paths: set[str] = set()
        copies: dict[int, Any] = {}
        for whole, value in (data | self.grads).items():
            if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
                continue
            for path, piece in pieces(whole, value):
                if earlier and path in earlier.values and is_identical(earlier.values[path], piece):
                    self.values[path] = earlier.values[path]
                elif piece is value:
                    if id(piece) not in copies:
                        copies[id(piece)] = detached_copy(piece)
                    self.values[path] = copies[id(piece)]
                else:
                    self.values[path] = detached_copy(piece)
                if whole in self.grads:
                    self.grad_paths.add(path)

    def entries(self, earlier: State, moment: str) -> dict[str, Entry]:
        found = {}
        for path, value in self.values.items():
            is_written = path not in earlier.values or earlier.values[path] is not value
            role = Role.GRADIENT if path in self.grad_paths else Role.STATE
            requires_grad = path in self.tensors and self.tensors[path].requires_grad
            found[f"{path} ({moment})"] = Entry(role, value, requires_grad, is_written)
        return found


def output_entries(output: Any, state: State) -> dict[str, Entry]:
    known = {id(value): path for path, value in reversed(state.objects.items())}
    found = {}
    for whole, leaf in leaves(output, "output"):
        if has_only_identity(leaf) and id(leaf) in known and not isinstance(leaf, type | None):
            leaf = Passed(known[id(leaf)])
        requires_grad = isinstance(leaf, torch.Tensor) and leaf.requires_grad
        for path, piece in pieces(whole, leaf):
            found[path] = Entry(Role.OUTPUT, detached_copy(piece), requires_grad)  # later code may change it
    return found


def _has_memory(tensor: torch.Tensor) -> bool:
    try:
        return internals.is_plain(tensor) and bool(tensor.numel() and tensor.data_ptr())
    except RuntimeError:  # CUDA graphs take back what an earlier call returned, and say so
        return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def sharing(output: Any, before: State, after: State, returned_earlier: list[torch.Tensor]) -> dict[str, Sharing]:
    """For each tensor that the call returned or stored, the earlier ones that it overlaps."""
    returned = {path: leaf for path, leaf in leaves(output, "output") if isinstance(leaf, torch.Tensor)}
    kept = {path: tensor for path, tensor in after.tensors.items() if before.tensors.get(path) is tensor}
    stored = {path: tensor for path, tensor in sorted(after.tensors.items()) if path not in kept}
    by_storage: dict[int, list[tuple[str, torch.Tensor]]] = {}
    found = {}
    earlier = [(_EARLIER, tensor) for tensor in returned_earlier]
    for path, tensor in itertools.chain(earlier, kept.items(), stored.items(), returned.items()):
        if not _has_memory(tensor):
            continue
        neighbours = by_storage.setdefault(tensor.untyped_storage().data_ptr(), [])
        if path not in kept and path != _EARLIER:
            start, end = _span(tensor)
            others = {name: other for name, other in neighbours if _span(other)[0] < end and start < _span(other)[1]}
            found[path] = Sharing(frozenset(others), any(other is tensor for other in others.values()))
        neighbours.append((path, tensor))
    return found
