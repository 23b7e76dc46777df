"""``vary``: the further calls that a comparison makes from those that it was given."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from . import inputs, internals, walk
from .copying import Call, Further, with_tensors
from .watching import current_watch

NAMES = VALUES, LAYOUTS, SIZES, MODES, SPECIAL_VALUES = "values", "layouts", "sizes", "modes", "special values"
#: In a model with more bytes of parameters, the default calls change no parameter and have no backward pass.
SMALL_MODEL = 2**24

TILE, _MAX_SIZES_TRIED = 128, 4
_GROWTH, _FEW_NODES, _MANY_NODES = 1.3, 32, 300
SPECIALS = {
    "a NaN": [math.nan],
    "infinities": [math.inf, -math.inf],
    "a zero and a tiny number": [0.0, 1e-30],
    "large numbers": [1e4, -1e4],
}

#: By the path of a tensor and one of its dimensions, a size.
Sizes = dict[tuple[str, int], int]


class Frugal(list[str]):
    """Names for ``vary`` that need not yield a call. Only the size of the batch changes, and only in small graphs.

    A graph with several symbolic sizes, compiled again for each 1 and 0, takes ten times as long.
    """


def chosen_names(vary: Any) -> tuple[list[str], list[str]]:
    """Check the ``vary`` keyword. Return the names in effect, and those that the user has named one by one."""
    if vary is None:
        watch = current_watch()
        return [VALUES] if watch is None or watch.vary is None else list(watch.vary), []
    given = list(vary) if isinstance(vary, Iterable) and not isinstance(vary, str) else [vary]
    for name in given:
        if not isinstance(name, str) or name not in (*NAMES, "all"):
            choices = ", ".join(map(repr, NAMES))
            raise ValueError(f"vary takes {choices}, a list of those, 'all', or () for none; got {name!r}.")
    names = [name for name in NAMES if name in given or "all" in given]
    return names, [] if isinstance(vary, Frugal) else [name for name in names if name in given]


def _is_no_input(path: str, value: Any) -> bool:
    return callable(value) and not isinstance(value, torch.Tensor)


def inputs_of(roots: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Find the tensors among the arguments by their paths, outside of any module or function."""
    found = walk.edges({name: roots[name] for name in ("args", "kwargs")}, is_leaf=_is_no_input)
    unique = {id(value): (path, value) for path, value in reversed(list(found)) if isinstance(value, torch.Tensor)}
    return dict(reversed(unique.values()))


def with_inputs(call: Call, new: dict[int, torch.Tensor]) -> Call:
    """Copy a call, with new tensors in the place of some inputs, which are given by their ids."""
    return with_tensors(call, new, _is_no_input)


def _layout(path: str, tensor: torch.Tensor) -> str:
    offset = f" at offset {tensor.storage_offset()}" if tensor.storage_offset() else ""
    return f"{path} of shape {tuple(tensor.shape)} and strides {tensor.stride()}{offset}"


@contextlib.contextmanager
def _changed_in_place(paths: Sequence[str], with_parameters: bool, roots: Mapping[str, Any]) -> Iterator[None]:
    changed = [tensor for path, tensor in inputs_of(roots).items() if path in paths]
    parameters = [tensor for tensor in walk.tensors(roots) if type(tensor) is torch.nn.Parameter and with_parameters]
    for tensor in changed + [tensor for tensor in parameters if tensor.is_floating_point()]:
        if internals.is_plain(tensor):
            inputs.halve_in_part(tensor)
    torch.clear_autocast_cache()  # or eager would go on with the parameters as it had cast them
    yield


@contextlib.contextmanager
def _in_mode(is_training: bool | None, has_gradients: bool, roots: Mapping[str, Any]) -> Iterator[None]:
    outermost = walk.outermost_modules(roots) if is_training is not None else []
    modules = {module: module.training for model in outermost for module in model.modules()}
    try:
        for module in outermost:
            module.train(bool(is_training))
        with torch.set_grad_enabled(has_gradients):
            yield
    finally:
        for module in outermost:
            module.train(modules[module])
        for module, was_training in modules.items():
            module.training = was_training


def _with_gradients(tensor: torch.Tensor) -> torch.Tensor:
    return inputs.placed(tensor.detach().cpu(), tensor, tensor.stride()).requires_grad_()


