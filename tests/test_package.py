import compiler_testing
from tests.helpers import script


def test_every_public_name_loads():
    assert set(compiler_testing.__all__) == set(" ".join(compiler_testing._MODULES.values()).split())
    assert all(getattr(compiler_testing, name) for name in compiler_testing.__all__)
    assert not hasattr(compiler_testing, "no_such_name")


def test_import_changes_nothing_every_patch_is_undone_and_numpy_is_not_needed(tmp_path):
    script(
        tmp_path,
        """
        import importlib, os, sys
        sys.modules["numpy"] = None
        import compiler_testing, compiler_testing.cli.main
        assert "torch" not in sys.modules

        import torch
        environment, generator = dict(os.environ), torch.get_rng_state()
        from compiler_testing import *
        assert "torch._dynamo" not in sys.modules
        assert dict(os.environ) == environment and torch.equal(generator, torch.get_rng_state())

        def use():
            with isolated(on_leak="fail"), NpuGuardPolicy(disable_hasattr=True), assert_compiles():
                torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
                CompilerTestCase().assertEqual(torch.ones(2), [1, 1])

        def functions():
            from torch._dynamo import convert_frame, guards, output_graph, symbolic_convert, trace_rules
            from torch._inductor import cpp_builder
            owners = [importlib._bootstrap, convert_frame, guards.CheckFunctionManager, output_graph.OutputGraph,
                      symbolic_convert, symbolic_convert.InstructionTranslatorBase, trace_rules, cpp_builder.CppBuilder,
                      torch._jit_internal, torch.jit._script, torch.jit.annotations]
            return [{key: value for key, value in vars(owner).items() if callable(value)} for owner in owners]

        torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))
        before, environment, finders = functions(), dict(os.environ), list(sys.meta_path)
        use()
        assert (functions(), dict(os.environ), sys.meta_path) == (before, environment, finders)
        assert "torch.testing._internal.common_utils" not in sys.modules
        """,
    )
