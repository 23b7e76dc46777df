import ast
import graphlib
import shutil
import tarfile

import pytest

import compiler_testing
from tests.helpers import ROOT, python, script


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
            from torch._inductor import codecache
            owners = [importlib._bootstrap, convert_frame, guards.CheckFunctionManager, output_graph.OutputGraph,
                      symbolic_convert, symbolic_convert.InstructionTranslatorBase, trace_rules, codecache.FxGraphCache,
                      torch._jit_internal, torch.jit._script, torch.jit.annotations]
            return [{key: value for key, value in vars(owner).items() if callable(value)} for owner in owners]

        torch.compile(lambda x: x - 1, backend="eager")(torch.ones(1))
        before, environment, finders = functions(), dict(os.environ), list(sys.meta_path)
        use()
        assert (functions(), dict(os.environ), sys.meta_path) == (before, environment, finders)
        assert "torch.testing._internal.common_utils" not in sys.modules
        """,
    )


# Imports run down each list, and from left to right within a line. Every module has its place.
LAYERS = {
    "": [
        "__main__ __init__",
        "cli pytest_plugin operators test_case mixins own_process lifecycle",
        "assertions guards sites comparison recording processes state _torch _base",
    ],
    "state": [
        "isolated top_level scope failures report restoring leftovers registrations set_up once journal",
        "imports names packages catalogue",
        "compiled rows objects generators table row secrets values",
    ],
}


def imports():
    """Each module's imports of others in the package, wherever they stand in its file."""
    package = ROOT / "compiler_testing"
    files = {file.relative_to(package).with_suffix("").parts: file for file in package.rglob("*.py")}
    found = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                target = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
                for name in node.names:
                    candidates = (*target, name.name), (*target, name.name, "__init__"), target, (*target, "__init__")
                    found[module].add(next(candidate for candidate in candidates if candidate in files))
    return found


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_run_one_way(folder):
    order, prefix = " ".join(LAYERS[folder]).split(), tuple(folder.split())
    inside = {
        module: module[len(prefix)]
        for module in imports()
        if module[: len(prefix)] == prefix != module[: len(prefix) + 1]
    }
    inside.pop((folder, "__init__"), None)
    assert set(inside.values()) == set(order)
    pairs = {(inside[a], inside[b]) for a, targets in imports().items() for b in targets if a in inside and b in inside}
    assert [(a, b) for a, b in pairs if order.index(a) > order.index(b)] == []


def test_no_import_cycle():
    graphlib.TopologicalSorter(imports()).prepare()


def test_tests_mirror_the_package():
    def folders(top):
        return {file.parent.relative_to(ROOT / top).as_posix() for file in (ROOT / top).rglob("*.py")}

    assert folders("tests") ^ folders("compiler_testing") == {"devices", "startup", "cli/worker"}


@pytest.mark.spawns
def test_sdist_has_the_package_and_no_tests(tmp_path):
    for name in ("setup.py", "setup.cfg", "README.rst"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("compiler_testing", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    python("-c", build, cwd=tmp_path)
    with tarfile.open(next((tmp_path / "dist").iterdir())) as archive:
        shipped = {name.partition("/")[2] for name in archive.getnames()}
    assert {file.relative_to(ROOT).as_posix() for file in (ROOT / "compiler_testing").rglob("*.py")} <= shipped
    assert "tests" not in shipped
