"""The gate: a private name that torch drops costs its own feature, with a warning, and nothing else."""

import ast
import importlib
import pkgutil
import sys

import pytest
import torch

import compiler_testing
from compiler_testing._base import gate
from compiler_testing._base.gate import Feature
from tests.helpers import ROOT, python

MODULES = [module.name for module in pkgutil.walk_packages(compiler_testing.__path__, "compiler_testing.")]


for _module in MODULES:
    importlib.import_module(_module)
# Taken now, as features for config keys are added when tests first use them.
DECLARED = {path for feature in gate.FEATURES for path in feature.needs}


@pytest.fixture(autouse=True)
def _own_features(monkeypatch):
    monkeypatch.setattr(gate, "FEATURES", list(gate.FEATURES))


def test_missing_name_is_one_warning_that_says_what_is_lost():
    feature = Feature("Nothing is isolated", ["torch.ones", "torch._gone"])
    with pytest.warns(RuntimeWarning, match=r"Nothing is isolated on torch .*, which has no torch\._gone\.") as caught:
        assert [feature.works, feature.works] == [False, False]
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
def test_feature_that_a_release_lacks_altogether_is_no_loss():
    assert not Feature("Lost", ["torch._get_x", "torch._set_x"], only_with=["torch._get_x", "torch._set_x"]).works


def test_half_of_such_a_feature_is_a_loss():
    with pytest.warns(RuntimeWarning, match="_set_x"):
        assert not Feature("Lost", ["torch.ones", "torch._set_x"], only_with=["torch.ones", "torch._set_x"]).works


def test_feature_that_a_user_asks_for_raises():
    with pytest.raises(RuntimeError, match=r"It cannot work on torch .*, which has no torch\._gone"):
        Feature("It cannot work", ["torch._gone"]).require()


def test_config_key_that_has_gone_is_left_out():
    changes = {"torch._dynamo.config.no_such_key": 1, "torch._dynamo.config.recompile_limit": 3}
    with pytest.warns(RuntimeWarning, match="no_such_key"), gate.patched_config(changes):
        assert torch._dynamo.config.recompile_limit == 3


def path_of(node, handles):
    """The dotted path of an expression such as ``torch._C._x`` or ``_registry()._x``, or None."""
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value, handles)
        return owner and f"{owner}.{node.attr}"
    name = node.func if isinstance(node, ast.Call) else node
    return handles.get(getattr(name, "id", None))


def private_paths(name):
    module = importlib.import_module(name)
    handles = {"torch": "torch", "_C": "torch._C"}
    for key, value in vars(module).items():
        lookup = getattr(value, "__wrapped__", None)
        if getattr(lookup, "func", None) is gate.resolve:
            handles[key] = lookup.args[0]
    with open(module.__file__) as file:
        nodes = [node for node in ast.walk(ast.parse(file.read())) if isinstance(node, ast.Attribute)]
    inner = {id(node.value) for node in nodes}
    paths = {path_of(node, handles) for node in nodes if id(node) not in inner}
    return {path for path in paths if path and any(part[:1] == "_" and part[-2:] != "__" for part in path.split("."))}


def test_every_private_name_in_the_source_is_declared():
    needs = {f"{path}." for path in DECLARED}
    used = {path for module in MODULES for path in private_paths(module)}
    assert len(used) > 100
    undeclared = [path for path in used if not any(f"{path}.".startswith(n) or n.startswith(f"{path}.") for n in needs)]
    assert undeclared == ["torch._dynamo.graph_break"]  # documented, and Dynamo has to trace the call


@pytest.mark.spawns
def test_nothing_private_is_read_on_import():
    python("-m", "tests.hiding", "on_import", *sorted(DECLARED), cwd=ROOT)


@pytest.mark.spawns
@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_healthy_tests_pass_without_each_name(thorough):
    names = sorted(filter(gate.exists, DECLARED))
    count = len(names) if thorough else len(names) // 8
    groups = [",".join(names[start::count]) for start in range(count)]  # names that are far apart
    assert f"{len(names)} names hidden" in python("-m", "tests.hiding", "in_turn", *groups, cwd=ROOT)
