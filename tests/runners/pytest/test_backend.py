import pytest
import torch

from compiler_testing._base.gate import exists
from compiler_testing.runners.default_backend import DefaultBackend
from tests.helpers import python, write
from tests.runners.pytest.helpers import run

PROJECT = """
    import torch

    @torch.compile
    def double(x):
        return x * 2
"""
SUITE = """
    from compiler_testing import CompilerTestCase
    import torch, project

    @torch._dynamo.register_backend
    def vendor(graph, inputs):
        return lambda *args: [result + 100 for result in graph(*args)]

    class T(CompilerTestCase):
        on_leak = "fail"

        def test_unnamed(self):
            self.assertEqual(project.double(torch.ones(1)), [102])
            self.assertEqual(torch.compile(torch.neg, mode="max-autotune")(torch.ones(1)), [99])
            model = torch.nn.Sequential(torch.nn.ReLU())
            self.assertEqual(torch.compile(model)(torch.ones(1)), [101])

        test_again = test_unnamed

        def test_named(self):
            self.assertEqual(torch.compile(torch.neg, backend="eager")(torch.ones(1)), [-1])
"""


@pytest.mark.spawns
def test_option_reaches_what_a_conftest_imports_and_leaves_torch_to_be_imported_by_it(tmp_path):
    write(
        tmp_path,
        project=PROJECT,
        test_it=SUITE,
        conftest="import sys\nassert 'torch' not in sys.modules\nimport project",
    )
    assert "3 passed" in run(tmp_path, "--compiler-backend=vendor", "-n1", fork=False)


@pytest.mark.spawns
def test_variable_under_unittest_and_a_name_that_is_no_backend(tmp_path):
    write(tmp_path, project=PROJECT, test_it=SUITE)
    python("-m", "unittest", cwd=tmp_path, fork=True, COMPILER_TESTING_BACKEND="vendor")
    output = python("-m", "unittest", cwd=tmp_path, status=1, fork=True, COMPILER_TESTING_BACKEND="vendr")
    assert "is 'vendr', which is no backend" in output


def test_is_undone():
    def counts():
        torch.compiler.reset()
        torch.compile(torch.sin)(torch.ones(4))
        return sum(torch._dynamo.utils.counters["inductor"].values())

    with DefaultBackend("eager"):
        assert counts() == 0
    assert counts() > 0


@pytest.mark.skipif(not exists("torch._dynamo.eval_frame._maybe_fire_backend_init"), reason="this torch sets none up")
@pytest.mark.parametrize("is_late", [False, True], ids=["registered", "registered later"])
def test_backend_is_set_up_before_its_first_graph(is_late):
    events = []

    def vendor(graph, inputs):
        events.append("compile")
        return graph

    vendor._dynamo_backend_init = lambda: events.append("init")
    with DefaultBackend("vendor"):
        compiled = torch.compile(lambda x: x + 1) if is_late else None
        torch._dynamo.register_backend(vendor)
        (compiled or torch.compile(lambda x: x + 1))(torch.ones(1))
    assert events == ["init", "compile"]
