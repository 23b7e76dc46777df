import re

import pytest
import torch

import compiler_testing as ct
from tests.checks.recording.test_recorder import double, first_line, in_loop, no_graph

case = ct.CompilerTestCase()


def call(fn, *lengths):
    compiled = torch.compile(fn, backend="eager", dynamic=False)
    for length in lengths:
        compiled(torch.ones(length))


def fails(assertion, pattern, fn, *lengths):
    torch._dynamo.reset()
    with pytest.raises(AssertionError, match=re.compile(pattern, re.DOTALL)), assertion:
        call(fn, *lengths)


@pytest.mark.parametrize("assertion", [ct.assert_no_recompile, case.assertNoRecompile])
def test_no_recompile(assertion):
    with assertion() as record:
        call(double, 2, 2)
    assert len(record.compiles) == 1
    listed = r"got 1:\n1\. double \(.*test_recorder.py:\d+\): tensor 'x' size mismatch.*Likely fix: .*mark_dynamic"
    fails(assertion(), listed, double, 2, 3)


def test_no_recompile_fails_at_the_limit():
    call(double, *range(2, 10))
    with pytest.raises(AssertionError, match=r"hit the recompile limit; last guard.*size"), ct.assert_no_recompile():
        call(double, 10)


@pytest.mark.parametrize("assertion", [ct.assert_recompile_count, case.assertRecompileCount])
def test_recompile_count(assertion):
    with assertion(2):
        call(double, 2, 3, 4)
    fails(assertion(1), r"Expected 1 recompile\(s\), got 2.*\n1\. .*\n2\. ", double, 2, 3, 4)
    fails(assertion(1), "got 0", double, 2)


@pytest.mark.parametrize("assertion", [ct.assert_graph_break_count, case.assertGraphBreakCount])
def test_graph_break_count(assertion):
    for count, ignore in [(1, None), (0, "print"), (0, re.compile("PRINT", re.I)), (1, "item")]:
        torch._dynamo.reset()
        with assertion(count, ignore=ignore):
            call(first_line, 2, 3)
    fails(assertion(0), r"got 1\n1\. first_line \(.*test_recorder.py:\d+\): .*print.*Likely fix", first_line, 2)
    fails(assertion(1), "got 0", double, 2)


@pytest.mark.parametrize("assertion", [ct.assert_compiles, case.assertCompiles])
def test_compiles(assertion):
    with assertion():
        call(first_line, 2)
    fails(assertion(), "Nothing was compiled", no_graph, 2)
    fails(assertion(), r"fell back to eager:\n1\. in_loop", in_loop, 2)
    fails(assertion(), "recompile limit", double, *range(2, 12))


@pytest.mark.parametrize(
    "assertion", [ct.assert_compiles, ct.assert_no_recompile, lambda: ct.assert_recompile_count(5)]
)
def test_exception_passes_through_untouched(assertion):
    error = KeyError()
    with pytest.raises(KeyError) as caught, assertion():
        call(double, 2, 3)
        raise error
    assert (caught.value, error.__context__) == (error, None)


@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: ct.assert_recompile_count(-1), ValueError, "cannot be negative"),
        (lambda: ct.assert_graph_break_count(-1), ValueError, "cannot be negative"),
        (lambda: ct.assert_recompile_count("1"), TypeError, "must be an int"),
        (lambda: ct.assert_graph_break_count(0, "item("), ValueError, "not a valid regex"),
        (lambda: ct.assert_graph_break_count(0, ["a"]), TypeError, "one regular expression"),
    ],
)
def test_bad_input(make, error, text):
    with pytest.raises(error, match=text):
        make()
