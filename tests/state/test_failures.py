"""A failure says what was undone before it."""

import functools
import os
import sys

import pytest
import torch

from compiler_testing import CompilerTestCase
from tests.helpers import problems, run_classes


def told(caplog, *methods, **members):
    tests = {f"test_{index}": method for index, method in enumerate(methods)}
    result = run_classes(type("T", (CompilerTestCase,), {"on_leak": "ignore"} | tests | members))
    return "\n".join(problems(result)) + (caplog.text if sys.version_info < (3, 11) else "")


def needs_home():
    @functools.cache
    def start():
        os.environ["MYLIB_HOME"] = "models"

    return lambda _: start() or os.environ["MYLIB_HOME"]


def double(_):
    torch.set_default_dtype(torch.float64)


def test_failure_names_the_state_that_it_mentions_and_how_to_keep_it(caplog):
    use = needs_home()
    text = told(caplog, use, double, use)
    assert "os.environ['MYLIB_HOME']: <unset> -> <hidden>, by tests.state.test_failures.T.test_0" in text
    assert """keep_state=["os.environ['MYLIB_HOME']"]""" in text
    assert "default dtype" not in text


def test_advice_cures_the_failure(caplog):
    use = needs_home()
    assert told(caplog, use, use, keep_state=["os.environ['MYLIB_HOME']"]) == ""


def test_failure_that_mentions_nothing_gets_the_latest_changes(caplog):
    assert "default dtype" in told(caplog, double, lambda self: self.assertEqual(torch.ones(1).itemsize, 8))


def test_failure_of_a_subtest(caplog):
    def fail(self):
        with self.subTest():
            self.fail()

    assert "default dtype" in told(caplog, double, fail)


@pytest.mark.parametrize("first", [lambda _: None, lambda self: self.skipTest("no")])
def test_failure_after_nothing_was_undone_is_left_as_it_is(first, caplog):
    text = told(caplog, first, lambda self: self.fail())
    assert text.endswith("AssertionError: None")
