"""One call of the user's code, reduced to values that can be compared with another's."""

from __future__ import annotations

import dataclasses
import itertools
import random
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from ..._base.values import detached_copy, has_only_identity, is_array, same
from ...isolation.door import device_random_state
from . import internals
from .criteria import Kind
from .devices import CPU, is_elsewhere
from .walk import Node, edges, is_installed_object, key_names

_PLAIN = (int, float, str, type(None))
# Elsewhere, as on MPS, a pointer may be a handle, and only tensors of one storage can be told to overlap.
_WITH_ADDRESSES = ("cpu", "cuda", "xpu", "npu")
_PRIVATE = re.compile(r"[.:]_(?!_)")
_EARLIER = "what an earlier call returned"


@dataclasses.dataclass(frozen=True)
class Entry:
    """One output, piece of state or gradient."""

    #: That of a difference in it: "values" for an output, "writes" or "gradients".
    kind: Kind
    path: str
    value: Any
    requires_grad: bool = False
    #: For state: whether the call changed it.
    is_written: bool = True
    is_from_backward: bool = False
    #: Those of a tensor, whose ``value`` may be a copy on the CPU.
    device: torch.device | None = None
    strides: tuple[int, ...] | None = None
    #: For an output that has parts: the path of the entry that each step leads to.
    links: Mapping[str, str] = dataclasses.field(default_factory=dict)
    #: For state: whether it is an input, a parameter or a buffer that the call has found there.
    is_data: bool = False

    @property
    def is_cache(self) -> bool:
        return bool(_PRIVATE.search(self.path)) and not self.is_data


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
    #: By the label that a failure gives each, which for state says when it was read.
    entries: dict[str, Entry] = dataclasses.field(default_factory=dict)
    sharing: dict[str, Sharing] = dataclasses.field(default_factory=dict)
    #: The paths at which the call put another tensor into the state.
    stored: frozenset[str] = frozenset()
    #: The paths of the outputs that are tensors which the call was given, and did not write to.
    echoed: frozenset[str] = frozenset()
    #: What ended the call, or else the backward pass.
    error: Exception | None = None
    backward_error: Exception | None = None
    #: The paths of the tensors that the backward pass started from, or None if gradients were not asked for.
    loss_terms: frozenset[str] | None = None
    #: The types of the devices that the call is meant for.
    devices: frozenset[str] = frozenset()
    #: The state of torch's generators after the call, and whether the call has changed it.
    random_state: Any = None
    has_drawn: bool = False
    #: The generators outside torch that the call has drawn from, by paths such as ``random.state``.
    other_draws: frozenset[str] = frozenset()

    @property
    def any_error(self) -> Exception | None:
        return self.error or self.backward_error


