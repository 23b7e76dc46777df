"""Faults that a backend might have. Each takes a ``Run`` and the graph's arguments, and returns its outputs."""

import copy
import dataclasses
import re
from collections.abc import Callable

import torch

# Softmax cancels the bias of an attention key, so a change to that is no fault.
_CANCELS = re.compile("(key|k_proj)_parameters_bias")


@dataclasses.dataclass
class Run:
    graph: torch.fx.GraphModule
    compiled: Callable
    #: Chooses among the weights.
    seed: int
    earlier: list | None = None
    #: Whether the graph has nothing for the fault to act on.
    is_immune: bool = False

    def changing(self, args, is_wanted, change):
        """Run the compiled graph with one of the parameters that ``is_wanted`` accepts replaced."""
        names = [node.name for node in self.graph.graph.find_nodes(op="placeholder")]
        places = [n for n, arg in enumerate(args) if isinstance(arg, torch.nn.Parameter) and is_wanted(arg)]
        places = [n for n in places if not _CANCELS.search(names[n])]
        chosen = places[(len(places) // 3 + 3 * self.seed) % len(places)] if places else None
        self.is_immune = chosen is None
        return self.compiled(*(change(arg) if n == chosen else arg for n, arg in enumerate(args)))


def gradient(change):
    def hooked(weight):
        view = weight.view_as(weight)
        view.register_hook(change)
        return view

    return lambda run, args: run.changing(args, lambda weight: weight.ndim > 1, hooked)


def first_output(change):
    def fault(run, args):
        first, *others = run.compiled(*args)
        return [first + (change(first) - first).detach(), *others]

    return fault


def one_element_off(output):
    wrong = output.detach().contiguous().clone()
    wrong.view(-1)[-1] += 0.1 * wrong.float().square().mean().sqrt()
    return wrong


def transposed_weight(run, args):
    def is_square(weight):
        return weight.ndim > 1 and weight.shape[-1] == weight.shape[-2] > 1

    return run.changing(args, is_square, lambda weight: weight.mT.contiguous())


def dropped_vector(run, args):
    return run.changing(args, lambda weight: weight.ndim == 1, lambda weight: weight - weight.detach())


def half_precision(run, args):
    return run.changing(args, lambda weight: weight.ndim > 1, lambda w: w + (w.half().to(w.dtype) - w).detach())


def dropped_write(run, args):
    copies = [arg.clone() if isinstance(arg, torch.Tensor) and not arg.requires_grad else arg for arg in args]
    outputs = run.compiled(*copies)
    run.is_immune = all(new is old or torch.equal(new, old) for new, old in zip(copies, args, strict=True))
    return outputs


def replayed_result(run, args):
    outputs = run.compiled(*args)
    run.earlier = run.earlier or [output.detach() for output in outputs]
    return [
        new + (old - new).detach() if new.is_floating_point() else old
        for new, old in zip(outputs, run.earlier, strict=True)
    ]


def edited(edit):
    def fault(run, args):
        graph = torch.fx.GraphModule(run.graph, copy.deepcopy(run.graph.graph))
        before = graph.code
        for node in graph.graph.nodes:
            edit(node)
        graph.recompile()
        run.is_immune = graph.code == before
        return graph(*args)

    return fault


def wrong_epsilon(node):
    def larger(value):
        return 1e-4 if isinstance(value, float) and 0 < value <= 1e-5 else value

    node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), larger)


def tanh_gelu(node):
    if node.target is torch.nn.functional.gelu:
        node.kwargs = {"approximate": "tanh"}


def healthy(run, args):
    return run.compiled(*args)


FAULTS = {
    "one gradient zeroed": gradient(torch.zeros_like),
    "one gradient 10% too large": gradient(lambda grad: grad * 1.1),
    "one gradient 1% too large": gradient(lambda grad: grad * 1.01),
    "one row of a gradient zeroed": gradient(
        lambda grad: grad.index_fill(0, grad.new_full([1], len(grad) // 2).long(), 0)
    ),
    "a write dropped": dropped_write,
    "epsilon of 1e-4": edited(wrong_epsilon),
    "tanh GELU for the exact one": edited(tanh_gelu),
    "one weight transposed": transposed_weight,
    "one bias or scale dropped": dropped_vector,
    "one weight rounded to float16": half_precision,
    "a result replayed": replayed_result,
    "output 0.1% too large": first_output(lambda output: output * 1.001),
    "one output element off by 10%": first_output(one_element_off),
}
