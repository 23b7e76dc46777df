"""A failing graph as a script that needs only torch and the backend."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import re
import sys
import textwrap
from collections.abc import Collection, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from ..._base.origin import Origin, origin
from ..comparison.criteria import Criteria
from ..comparison.variations import present_autocasts
from ..comparison.wrappers import backend_behind

_SCRIPT = '''"""A graph that compiler_testing has seen to differ from eager. This exits with 0 once they agree."""

{imports}

CHECKED = {checked}
# Floats may be off by RTOL, and by ATOL or that share of a typical element. None goes by the dtype.
RTOL, ATOL, MIN_SNR = {rtol}, {atol}, {min_snr}


class Graph(torch.nn.Module):
{forward}


def lower(graph, inputs):
    return {lowering}


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, (list, tuple)) else [value]


def run(is_eager):
    """Make each call, and return what the last one has done."""
    device = {reference_device!r} if is_eager else None
    saved = torch.load(__file__.removesuffix(".py") + ".pt", map_location=device, weights_only=True)
    graph = Graph()
    vars(graph).update(saved["constants"])
    with {modes}:
        fn = graph if is_eager else lower(graph, tuple(saved["example"]))
        for leaves in saved["calls"]:
            inputs = [x.clone() if number in {written} else x for number, x in enumerate(leaves)]
            torch.manual_seed(0)
            outputs = [x for x in flat(fn(*inputs)) if torch.is_tensor(x)]
    found = {{"values": outputs, "writes": [x for x in flat(inputs) if torch.is_tensor(x)]}}
    if "aliasing" in CHECKED:
        memory = [x.untyped_storage().data_ptr() for x in found["writes"] + outputs]
        found["aliasing"] = [memory.index(address) for address in memory]
    if "strides" in CHECKED:
        found["strides"] = [x.stride() for x in outputs]
    terms = [x for x in outputs if x.requires_grad]
    if "gradients" in CHECKED and terms:
        weights = [torch.linspace(0.5, 1.5, x.numel()).view(x.shape).to(x) for x in terms]
        sources = [x for x in flat(leaves) if torch.is_tensor(x) and x.requires_grad]
        found["gradients"] = torch.autograd.grad(terms, sources, weights, materialize_grads=True)
    return found


def compare(got, wanted):
    if not (torch.is_tensor(wanted) and (wanted.is_floating_point() or wanted.is_complex())):
        return torch.testing.assert_close(got, wanted, check_device=False)
    got, wanted = got.detach().cpu(), wanted.detach().cpu()
    rtol = max(1e-4, 4 * torch.finfo({computes_in}).eps) if RTOL is None else RTOL
    sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
    atol = rtol * float(sizes.median() if len(sizes) else 1) if ATOL is None else ATOL
    if MIN_SNR is not None:
        assert (got - wanted).nan_to_num().norm() <= 10 ** (-MIN_SNR / 20) * sizes.norm(), "too much noise"
        atol = torch.inf
    torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True)


if __name__ == "__main__":
    expected, actual = run(is_eager=True), run(is_eager=False)
    for kind in filter(expected.__contains__, CHECKED):
        print("Comparing", kind)
        for pair in zip(actual[kind], expected[kind], strict=True):
            compare(*pair)
    print("The two agree.")
'''
_FROM_TORCH = "device", "inf", "nan"


def _path_to(module: ModuleType) -> list[str]:
    """Return the lines that let a script find a module which is not installed."""
    file = vars(module).get("__file__")
    if not file or origin(file) is not Origin.USER:
        return []
    root = Path(file).absolute().parents[module.__name__.count(".") + hasattr(module, "__path__")]
    return ["import sys", f"sys.path.append({str(root)!r})"]


def _import_of(value: Any, alias: str) -> list[str]:
    """Return the lines that import an object under a name. A ``ValueError`` says if no module has it."""
    home = sys.modules.get(getattr(value, "__module__", ""))
    plain = [module for module in [home, *sys.modules.values()] if type(module) is ModuleType]  # a lazy one would load
    for module in plain:
        names = [name for name, member in list(vars(module).items()) if member is value]
        if names and not module.__name__.startswith(("__main__", "compiler_testing")):
            return [*_path_to(module), f"from {module.__name__} import {names[0]} as {alias}"]
    raise ValueError(f"A script cannot import {value!r:.100}. Define it at the top level of a module of yours.")


class Lowering(NamedTuple):
    """The expression that makes a callable of ``graph``, and the objects that it names."""

    expression: str
    objects: dict[str, Any]

    @classmethod
    def by_backend(cls, wrapped: Any, is_dynamic: bool) -> Lowering:
        backend, tuning = backend_behind(wrapped)
        keywords: dict[str, Any] = {"dynamic": is_dynamic} | tuning
        if backend == "inductor":
            keywords["options"] |= {"fallback_random": True}
            return cls(f"torch.compile(graph, **{keywords!r})", {})
        return cls(f"torch.compile(graph, backend=backend, **{keywords!r})", {"backend": backend})

    @classmethod
    def by_export(cls, through: Any, is_dynamic: bool) -> Lowering:
        sizes = "[[torch.export.Dim.AUTO] * x.dim() if torch.is_tensor(x) else None for x in inputs]"
        target = f"through(torch.export.export(graph, inputs, dynamic_shapes={sizes if is_dynamic else None}))"
        expression = f"made.module() if isinstance(made := {target}, torch.export.ExportedProgram) else made"
        return cls(expression, {"through": through})


def _as_leaves(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_leaves, value))
    if isinstance(value, torch.Tensor):
        return torch.as_tensor(value.detach()).requires_grad_(value.requires_grad)
    return value


def _modes() -> str:
    devices = ["cpu", *filter(None, [getattr(torch.accelerator.current_accelerator(), "type", None)])]
    autocasts = [f"torch.autocast({device!r}, {dtype})" for device, dtype in present_autocasts(devices).items()]
    return ", ".join([f"torch.set_grad_enabled({torch.is_grad_enabled()})", *autocasts])


@dataclasses.dataclass
class Reproducer:
    """A script and its tensors. It is plain data, as it travels with an error."""

    name: str
    #: Empty if none can be made, for the reason in ``obstacle``.
    script: str
    saved: dict[str, Any]
    obstacle: str = ""

    @classmethod
    def of(
        cls,
        graph: GraphModule,
        calls: Sequence[Sequence[Any]],
        lowering: Lowering,
        criteria: Criteria,
        kinds: Collection[str],
    ) -> Reproducer:
        """Make the script for a graph whose last call fails in the present modes, in one of some ``kinds``."""
        code, nodes = graph.graph.python_code("self"), list(graph.graph.nodes)
        forward = re.sub(r";  \w+( = \w+)* = None", "", code.src.strip())
        forward = re.sub(r"(?<== self\.)[\w.]+", lambda name: name[0].replace(".", "_"), forward)
        used = {name: item for name, item in code.globals.items() if re.search(rf"(?<![\w.]){name}\b", forward)}
        held = {node.target: operator.attrgetter(node.target)(graph) for node in nodes if node.op == "get_attr"}
        try:
            if not all(map(torch.is_tensor, held.values())) or any(node.op == "call_module" for node in nodes):
                raise ValueError("The graph has a subgraph, as that of torch.cond, which a script cannot hold.")
            objects = {name: item for name, item in used.items() if name not in ("torch", *_FROM_TORCH)}
            imports = [line for pair in (objects | lowering.objects).items() for line in _import_of(*pair[::-1])]
        except ValueError as error:
            return cls("", "", {}, str(error))
        checked = [kind for kind in ("values", "writes", "gradients") if not criteria.ignored.covers(kind)]
        tolerances = criteria.tolerances
        rtol, atol = tolerances.of("gradients" if "gradients" in kinds else "values")
        script = _SCRIPT.format(
            imports="\n".join(dict.fromkeys(["import torch", f"from torch import {', '.join(_FROM_TORCH)}", *imports])),
            checked=checked + sorted({"aliasing", "strides"}.intersection(kinds)),
            rtol=rtol,
            atol=atol,
            min_snr=tolerances.min_snr,
            forward=textwrap.indent(forward, "    "),
            lowering=lowering.expression,
            reference_device=criteria.reference_device and str(criteria.reference_device),
            modes=_modes(),
            written=[number for number, x in enumerate(calls[-1]) if _may_be_written(x)],
            computes_in=criteria.computes_in or "wanted.dtype",
        )
        constants = {name.replace(".", "_"): tensor.detach() for name, tensor in held.items()}
        saved = {"calls": _as_leaves(calls), "example": _as_leaves(calls[0]), "constants": constants}
        names = [node.name for node in nodes if node.op.startswith("call_")]
        return cls(re.sub(r"_\d+$", "", names[-1]), script, saved)

    def write(self, folder: Path) -> Path:
        """Write the files under a name that is free, and return the script's path."""
        if self.obstacle:
            raise ValueError(self.obstacle)
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            script = folder / f"reproduce_{self.name}_{number}.py"
            try:
                script.touch(exist_ok=False)
            except FileExistsError:
                continue
            break
        torch.save(self.saved, script.with_suffix(".pt"))
        script.write_text(self.script, encoding="utf-8")
        return script


def _may_be_written(value: Any) -> bool:
    """Whether a script has to pass a copy, as autograd allows no write to a leaf. The copy has the same strides."""
    return isinstance(value, torch.Tensor) and not value.is_leaf and value.clone().stride() == value.stride()
