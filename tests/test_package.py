import ast
import collections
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

        def members():
            # All that we could patch: in each module, in its classes and in its other objects.
            found = {}
            for name, module in list(sys.modules.items()):
                if module is None or name.startswith(("compiler_testing", "__main__")):
                    continue
                for key, value in list(vars(module).items()):
                    found[name, key] = value
                    if str(getattr(value, "__module__", "")) == name if type(value) is type else key in HOLDERS:
                        found |= {(name, key, inner): item for inner, item in getattr(value, "__dict__", {}).items()}
                    if type(value) is abc.ABCMeta:
                        found |= {(name, key, inner): item for inner, item in vars(value).items()}
                    if type(value) is types.FunctionType:
                        found[name, key, "code"] = value.__code__
            return found

        def changed():
            now = members()
            return {key for key in now if now[key] is not before.get(key) and callable(now[key])} | {
                key for key in before if key[-1] in ("code", "_COMPILER_FNS", "_NODE_REGISTRY_LOCK")
                and now.get(key) is not before[key]
            }

        import abc, types
        HOLDERS = "_allowed_callable_ids", "_choices"
        use()
        before, environment, finders = members(), dict(os.environ), list(sys.meta_path)
        with isolated(), NpuGuardPolicy(disable_hasattr=True), record_compiles():
            patched = changed()
        modules = {key[0] for key in patched}
        assert modules >= {"os", "logging", "warnings", "signal", "sys", "multiprocessing", "torch.library"}, modules
        assert changed() == set(), changed()
        use()  # a compile makes patches of torch's own
        assert changed() & patched == set()
        files = [members_now[key].__code__.co_filename for members_now in [members()] for key in changed()
                 if type(members_now[key]) is types.FunctionType]
        assert not [file for file in files if file.startswith(compiler_testing.__path__[0])]
        assert (dict(os.environ), sys.meta_path) == (environment, finders)
        assert "torch.testing._internal.common_utils" not in sys.modules
        """,
    )


# Imports run down each list, and from left to right within a line. Every module has its place.
LAYERS = {
    "": [
        "__main__ __init__",
        "cli pytest_plugin runners.pytest checks.operators test_case mixins",
        "runners.own_process runners.lifecycle runners.unittest runners.surveying runners.warm_up",
        "runners.default_backend checks.survey checks.assertions checks.guards checks.sites checks.comparison",
        "checks.recording isolation report _base",
    ],
    "isolation": [
        "door isolated top_level scope default_seed failures reporting restoring leftovers registrations set_up",
        "journal contexts imports names packages catalogue",
        "compiled rows objects generators table row",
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
    order = " ".join(LAYERS[folder]).split()
    prefixes = {tuple(f"{folder}.{layer}".strip(".").split(".")): layer for layer in order}
    modules = [module for module in imports() if module[0] == folder or not folder]
    inside = {module: layer for module in modules for start, layer in prefixes.items() if module[: len(start)] == start}
    assert set(inside.values()) == set(order)
    assert {module[-1] for module in modules if module not in inside} == {"__init__"}
    pairs = {(inside[a], inside[b]) for a, targets in imports().items() for b in targets if a in inside and b in inside}
    assert [(a, b) for a, b in pairs if order.index(a) > order.index(b)] == []


def test_checks_have_one_door_into_isolation():
    ours = {module: targets for module, targets in imports().items() if module[0] == "checks"}
    users = {module[1] for module, targets in ours.items() for target in targets if _passes_the_door(target)}
    assert users == {"operators"}, "OperatorTestCase is a CompilerTestCase, and so of both halves"


def _passes_the_door(target):
    return target[0] in ("isolation", "runners") and target != ("isolation", "door")


def test_no_two_classes_share_a_name():
    trees = [ast.parse(file.read_text()) for file in (ROOT / "compiler_testing").rglob("*.py")]
    names = collections.Counter(node.name for tree in trees for node in ast.walk(tree) if type(node) is ast.ClassDef)
    assert [name for name, count in names.items() if count > 1] == []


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
