"""A counting assertion does not pass for lack of anything to count."""

import asyncio
import concurrent.futures
import functools
import sys
import unittest

import pytest
import torch

import compiler_testing as ct
from tests.checks.assertions.test_counts import call
from tests.checks.recording.test_recorder import branches, double, first_line, in_loop, nested
from tests.helpers import problems, python, run_classes, write

no_breaks = functools.partial(ct.assert_graph_break_count, 0)
COUNTING = [
    ct.assert_no_recompile,
    ct.assert_compiles,
    no_breaks,
    functools.partial(ct.assert_recompile_count, 0),
    functools.partial(ct.assert_max_compiles, 20),
]


@pytest.mark.parametrize("assertion", COUNTING)
@pytest.mark.parametrize(
    "off, why",
    [
        (lambda: torch.compiler.set_stance("force_eager"), "force_eager"),
        (lambda: torch._dynamo.config.patch(disable=True), "config.disable"),
    ],
)
def test_compiling_is_off(assertion, off, why):
    with pytest.raises(AssertionError, match=f"Compiling is off.*{why}"), off(), assertion():
        call(double, 2)
    with pytest.raises(AssertionError, match=f"Compiling is off.*{why}"), assertion(), off():
        call(double, 2)


def test_eager_reference_inside_the_block_is_fine():
    with no_breaks():
        with torch.compiler.set_stance("force_eager"):
            call(double, 2)
        call(double, 2)


@pytest.mark.parametrize("assertion", COUNTING)
@pytest.mark.parametrize("warm_up", [(), (2, 3)])
def test_recompile_limit(assertion, warm_up):
    with torch._dynamo.config.patch(recompile_limit=1):
        call(double, *warm_up)
        with pytest.raises(AssertionError, match="recompile limit"), assertion():
            call(double, 4, 5)


@pytest.mark.parametrize("fn", [first_line, branches, nested, in_loop])
def test_break_in_cached_code(fn):
    call(fn, 2)
    expected = pytest.raises(AssertionError, match=r"(?s)cached code with breaks.*torch.compiler.reset")
    if fn is in_loop and not torch._dynamo.utils.get_compilation_metrics()[-1].fail_reason:
        expected = pytest.raises(AssertionError, match="no compiled code run")  # this torch keeps no note of why
    with expected, no_breaks():
        call(fn, 2)
    assert sys.getprofile() is None


def test_cached_code_that_hides_nothing():
    call(first_line, 2), call(double, 2)
    with no_breaks(), ct.assert_no_recompile():
        call(double, 2)
    with ct.assert_no_recompile(), ct.assert_max_compiles(0), ct.assert_graph_break_count(0, ignore="print"):
        call(first_line, 2)


def test_says_when_a_profiler_is_in_the_way():
    call(first_line, 2)
    profiler = lambda *_: None  # noqa: E731
    sys.setprofile(profiler)
    try:
        with pytest.raises(AssertionError, match="while a profiler is on"), no_breaks():
            call(first_line, 2)
        with ct.assert_no_recompile():  # which a break in the cached code would not fail
            call(first_line, 2)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("assertion", [*COUNTING, functools.partial(ct.assert_max_compiles, 0)])
@pytest.mark.parametrize("warm_up", [(), (2,)])
def test_block_that_calls_the_original(assertion, warm_up):
    call(double, *warm_up)
    with pytest.raises(AssertionError, match=r"no compiled code run|Nothing was compiled"), assertion():
        double(torch.ones(2))


@pytest.mark.parametrize("was_called_before", [False, True])
@pytest.mark.parametrize("fn", [in_loop, lambda x: x])
def test_block_whose_compiled_function_runs_eagerly(fn, was_called_before):
    call(double, 2)
    if was_called_before:
        call(fn, 2)
    with pytest.raises(AssertionError, match="no compiled code run"), ct.assert_no_recompile():
        call(fn, 2)


def test_cached_code_on_another_thread_is_evidence():
    call(double, 2)
    with ct.assert_no_recompile(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(call, double, 2).result()


@pytest.mark.parametrize("assertion", [*COUNTING, ct.record_compiles, ct.CompilerTestCase().assertNoRecompile])
def test_check_that_is_thrown_away_fails_at_once(assertion):
    with pytest.raises(AssertionError, match=r"test_evidence.py:\d+ was never entered"):
        assertion()


@pytest.mark.parametrize("base", [(), (unittest.IsolatedAsyncioTestCase,)])
def test_check_that_is_kept_and_never_entered_fails_its_test(base):
    class Test(ct.CompilerTestCase, *base):
        made_for_all = ct.assert_no_recompile()

        def test_forgets(self):
            self.check = self.assertNoRecompile()

        def test_asserts_on_it(self):
            assert ct.assert_no_recompile()

        def test_skips(self):
            self.check = self.assertNoRecompile()
            self.skipTest("before the block")

        def test_enters_later(self):
            check = self.assertNoRecompile()
            with check:
                call(double, 2)

    with Test.made_for_all:
        call(double, 2)
    result = run_classes(Test)
    assert sorted(test._testMethodName for test, _ in result.failures) == ["test_asserts_on_it", "test_forgets"]
    assert all("never entered" in text for text in problems(result))
    assert len(result.skipped) == 1


@pytest.mark.spawns
def test_check_that_is_never_entered_fails_a_pytest_function(tmp_path):
    source = """
        from compiler_testing import assert_no_recompile
        for_other_tests = assert_no_recompile()
        def test_forgets():
            check = assert_no_recompile()
        def test_healthy():
            pass
        """
    write(tmp_path, test_it=source)
    output = python("-m", "pytest", cwd=tmp_path, status=1, fork=True)
    assert "1 failed, 1 passed" in output
    assert "test_it.py:5 was never entered" in output


def test_as_a_decorator():
    @ct.assert_no_recompile()
    async def later(*lengths):
        await asyncio.sleep(0)
        call(double, *lengths)

    asyncio.run(later(2))
    with pytest.raises(AssertionError, match="Expected no recompile"):
        asyncio.run(later(3))
    with pytest.raises(TypeError, match="Cannot decorate the class"):
        ct.assert_no_recompile()(unittest.TestCase)


@pytest.mark.parametrize("assertion", [ct.assert_max_compiles, ct.CompilerTestCase().assertMaxCompiles])
def test_max_compiles(assertion):
    with assertion(2):
        call(double, 2, 3)
    with (
        pytest.raises(AssertionError, match=r"at most 1 compile\(s\), got 2:\n1\. double.*size mismatch"),
        assertion(1),
    ):
        call(double, 4, 5)


def test_ignored_break_does_not_hide_another_on_its_line():
    def fn(x):
        print(end="" if (x + 1).sum() > 0 else " ")
        return x * 2

    with pytest.raises(AssertionError, match="print"), ct.assert_graph_break_count(0, ignore="Data-dependent"):
        call(fn, 2)
