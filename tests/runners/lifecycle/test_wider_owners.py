"""A leak of a class or of a module is undone and named, and with on_leak="fail" it fails the run."""

import pytest
import torch

from compiler_testing import CompilerTestCase
from compiler_testing.isolation import journal
from tests.helpers import messages, problems, run_classes

MODULE = """
    import unittest, torch
    from compiler_testing import CompilerTestCase

    def double():
        torch.set_default_dtype(torch.float64)

    def single():
        torch.set_default_dtype(torch.float32)

    class T({base}):
        on_leak = "fail"

        def test(self):
            self.assertEqual(torch.get_default_dtype(), torch.{dtype})

    {fixtures}
"""


def leaking_class(**members):
    set_up = classmethod(lambda cls: torch.set_default_dtype(torch.float64))
    return type("T", (CompilerTestCase,), {"on_leak": "fail", "setUpClass": set_up, "test": lambda _: None} | members)


def test_class_fails_the_run_and_not_its_test():
    ((owner, text),) = run_classes(leaking_class()).errors
    assert str(owner).startswith("tearDownClass")
    assert "default dtype" in text
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "fixtures, dtype", [("setUpModule = double", "float64"), ("tearDownModule = double", "float32")]
)
def test_module_is_undone_and_fails_the_run(library, fixtures, dtype, caplog):
    module = library(MODULE.format(base="CompilerTestCase", fixtures=fixtures, dtype=dtype))
    ((owner, _),) = run_classes(module.T).errors
    assert str(owner).startswith("tearDownModule")
    assert messages(caplog)[0].startswith(f"Running module changed default dtype: {module.__name__} ")
    assert torch.get_default_dtype() == torch.float32


def test_module_leaks_without_isolation(library):
    module = library(MODULE.format(base="unittest.TestCase", fixtures="setUpModule = double", dtype="float64"))
    assert problems(run_classes(module.T)) == []
    assert torch.get_default_dtype() == torch.float64


@pytest.mark.parametrize(
    "fixtures",
    [
        "setUpModule, tearDownModule = double, single",
        "def setUpModule(): double(); unittest.addModuleCleanup(single)",
        "setUpModule = double; T.keep_state = ['default dtype']",
    ],
)
def test_tidy_module_is_silent_each_time(library, fixtures, caplog):
    module = library(MODULE.format(base="CompilerTestCase", fixtures=fixtures, dtype="float64"))
    assert problems(run_classes(module.T)) + problems(run_classes(module.T)) + messages(caplog) == []
    with journal.begin(journal.SURROUNDINGS):  # what a module keeps is not this test's to undo
        module.single()


def test_module_that_skips_is_undone(library):
    fixtures = "def setUpModule(): double(); raise unittest.SkipTest('no')"
    module = library(MODULE.format(base="CompilerTestCase", fixtures=fixtures, dtype="float64"))
    assert run_classes(module.T).skipped
    assert torch.get_default_dtype() == torch.float32
