"""``site.kernel``, and the script that reproduces a failure."""

import pickle
import re

import pytest
import torch

from compiler_testing import ParityError, assert_export_matches_eager, assert_matches_eager
from tests.helpers import python, write
from tests.runners.pytest.helpers import run

pytestmark = pytest.mark.locates

CHIP = """
import os, torch
from functorch.compile import make_boxed_func, nop
from torch._dynamo.backends.common import aot_autograd

aten = torch.ops.aten
WRONG = {
    "strides": (aten.mm.default, lambda a, b: a.as_strided(a.shape, (a.shape[1], 1)) @ b),
    "raises": (aten.tanh.default, lambda x: 1 / 0),
    "alias": (aten.clone.default, lambda x: x),
    "size": (aten.tanh.default, lambda x: x.tanh() * (len(x) < 5)),
}

def plant(graph, _=None):
    operator, kernel = WRONG.get(os.environ.get("BUG"), (None, None))
    for node in graph.graph.nodes:
        if node.target is operator:
            node.target = kernel
    return torch.fx.Interpreter(graph).run

def compiler(graph, _):
    return make_boxed_func(plant(graph))

everywhere = aot_autograd(fw_compiler=compiler)
in_backward = aot_autograd(fw_compiler=nop, bw_compiler=compiler)

def through(program):
    return plant(program.module())
"""


@pytest.fixture
def chip(library):
    return library(CHIP)


def model():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh(), torch.nn.Linear(2, 2))


def failure(fn, *args, check=assert_matches_eager, **options):
    with pytest.raises(ParityError) as caught:
        check(fn, args, **options)
    return caught.value


def assert_reproduces(error, folder, bug):
    script = error.write_reproducer(folder / "out")
    assert "Traceback" in python(script, status=1, fork=True, BUG=bug)
    assert "The two agree." in python(script, fork=True, BUG="")
    assert "compiler_testing" not in re.findall(r"(?m)^(?:from|import) (\w+)", script.read_text())
    return script.read_text()


@pytest.mark.spawns
@pytest.mark.parametrize("backend", ["everywhere", "in_backward"])
def test_kernel_of_the_backward_pass_has_its_strides(chip, monkeypatch, tmp_path, backend):
    monkeypatch.setenv("BUG", "strides")
    error = failure(model(), torch.randn(4, 3), backend=getattr(chip, backend))
    assert error.site.op == "linear"
    assert error.site.kernel == "aten.mm.default(float32[2, 4] strides (1, 2), float32[4, 3] strides (3, 1))"
    assert f"The kernel of the backward pass is {error.site.kernel}" in str(error)
    script = assert_reproduces(pickle.loads(pickle.dumps(error)), tmp_path, "strides")
    assert ("aten.mm.default" in script) == (backend == "everywhere")


@pytest.mark.spawns
@pytest.mark.parametrize(
    "bug, fn, also, kernel",
    [
        ("raises", model(), [], "aten.tanh.default(float32[4, 2]"),
        ("alias", lambda x: (x.clone(), x.sin()), [], "aten.clone.default(float32[4, 3]"),
        ("size", model(), [(torch.ones(9, 3),)], "aten.tanh.default(float32[9, 2]"),
    ],
)
def test_other_kinds_of_failure(chip, monkeypatch, tmp_path, bug, fn, also, kernel):
    monkeypatch.setenv("BUG", bug)
    error = failure(fn, torch.randn(4, 3), also=also, backend=chip.everywhere)
    assert error.site.kernel.startswith(kernel)
    assert_reproduces(error, tmp_path, bug)


@pytest.mark.spawns
def test_export_through_a_function(chip, monkeypatch, tmp_path):
    monkeypatch.setenv("BUG", "size")
    error = failure(model().eval(), torch.randn(6, 3), check=assert_export_matches_eager, through=chip.through)
    assert_reproduces(error, tmp_path, "size")


def test_backend_with_no_aot_autograd_has_no_kernel_and_a_local_one_no_script(tmp_path):
    error = failure(torch.sin, torch.ones(2), backend=lambda graph, _: lambda x: [x.cos() * graph(x)[0].sum().sign()])
    assert error.site.kernel is None
    with pytest.raises(ValueError, match=r"no part of a graph|Define it at the top level"):
        error.write_reproducer(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_without_a_search_there_is_no_script(chip, monkeypatch, tmp_path):
    monkeypatch.setenv("BUG", "raises")
    with pytest.raises(ValueError, match="needs locate=True"):
        failure(model(), torch.randn(4, 3), backend=chip.everywhere, locate=False).write_reproducer(tmp_path)


@pytest.mark.spawns
def test_switch_writes_one_for_each_failure_and_nothing_is_written_unasked(tmp_path):
    tests = """
        import chip, pytest, torch
        from compiler_testing import assert_matches_eager

        @pytest.mark.parametrize("rows", [2, 6, 7])
        def test_tanh(rows):
            assert_matches_eager(lambda x: x.sin().tanh(), (torch.randn(rows, 3),), backend=chip.everywhere)
    """
    write(tmp_path, chip=CHIP, test_it=tests)
    run(tmp_path, "-k", "6", status=1, BUG="size")
    assert list(tmp_path.rglob("*.pt")) == []
    assert "Reproducer: " in run(tmp_path, "--compiler-reproducers=out", status=1, BUG="size")
    assert sorted(file.name for file in tmp_path.glob("out/*.py")) == ["reproduce_tanh_1.py", "reproduce_tanh_2.py"]


def test_stretches_that_raise_print_nothing(capfd):
    def widens(graph, _):
        for node in graph.graph.find_nodes(op="call_method", target="sin"):
            node.target = "flatten"
        return torch.fx.Interpreter(graph).run

    assert failure(lambda x: torch.mm(x.sin(), x), torch.ones(2, 2), backend=widens).site
    assert "Traceback" not in capfd.readouterr().err