@dataclasses.dataclass
class CallMaker:
    """Makes the further calls of one comparison. They are the same in each run."""

    fn: Any
    given: Sequence[Call]
    #: Whether the compiled code follows the model's parameters and its mode, as opposed to having frozen them.
    follows_model: bool
    #: Whether the code is compiled for any size from the start.
    is_dynamic: bool
    #: No tensor is resized to more.
    max_elements: int = 2**22
    is_frugal: bool = False

    def __post_init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        reached = walk.reachable({"fn": self.fn, "calls": [call[:2] for call in self.given]})
        self._modules = [value for value in reached if isinstance(value, torch.nn.Module)]
        self._tensors = [value for value in reached if isinstance(value, torch.Tensor)]
        parameters = [tensor for tensor in self._tensors if type(tensor) is torch.nn.Parameter]
        self._is_small = sum(tensor.numel() * tensor.itemsize for tensor in parameters) <= SMALL_MODEL

    def make(self, names: Sequence[str]) -> list[Call]:
        """Make the calls in the order of ``NAMES``, so that a NaN gets into the model's state last."""
        makers = self._values, self._layouts, self._sizes, self._modes, self._special_values
        return [call for name, make in zip(NAMES, makers, strict=True) if name in names for call in make()]

    def _varied(self, call: Call) -> dict[str, torch.Tensor]:
        """List the inputs that can be made anew. One that shares its memory, or that the code holds too, cannot."""
        given = inputs_of(call._asdict())
        found, held = {path: t for path, t in given.items() if inputs.is_varied(t)}, [*self._held, *given.values()]
        users = collections.Counter(t.untyped_storage().data_ptr() for t in held if internals.is_plain(t))
        return {path: t for path, t in found.items() if users[t.untyped_storage().data_ptr()] == 1 or not t.numel()}

    @functools.cached_property
    def _held(self) -> list[torch.Tensor]:
        """The model's own tensors. A function's are left out, as a test's own variables are often among them."""
        return [tensor for module in self._modules for tensor in (*module.parameters(False), *module.buffers(False))]

    def _remade(self, call: Call, new: Mapping[str, torch.Tensor], how: str, further: Further) -> Call:
        old = inputs_of(call._asdict())
        made = with_inputs(call, {id(old[path]): tensor for path, tensor in new.items()})
        label = f"{call.label or 'the call'} {how} (vary={further.name!r})"
        is_cheap = self._is_small or further.may_compile
        return made._replace(label=label, further=further, with_gradients=call.with_gradients and is_cheap)

    def _values(self) -> Iterator[Call]:
        yield self._remade(self.given[0], {}, "again", Further(VALUES))
        yield from self._at_unseen_sizes()
        for call in reversed(self.given):
            new, old = {}, self._varied(call)
            for path, tensor in old.items():
                offset = 1 if tensor.storage_offset() != 1 else 0
                new[path] = inputs.placed(inputs.fresh(tensor, self._generator), tensor, tensor.stride(), offset)
            are_equal = all(torch.equal(new[path].cpu(), old[path].cpu()) for path in new)
            how = "with " if are_equal else "with other values, and "
            how += ", ".join(_layout(*pair) for pair in new.items())
            latest = self._remade(call, new, how, Further(VALUES, may_be_refused=True))
            yield from [latest] if new else []
        paths = [path for path, tensor in new.items() if inputs.has_free_floats(tensor)]
        has_parameters = self.follows_model and self._is_small and torch.nn.Parameter in map(type, self._tensors)
        if changed := paths + ["the parameters"] * has_parameters:
            further = Further(VALUES, may_be_refused=True)
            further = further._replace(around=functools.partial(_changed_in_place, paths, has_parameters))
            label = f"the call after every third element of {' and '.join(changed)} was halved in place (vary='values')"
            yield latest._replace(label=label, further=further, with_gradients=False)

    def _all_sizes(self, call: Call) -> Sizes:
        return {(path, dim): size for path, t in self._varied(call).items() for dim, size in enumerate(t.shape) if size}

    def groups(self, call: Call) -> list[Sizes]:
        """List the sets of dimensions that may stand for one size: those that are equal, or each tensor's first."""
        groups: dict[int, Sizes] = collections.defaultdict(dict)
        for place, size in self._all_sizes(call).items():
            groups[size][place] = size
        found = []
        for group in list(groups.values())[:_MAX_SIZES_TRIED]:
            firsts = {
                (path, dim): size for path, (dim, size) in {p: (d, s) for (p, d), s in reversed(group.items())}.items()
            }
            found += [group] if len(firsts) == len(group) else [firsts, group]
        return found

    def _unseen(self, size: int) -> int:
        """Choose a size that no given call has. It is smaller if it can be, as a limit is then less likely."""
        seen = {size for call in self.given for size in self._all_sizes(call).values()}
        choices: list[int] = [*range(size - 1, 1, -1), *range(size + 1, size + 2 + len(seen))]
        return next(other for other in choices if other not in seen)

    def resized(self, call: Call, sizes: Sizes, further: Further) -> Iterator[Call]:
        """Yield the call at other sizes, unless that would be too large."""
        new = {}
        for path, tensor in self._varied(call).items():
            if own := {dim: size for (other, dim), size in sizes.items() if other == path}:
                if math.prod(own.get(dim, size) for dim, size in enumerate(tensor.shape)) > self.max_elements:
                    return
                values = inputs.resized(tensor, own)
                values = inputs.fresh(values, self._generator) if values.is_floating_point() else values
                new[path] = inputs.placed(values, tensor, inputs.dense_strides(values.shape, inputs.order_of(tensor)))
        how = "with " + ", ".join(f"{path} of shape {tuple(tensor.shape)}" for path, tensor in new.items())
        yield self._remade(call, new, how, further._replace(may_be_refused=True, sizes=sizes))

    def _at_unseen_sizes(self) -> Iterator[Call]:
        """Run a graph that was compiled for dynamic sizes at others. One that was not leaves those calls to eager."""
        last, tensors = self.given[-1], self._varied(self.given[-1])
        earlier = [self._all_sizes(call) for call in self.given]
        dynamic = {
            (path, dim): size
            for (path, dim), size in earlier[-1].items()
            if dim in internals.marked_dims(tensors[path]) or any(s.get((path, dim), size) != size for s in earlier)
        }
        for group in [dynamic] if dynamic else self.groups(last) * self.is_dynamic:
            for choose in (self._unseen, lambda size: 2 * size):  # the second keeps a size divisible
                yield from self.resized(last, {place: choose(size) for place, size in group.items()}, Further(VALUES))

    def _sizes(self) -> Iterator[Call]:
        call, further = self.given[0], Further(SIZES, may_compile=True)
        for group in self.groups(call)[: 1 if self.is_frugal else None]:
            size = next(iter(group.values()))
            past_a_tile = TILE + 1 if size != TILE + 1 else 2 * TILE + 1
            for other in dict.fromkeys([self._unseen(size), 2 * size, past_a_tile, 1, 0]):
                yield from self.resized(call, dict.fromkeys(group, other), further) if other != size else ()

    def _layouts(self) -> Iterator[Call]:
        call, seen = self.given[0], []
        tensors = {path: tensor for path, tensor in self._varied(call).items() if tensor.numel() > 1}
        first = dict(list(tensors.items())[:1])  # alone too, as a kernel may take the layout of one input for all
        for strides_of, chosen in [*((layout, tensors) for layout in _LAYOUTS), (_permuted, first)]:
            strides = {path: tuple(strides_of(tensor)) for path, tensor in chosen.items()}
            strides = {path: own for path, own in strides.items() if own != tensors[path].stride()}
            if strides and strides not in seen:
                seen.append(strides)
                new = {
                    path: inputs.placed(tensors[path].detach().cpu(), tensors[path], strides[path]) for path in strides
                }
                how = f"with {', '.join(_layout(*pair) for pair in new.items())}"
                yield self._remade(call, new, how, Further(LAYOUTS, may_compile=True, may_be_refused=True))

    def _modes(self) -> Iterator[Call]:
        call, has_gradients = self.given[0], torch.is_grad_enabled()
        can_switch = self.follows_model and self._modules
        is_training = any(module.training for module in self._modules)
        new = {}
        if not any(tensor.requires_grad for tensor in self._tensors):
            floats = {path: tensor for path, tensor in self._varied(call).items() if inputs.has_free_floats(tensor)}
            new, has_gradients = {path: _with_gradients(tensor) for path, tensor in floats.items()}, False
        for training in [None, not is_training] if can_switch else [None]:
            for gradients in [not has_gradients] if training is None else [True, False]:
                how = f"with requires_grad=True on {' and '.join(new)}" if new and gradients else ""
                how = how or ("with gradients" if gradients else "under no_grad")
                how += "" if training is None else " in training mode" if training else " in evaluation mode"
                around = functools.partial(_in_mode, training, gradients)
                further = Further(MODES, may_compile=True, may_be_refused=True, around=around)
                yield self._remade(call, new if gradients else {}, how, further)

    def _special_values(self) -> Iterator[Call]:
        call = self.given[0]
        floats = {path: tensor for path, tensor in self._varied(call).items() if inputs.has_free_floats(tensor)}
        for words, specials in reversed(SPECIALS.items()) if floats else ():
            new = {}
            for path, tensor in floats.items():
                values = inputs.with_special(tensor, specials, self._generator)
                new[path] = inputs.placed(values, tensor, tensor.stride())
            how = f"with {words} in {' and '.join(new)}"
            made = self._remade(call, new, how, Further(SPECIAL_VALUES, may_compile=True))
            # Which gradients become NaN depends on how a formula is written.
            yield made._replace(with_gradients=made.with_gradients and all(map(math.isfinite, specials)))