def pieces(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Return a nested tensor or a subclass as its type and the tensors in it, and anything else as it is."""
    if isinstance(value, torch.Tensor) and value.is_nested:
        yield path, f"a nested tensor of layout {value.layout}"
        yield from ((f"{path}[{index}]", part) for index, part in enumerate(value.detach().unbind()))
    elif isinstance(value, torch.Tensor) and (inner := internals.inner_tensors(value)):
        yield path, f"a {type(value).__name__} of shape {tuple(value.shape)}"
        for name, part in inner.items():
            yield from pieces(f"{path}.{name}", part)
    else:
        yield path, value
        if isinstance(value, torch.Tensor) and (tangent := unpack_dual(value).tangent) is not None:
            yield f"{path}.tangent", tangent


def snapshot(value: Any) -> Any:
    """Return a copy that later code does not change. That of a tensor waits on the CPU."""
    if is_elsewhere(value, CPU):
        return value.detach().cpu()
    return detached_copy(value)


def gradient_path(path: str) -> str:
    return f"gradient of {path}"


def device_of(value: Any) -> torch.device | None:
    return value.device if isinstance(value, torch.Tensor) else None


def _strides_of(value: Any) -> tuple[int, ...] | None:
    """Return a tensor's strides. The stride of a dimension of one element means nothing, and is given as 0."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or not value.numel():
        return None
    return tuple(stride if size > 1 else 0 for size, stride in zip(value.shape, value.stride(), strict=True))


def _is_name(value: Any) -> bool:
    return isinstance(value, str) or (type(value) is tuple and all(map(_is_name, value)))


def _is_private_list_of_names(path: str, value: Any) -> bool:
    """Whether this is a list of names in a private attribute.

    Such a list is often made from a set, whose order changes with the hash seed, and is another under Dynamo.
    """
    return type(value) is list and bool(value) and all(map(_is_name, value)) and bool(re.search(r"\._\w+$", path))


def is_identical(a: Any, b: Any) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and same(a, b)
    if a is b or a.layout != b.layout or internals.has_no_values(a) or internals.has_no_values(b):
        return a is b
    if a.device != b.device:
        a, b = a.detach().cpu(), b.detach().cpu()
    if a.layout != torch.strided and not a.is_mkldnn:
        a, b = a.to_sparse_coo().coalesce(), b.to_sparse_coo().coalesce()
        return a.shape == b.shape and same(a.indices(), b.indices()) and same(a.values(), b.values())
    return same(a, b)


def _data_in(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values among some objects that a call may write to, and the order of each ``OrderedDict``."""
    # What an installed package keeps in an object that the code was not given, such as a kernel, is its own affair.
    of_packages = tuple(f"{path}." for path, value in objects.items() if ":" in path and is_installed_object(value))
    data = {}
    for path, value in objects.items():
        if isinstance(value, torch.Tensor) or is_array(value):
            data[path] = value
        elif path.startswith(of_packages):
            continue
        elif isinstance(value, _PLAIN):
            data[path] = value
        elif _is_private_list_of_names(path, value):
            data[path] = sorted(value, key=repr)
        elif isinstance(value, OrderedDict) and len(value) > 1:
            data[f"{path}.keys()"] = key_names(value)
    return data


class State:
    """The data that can be reached from some roots at one moment.

    It copies nothing that is unchanged since ``earlier``, or that equals its twin. ``twins`` has, by the id of a
    tensor, one that nothing will write to.
    """

    def __init__(
        self, roots: Mapping[str, Any], twins: Mapping[int, torch.Tensor], earlier: State | None = None
    ) -> None:
        self.objects = dict(edges(roots, is_leaf=_is_private_list_of_names))
        self.tensors = {path: value for path, value in self.objects.items() if isinstance(value, torch.Tensor)}
        self.grads = {f"{path}.grad": tensor.grad for path, tensor in self.tensors.items() if tensor.is_leaf}
        self.values: dict[str, Any] = {}
        self.devices: dict[str, torch.device | None] = {}
        self.grad_paths: set[str] = set()
        copies: dict[int, tuple[Any, Any]] = {}  # with each piece, so that its id is not used again
        for whole, value in (_data_in(self.objects) | self.grads).items():
            if isinstance(value, torch.Tensor) and torch.nn.parameter.is_lazy(value):
                continue
            for path, piece in pieces(whole, value):
                if earlier and path in earlier.values and is_identical(earlier.values[path], piece):
                    self.values[path] = earlier.values[path]
                else:
                    if id(piece) not in copies:
                        twin = twins.get(id(piece))
                        has_twin = twin is not None and is_identical(twin, piece)
                        copies[id(piece)] = piece, twin if has_twin else snapshot(piece)
                    self.values[path] = copies[id(piece)][1]
                self.devices[path] = device_of(piece)
                if whole in self.grads:
                    self.grad_paths.add(path)

    def random_state(self) -> list[Any]:
        own = [value.get_state() for value in self.objects.values() if isinstance(value, torch.Generator)]
        return [torch.get_rng_state(), device_random_state(), own]

    def _is_data(self, path: str) -> bool:
        """Whether a path leads to an input, a parameter or a buffer."""
        owner, _, name = path.rpartition(".")
        module = self.objects.get(owner)
        is_registered = isinstance(module, torch.nn.Module) and any(name in t for t in internals.module_tables(module))
        return path in self.tensors and (is_registered or path.startswith(("args", "kwargs")))

    def entries(self, earlier: State, is_from_backward: bool) -> dict[str, Entry]:
        moment = "after the backward pass" if is_from_backward else "after the call"
        found = {}
        for path, value in self.values.items():
            is_written = path not in earlier.values or earlier.values[path] is not value
            kind: Kind = "gradients" if path in self.grad_paths else "writes"
            requires_grad = path in self.tensors and self.tensors[path].requires_grad
            device, is_data = self.devices[path], earlier._is_data(path)
            found[f"{path} ({moment})"] = Entry(
                kind, path, value, requires_grad, is_written, is_from_backward, device, is_data=is_data
            )
        return found


def other_generators() -> dict[str, Any]:
    """Return the states of Python's and NumPy's global generators, by the paths that ``ignore`` has for them."""
    states: dict[str, Any] = {"random.state": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy.random.state"] = numpy_random.get_state()
    return states


def output_entries(nodes: Mapping[str, Node], state: State) -> dict[str, Entry]:
    """Return the parts of an output by path. A container appears as its type, so that structure is compared too."""
    known = {id(value): path for path, value in reversed(state.objects.items())}
    found = {}
    for whole, (leaf, links) in nodes.items():
        if links is not None:
            found[whole] = Entry("values", whole, type(leaf), links=links)
            continue
        if has_only_identity(leaf) and id(leaf) in known and not isinstance(leaf, type | None):
            leaf = Passed(known[id(leaf)])
        requires_grad = isinstance(leaf, torch.Tensor) and leaf.requires_grad
        parts = dict(pieces(whole, leaf))
        for path, piece in parts.items():
            inner = {other.removeprefix(whole): other for other in parts if path == whole != other}
            device, strides = device_of(piece), _strides_of(piece)
            found[path] = Entry(
                "values", path, snapshot(piece), requires_grad, device=device, strides=strides, links=inner
            )
    return found


def paired_outputs(
    actual: Outcome, expected: Outcome, is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    """Return the parts of two outputs side by side, each pair once, with a path that leads to it.

    One side may have returned a container twice where the other has two equal ones, so their own paths can differ.
    """
    queue: deque[tuple[str, str | None, str | None]] = deque([("output", "output", "output")])
    seen = set()
    while queue:
        path, ours, theirs = queue.popleft()
        if ((ours, theirs) in seen and ours and theirs) or not is_wanted(path):
            continue
        seen.add((ours, theirs))
        got, wanted = actual.entries.get(ours or ""), expected.entries.get(theirs or "")
        yield path, got, wanted
        if got and wanted:
            steps = {**wanted.links, **got.links}
            queue.extend((path + step, got.links.get(step), wanted.links.get(step)) for step in steps)


def _has_memory(tensor: torch.Tensor) -> bool:
    return internals.is_plain(tensor) and bool(tensor.numel() and tensor.data_ptr())


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def sharing(
    returned: Mapping[str, torch.Tensor], before: State, after: State, returned_earlier: list[torch.Tensor]
) -> dict[str, Sharing]:
    """Find, for each tensor that the call returned or stored, the earlier ones that it overlaps."""
    kept = {path: tensor for path, tensor in after.tensors.items() if before.tensors.get(path) is tensor}
    stored = {path: tensor for path, tensor in sorted(after.tensors.items()) if path not in kept}
    earlier = [(_EARLIER, tensor) for tensor in returned_earlier if not internals.replays_graphs(tensor.device)]
    by_space: dict[Any, list[tuple[str, torch.Tensor, int, int]]] = {}
    found = {}
    for path, tensor in itertools.chain(earlier, kept.items(), stored.items(), returned.items()):
        if not _has_memory(tensor):
            continue
        storage = None if tensor.device.type in _WITH_ADDRESSES else tensor.untyped_storage().data_ptr()
        neighbours = by_space.setdefault((tensor.device, storage), [])
        start, end = _span(tensor)
        if path not in kept and path != _EARLIER:
            others = {name: other for name, other, first, last in neighbours if first < end and start < last}
            is_same_object = any(other is tensor for other in others.values())
            found[path] = Sharing(frozenset(others), is_same_object)
        neighbours.append((path, tensor, start, end))
    return found
