import ast

import pytest

import compiler_testing
from tests.helpers import ROOT, script


def test_every_public_name_loads():
    assert set(compiler_testing.__all__) == set(" ".join(compiler_testing._MODULES.values()).split())
    assert all(getattr(compiler_testing, name) for name in compiler_testing.__all__)
    assert not hasattr(compiler_testing, "no_such_name")


@pytest.mark.spawns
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


# Imports run down this list. The private modules that are not in it may be imported from anywhere.
LAYERS = [
    ["cli"],
    ["pytest_plugin"],
    ["test_case", "mixins"],
    ["own_process"],
    ["processes"],
    ["_undo", "_test_scopes", "_disabled"],
    ["_lifecycle", "_class_lifecycle"],
    ["assertions"],
    ["guards"],
    ["comparison"],
    ["recording"],
    ["state"],
]


def test_imports_run_one_way():
    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    package, seen = ROOT / "compiler_testing", set()
    for file in package.rglob("*.py"):
        parts = file.relative_to(package).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts) and node.module:
                seen.add((parts[0], node.module.partition(".")[0]))
    known = [(source, target) for source, target in seen if source in depth and target in depth]
    assert ("cli", "processes") in known
    assert [(source, target) for source, target in known if depth[source] > depth[target]] == []