def _contiguous(tensor: torch.Tensor) -> list[int]:
    return inputs.dense_strides(tensor.shape, range(tensor.dim()))


def _permuted(tensor: torch.Tensor) -> list[int]:
    return inputs.dense_strides(tensor.shape, range(tensor.dim())[::-1])


def _strided(tensor: torch.Tensor) -> list[int]:
    return [2 * stride for stride in _contiguous(tensor)]


def _expanded(tensor: torch.Tensor) -> Sequence[int]:
    return [0, *_contiguous(tensor)[1:]] if inputs.has_free_floats(tensor) and tensor.dim() > 1 else tensor.stride()


def _channels_last(tensor: torch.Tensor) -> Sequence[int]:
    return inputs.dense_strides(tensor.shape, [0, *range(2, tensor.dim()), 1]) if tensor.dim() > 2 else tensor.stride()


_LAYOUTS: list[Callable[[torch.Tensor], Sequence[int]]] = [_contiguous, _permuted, _strided, _expanded, _channels_last]


class Unrolling:
    """Follows the graphs of a run. Code that loops over a dimension would take minutes to compile past a tile."""

    def __init__(self, graphs: Sequence[torch.fx.GraphModule], is_frugal: bool) -> None:
        """With ``is_frugal``, code that has large graphs is not compiled again at all."""
        self._graphs, self._counted, self._is_frugal = graphs, 0, is_frugal
        self._of_given: int | None = None
        self._places: Collection[tuple[str, int]] = ()

    def may_compile(self, further: Further) -> bool:
        """Is asked ahead of each further call in turn."""
        nodes = [node for graph in self._graphs[self._counted :] for node in graph.graph.nodes]
        latest = sum(isinstance(node.meta.get("example_value"), torch.Tensor) for node in nodes)
        self._of_given = latest if self._of_given is None else self._of_given
        has_grown = further.sizes.keys() == self._places and latest > max(_GROWTH * self._of_given, _FEW_NODES)
        self._counted, self._places = len(self._graphs), further.sizes.keys()
        if self._is_frugal and self._of_given > _MANY_NODES:
            return False
        return further.may_compile and not (has_grown and max(further.sizes.values(), default=0) > TILE)


def mark_resized(calls: Sequence[Call]) -> None:
    """Mark every dimension that some call resizes as dynamic, so that one graph serves all those calls."""
    resized = [call for call in calls if call.further and call.further.name == SIZES]
    places = {place for call in resized if call.further for place in call.further.sizes}
    for call in resized:
        for path, tensor in inputs_of(call._asdict()).items():
            internals.mark_dims(tensor, [dim for other, dim in places if other == path])
