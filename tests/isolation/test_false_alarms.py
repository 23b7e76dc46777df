"""Tidy tests in a fresh process, where torch does all its one-time work inside them."""

import re

import pytest

from tests.helpers import needs_torchscript, python, script, write

pytestmark = pytest.mark.spawns

HEADER = """
        import unittest, warnings
        import torch
        from compiler_testing import CompilerTestCase

        x = torch.ones(4, 4)

        class T(CompilerTestCase):
            on_leak = "fail"
"""


def run_silently(folder, tests, **files):
    write(folder, test_tidy=HEADER + tests, **files)
    output = python("-m", "unittest", "test_tidy", cwd=folder)
    assert not re.search("Running (test|class) changed|compiler_testing", output), output


def test_compiling_with_each_built_in_backend(tmp_path):
    run_silently(
        tmp_path,
        """
            def test_1_default(self):
                torch.compile(torch.nn.Linear(4, 4))(x).sum().backward()

            def test_2_modes(self):
                for mode in ("reduce-overhead", "max-autotune-no-cudagraphs"):
                    torch.compile(lambda x: x.sin(), mode=mode)(x)

            def test_3_every_backend(self):
                worked = []
                for backend in torch.compiler.list_backends(exclude_tags=()):
                    if "minifier" not in backend:  # these write repro files and start processes
                        torch._dynamo.reset()
                        try:
                            torch.compile(lambda x: x.sin(), backend=backend)(x)
                            worked.append(backend)
                        except Exception:  # it needs another package, or exists only to fail
                            pass
                self.assertLessEqual({"eager", "aot_eager", "inductor", "cudagraphs"}, set(worked))

            def test_4_compiled_autograd(self):
                with torch._dynamo.config.patch(compiled_autograd=True):
                    torch.compile(lambda w: (w * 2).sum().backward(), backend="eager")(x.clone().requires_grad_())
        """,
    )


def test_exporting_training_and_transforms(tmp_path):
    run_silently(
        tmp_path,
        """
            def test_1_export(self):
                for strict in (False, True):
                    torch.export.export(torch.nn.Linear(4, 4), (x,), strict=strict).run_decompositions().module()(x)

            def test_2_train(self):
                model = torch.nn.TransformerEncoderLayer(4, 2, 8)
                optimizer = torch.optim.AdamW(model.parameters())
                with torch.autocast("cpu"):
                    torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
                optimizer.step()
                torch.compile(optimizer.step, backend="aot_eager")()

            def test_3_transforms(self):
                torch.func.vmap(torch.func.hessian(lambda v: v.sin().sum()))(x)
                torch.func.linearize(torch.sin, x)
                torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
                torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged).sin()

            def test_4_ahead_of_time(self):
                program = torch.export.export(torch.nn.ReLU(), (x,))
                package = torch._inductor.aoti_compile_and_package(program)
                self.assertEqual(torch._inductor.aoti_load_package(package)(x), x)

            def test_5_imports(self):
                import torch.distributed.tensor, torch.onnx, torch.nn.attention.flex_attention, torch.ao.quantization
                import torch._dynamo.test_case
        """,
    )


def test_what_a_first_import_does_is_kept_and_what_the_test_does_is_not(tmp_path):
    run_silently(
        tmp_path,
        """
            def test_1_import_under_a_context_manager(self):
                with torch._dynamo.config.patch(recompile_limit=3), torch.no_grad():
                    import library

            def test_2_it_stays(self):
                import library
                self.assertTrue(torch._dynamo.config.capture_scalar_outputs)
                self.assertEqual(torch.get_default_dtype(), torch.float64)
                self.assertEqual(torch._dynamo.config.recompile_limit, 8)
                torch.compile(lambda x: library.opaque(x), backend="from_library", fullgraph=True)(x)

            def test_3_import_in_the_eager_part_of_a_compiled_function(self):
                def fn(x):
                    torch._dynamo.graph_break()
                    return x + __import__("late").VALUE

                from compiler_testing import record_compiles
                with record_compiles() as record:
                    torch.compile(fn, backend="eager")(x)
                self.assertEqual([c for c in record._attempts if "fn" not in c.function], [])

            def test_4_warnings_on_import_still_point_at_the_importer(self):
                with self.assertWarns(DeprecationWarning) as caught:
                    import deprecated
                self.assertEqual(caught.filename, __file__)

        class U(CompilerTestCase):
            on_leak = "ignore"

            def test_1_leak_around_an_import(self):
                torch._dynamo.config.verbose = True
                import settings
                settings.level = 3
                settings.items.append(1)

            def test_2_only_the_import_is_kept(self):
                import settings
                self.assertEqual((torch._dynamo.config.verbose, settings.level, settings.items), (False, 1, []))
                self.assertTrue(torch._dynamo.config.capture_dynamic_output_shape_ops)
                self.assertEqual(torch.get_default_dtype(), torch.float64)
        """,
        library="""
        import torch
        torch._dynamo.config.capture_scalar_outputs = True
        torch.set_default_dtype(torch.float64)
        torch._dynamo.register_backend(lambda gm, inputs: gm, name="from_library")

        @torch.compiler.allow_in_graph
        def opaque(x):
            torch._dynamo.graph_break()
            return x + 1
        """,
        late="VALUE = 1",
        deprecated="import warnings; warnings.warn('old', DeprecationWarning, stacklevel=2)",
        settings="""
        import sys, torch.utils._config_module
        level = 1
        items = []
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
        torch.utils._config_module.install_config_module(sys.modules[__name__])
        """,
    )


