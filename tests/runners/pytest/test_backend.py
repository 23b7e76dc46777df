import pytest
import torch

from compiler_testing._base.gate import exists
from compiler_testing.report.runner import current_runner
from compiler_testing.runners.default_backend import DefaultBackend, about_backend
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
    output = run(tmp_path, "--compiler-backend=vendor", "-n1", fork=False)
    assert "3 passed" in output
    assert "6 graphs went to the backend 'vendor'." in output


@pytest.mark.spawns
def test_plugin_that_a_conftest_loads(tmp_path):
    write(tmp_path, project=PROJECT, test_it=SUITE, conftest="pytest_plugins = ['compiler_testing.pytest_plugin']")
    assert "6 graphs went" in run(tmp_path, "--compiler-backend=vendor", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


@pytest.mark.spawns
@pytest.mark.parametrize("name, status, text", [("vendor", 0, "No graph went to"), ("vendr", 1, "which is no backend")])
def test_backend_that_no_test_has_used(tmp_path, name, status, text):
    write(tmp_path, project=PROJECT, test_it=SUITE)
    assert text in run(tmp_path, f"--compiler-backend={name}", "-k", "test_named", status=status)


@pytest.mark.parametrize("name, expected", [("eager", "before the backend 'eager'"), ("inductor", "1 graph")])
def test_code_that_was_wrapped_before_the_choice(name, expected, monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *args, **kwargs: graph.forward)
    earlier, report = torch.compile(torch.sin), current_runner().report
    with DefaultBackend(name):
        torch.compile(torch.cos, backend="inductor")(torch.ones(1)) if name == "eager" else None
        assert report.errors == []
        earlier(torch.ones(1))
        assert expected in (report.errors or [about_backend(report).text])[0]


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
