import dataclasses
import re
import sys
import threading
import unittest

import pytest
import torch

from compiler_testing import CompilerTestCase, isolated, skip_unless_compiles
from compiler_testing.report.runner import current_runner
from tests.helpers import problems, python, run_classes, write


def reasons(*args, base=unittest.TestCase, **options):
    test = skip_unless_compiles(*args, **options)(lambda self: None)
    result = run_classes(type("T", (base,), {"test": test}))
    assert (result.testsRun, problems(result)) in [(1, []), (0, [])]  # some Pythons count no skipped test
    return [reason for _, reason in result.skipped]


def refusing(graph, inputs):
    raise OSError("no toolchain")


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_test_is_left_as_it_is_where_the_backend_works(backend):
    assert skip_unless_compiles(backend)(refusing) is refusing


@pytest.mark.parametrize("base", [unittest.TestCase, CompilerTestCase])
def test_reason_is_the_backends_own_error(base):
    assert reasons(refusing, base=base) == ["refusing cannot compile for cpu: OSError: no toolchain"]


@pytest.mark.parametrize("missing", ["ipu", "no_such_device", torch.device("ipu")])
def test_device_that_is_not_there(missing):
    (reason,) = reasons("eager", missing)
    assert reason.startswith(f"eager cannot compile for {missing}: ")


def test_name_is_looked_up_again_once_it_is_registered():
    assert reasons("vendor") == ["vendor cannot compile for cpu: no backend of that name is registered"]
    torch._dynamo.register_backend(lambda graph, inputs: graph, name="vendor")
    assert reasons("vendor") == []


def test_suppressed_error_still_skips():
    torch._dynamo.config.suppress_errors = True
    assert len(reasons(lambda graph, inputs: refusing(graph, inputs))) == 1


def test_compiling_that_is_turned_off_skips():
    torch._dynamo.config.disable = True
    assert reasons(lambda graph, inputs: graph) == ["<lambda> cannot compile for cpu: torch.compile is turned off"]


def test_wrong_result_is_left_for_the_test_to_find():
    assert reasons(lambda graph, inputs: lambda x: [x * 7]) == []


def test_backend_is_tried_once_and_leaves_nothing_behind():
    graphs, threads = [], threading.active_count()

    def untidy(graph, inputs):
        graphs.append(graph)
        torch.set_warn_always(True)
        return graph

    with isolated() as scope:
        assert reasons(untidy) + reasons(untidy) == []
        assert not torch._dynamo.utils.counters
    assert (len(graphs), scope.leaks, threading.active_count()) == (1, [], threads)


def test_backend_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Backend:
        def __call__(self, graph, inputs):
            return graph

    assert reasons(Backend()) == []


def test_answer_does_not_depend_on_a_stance_that_will_pass():
    with torch.compiler.set_stance("force_eager"):
        assert reasons(lambda graph, inputs, *, options=None: graph) == []


def test_trial_is_not_listed_in_later_failures():
    reasons(lambda graph, _: sys.setrecursionlimit(sys.getrecursionlimit() + 1) or graph)
    assert (current_runner().undone, current_runner().left) == ({}, {})


@pytest.mark.parametrize("test", [lambda: None, lambda self: None, unittest.TestCase, None, type("TestPlain", (), {})])
def test_missing_parentheses(test):
    with pytest.raises(TypeError, match="with the parentheses"):
        skip_unless_compiles(test)


def test_missing_parentheses_on_a_test_with_two_fixtures():
    @skip_unless_compiles
    def test_both(model, tmp_path):
        pass

    with pytest.raises(TypeError, match="with the parentheses"):
        test_both()


def test_backend_may_be_named_like_a_test():
    def test_backend(graph, inputs):
        return graph

    assert reasons(test_backend) == []


def test_bad_device():
    with pytest.raises(TypeError, match="device must be a name"):
        skip_unless_compiles("eager", ["cpu"])


SUITE = """
    import unittest, pytest, torch
    from compiler_testing import CompilerTestCase, skip_unless_compiles

    @pytest.fixture
    def model():
        raise OSError("set up")

    @skip_unless_compiles()
    def test_function(model): pass

    @skip_unless_compiles()
    class TestPlain:
        def test(self, model): pass

    @skip_unless_compiles()
    class Whole(CompilerTestCase):
        @classmethod
        def setUpClass(cls): raise OSError("set up")

        def test(self): pass

    class Part(unittest.TestCase):
        def setUp(self): assert self.id().endswith("runs")

        @skip_unless_compiles()
        def test_skips(self): pass

        @skip_unless_compiles("aot_eager")
        def test_runs(self): pass
"""


@pytest.mark.spawns
@pytest.mark.parametrize(
    "words, counts", [(["unittest", "-v"], "skipped=2"), (["pytest", "-rs"], "1 passed, 4 skipped")]
)
def test_without_a_cpp_compiler_nothing_is_set_up(tmp_path, words, counts):
    write(tmp_path, test_it=SUITE)
    output = python("-m", *words, cwd=tmp_path, CXX="no-such-compiler")
    assert counts in output
    assert re.search(r"inductor cannot compile for cpu: .*No working C\+\+ compiler", output)