def test_backend_from_an_entry_point_and_lazily_allowed_functions(tmp_path):
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[torch_dynamo_backends]\nplugged = plugin:backend\n")
    run_silently(
        tmp_path,
        """
            def check(self):
                import plugin
                torch.compile(lambda x: plugin.opaque(x), backend="plugged", fullgraph=True)(x)

            test_1 = test_2 = check
        """,
        plugin="""
        import torch

        def backend(gm, inputs):
            return gm

        def opaque(x):
            torch._dynamo.graph_break()
            return x + 1

        torch._dynamo.trace_rules.add_module_init_func("plugin", lambda: torch.compiler.allow_in_graph(opaque))
        """,
    )


VALIDATION = """
    import functools, sys, unittest
    import torch
    from compiler_testing import CompilerTestCase

    def log_prob(x):
        return torch.distributions.Normal(x, x + 1).log_prob(x)

    @functools.cache
    def shared():
        return torch.compile(log_prob, backend="eager", fullgraph=True)

    class A(CompilerTestCase if sys.argv[1] == "isolated" else unittest.TestCase):
        on_leak = "fail"

        def check(self):
            self.assertRaises(ValueError, torch.distributions.Normal, 0.0, -1.0)
            shared()(torch.ones(2))
            torch.distributions.Normal(0.0, -1.0)

        test_1 = test_2 = check

    class Plain(unittest.TestCase):
        def test(self):
            torch.compile(log_prob, backend="eager", fullgraph=True)(torch.ones(3))

    unittest.main(argv=["script"])
"""


@pytest.mark.parametrize("base, status", [("isolated", 0), ("plain", 1)])
def test_distribution_validation_is_as_it_would_be_alone(tmp_path, base, status):
    output = script(tmp_path, VALIDATION, base, status=status)
    assert ("FAILED (failures=1)" if status else "OK") in output


TORCHSCRIPT = """
    import sys, unittest
    import torch
    from compiler_testing import CompilerTestCase

    @torch.jit.script
    class Early:
        def __init__(self, n: int):
            self.n = n

    @torch.jit.script
    def early(e: Early):
        return Early(e.n + 1)

    class Implicit:
        def __init__(self, n: int):
            self.n = n

    def implicit(i: Implicit) -> Implicit:
        return Implicit(i.n + 1)

    class Unscriptable(torch.nn.Module):
        def forward(self, x):
            return x.no_such_method()


    class T(CompilerTestCase if sys.argv[1] == "isolated" else unittest.TestCase):
        on_leak = "fail"

        @classmethod
        def setUpClass(cls):
            cls.model = torch.jit.script(torch.nn.Linear(2, 2))

        def earlier_work_still_runs(self):
            def later(e: Early):
                return early(Early(e.n)).n

            self.assertEqual((early(Early(1)).n, torch.jit.script(later)(Early(2))), (2, 3))
            self.assertEqual(torch.jit.script(implicit)(Implicit(1)).n, 2)
            self.model(torch.ones(2))
            torch.jit.script(torch.nn.Sequential(self.model, torch.nn.Linear(2, 2)))(torch.ones(2))
            torch.jit.trace(torch.nn.ReLU(), torch.ones(2))

        def failure_is_the_same(self):
            self.assertRaisesRegex(RuntimeError, "no_such_method", torch.jit.script, Unscriptable())

        test_1 = test_2 = earlier_work_still_runs
        test_3 = test_4 = failure_is_the_same

        def test_5_local_class(self):
            class Local:
                def __init__(self):
                    self.n = 5

            def use():
                return Local().n

            self.assertEqual(torch.jit.script(use)(), 5)

        def test_6_another_class_of_that_name(self):
            class Local:
                def __init__(self):
                    self.n = 6

            def use():
                return Local().n

            self.assertEqual(torch.jit.script(use)(), 6)

    unittest.main(argv=["script"])
"""


@needs_torchscript
def test_torchscript_caches_and_classes(tmp_path):
    assert "Running" not in script(tmp_path, TORCHSCRIPT, "isolated")
    assert re.findall(r"(?:FAIL|ERROR): (test_\d)", script(tmp_path, TORCHSCRIPT, "plain", status=1)) == [
        "test_4",
        "test_6",
    ]
