"""The baseline under unittest."""

import json
import os
import unittest
from pathlib import Path

import pytest
import torch

from compiler_testing import CompilerTestCase, GradModeMixin, isolated
from compiler_testing.report.baseline import read
from tests.helpers import messages, problems, python, run_classes, write


def double(*_):
    torch.set_default_dtype(torch.float64)


def no_grad(*_):
    torch.set_grad_enabled(False)


def nothing(*_):
    pass


def skip(*_):
    raise unittest.SkipTest("no")


def fail(*_):
    raise AssertionError("on its own")


@pytest.fixture
def run(tmp_path, monkeypatch, caplog):
    """Runs a class with the given members, and gives its problems. ``run.entries()`` gives what is listed."""
    file = tmp_path / "known.json"

    def run(accept=False, **members):
        monkeypatch.setenv("COMPILER_TESTING_ACCEPT", str(accept))
        caplog.clear()
        return problems(run_classes(type("T", (CompilerTestCase,), {"baseline": file} | members)))

    run.file = file
    run.entries = lambda: {owner.removeprefix(f"{__name__}."): names for owner, names in read(str(file)).items()}
    return run


def test_listed_is_quiet_and_new_fails(run, caplog):
    assert "does not exist" in run(test_a=double)[0]
    assert run(accept=True, test_a=double) == []
    assert run.entries() == {"T.test_a": {"default dtype"}}
    assert run(test_a=double) + messages(caplog) == []
    assert torch.get_default_dtype() == torch.float32

    (problem,) = run(test_a=double, test_b=double)
    assert "T.test_b leaked state" in problem
    assert "COMPILER_TESTING_ACCEPT=1" in problem
    (problem,) = run(test_a=lambda _: double() or no_grad())
    assert "grad mode" in problem
    assert "default dtype" not in problem


def test_fixed_is_named_and_then_dropped(run, caplog):
    run(accept=True, test_a=double, test_b=double)
    assert run(test_a=nothing, test_b=double) == []
    assert messages(caplog)[0].endswith(f"fixed: {__name__}.T.test_a: default dtype")
    assert len(run.entries()) == 2
    run(accept=True, test_a=nothing)
    assert run.entries() == {"T.test_b": {"default dtype"}}


@pytest.mark.parametrize(
    "members", [{"test_a": skip}, {"test_a": fail}, {"setUp": skip}, {"test_a": unittest.skip("no")(nothing)}]
)
def test_test_that_has_not_run_to_its_end_keeps_its_entry(run, members):
    run(accept=True, test_a=double)
    run(accept=True, **{"test_a": nothing} | members)
    assert run.entries() == {"T.test_a": {"default dtype"}}


def test_interrupt_keeps_the_rest_and_what_has_been_seen(run):
    def interrupt(_):
        raise KeyboardInterrupt

    run(accept=True, test_b=double, test_c=double)
    with pytest.raises(KeyboardInterrupt):
        run(accept=True, test_a=double, test_b=interrupt, test_c=nothing)
    assert set(run.entries()) == {"T.test_a", "T.test_b", "T.test_c"}


def test_class_is_an_owner(run):
    assert "leaked state" in run(setUpClass=classmethod(double), test=nothing)[0]
    run(accept=True, setUpClass=classmethod(double), test=nothing)
    assert run(setUpClass=classmethod(double), test=nothing) == []
    run(accept=True, setUpClass=classmethod(skip), test=nothing)
    assert run.entries() == {"T": {"default dtype"}}
    run(accept=True, test=skip)
    assert run.entries() == {}


def test_subtests_and_blocks_are_listed_under_their_test(run):
    def test(self):
        with self.subTest(key=object()):
            double()
        with isolated():
            no_grad()
        with isolated("ignore"):
            torch.set_warn_always(True)

    assert len(run(test=test, isolate_subtests=True)) == 2
    run(accept=True, test=test, isolate_subtests=True)
    assert run.entries() == {"T.test": {"default dtype", "grad mode"}}
    assert run(test=test, isolate_subtests=True) == []


def test_only_ignore_is_exempt(run):
    assert run(test=double, on_leak="ignore") == []
    assert len(run(test=double, on_leak="warn")) == 1


def test_filled_container_excuses_no_other_key_unless_a_wildcard_is_written(run, library):
    module = library("WORDS = {}")
    members = {"watch_packages": [module.__name__]}
    run(accept=True, test=lambda _: module.WORDS.update(dict.fromkeys(range(100))), **members)
    assert len(run.entries()["T.test"]) == 100
    (problem,) = run(test=lambda _: module.WORDS.update(dict.fromkeys(range(101))), **members)
    assert f"{module.__name__}.WORDS[100]" in problem
    assert f"write the entry {module.__name__}.WORDS[*]" in problem
    run.file.write_text(run.file.read_text().replace("WORDS[0]", "WORDS[*]"))
    assert run(test=lambda _: module.WORDS.update(other=1), **members) == []


def no_tf32(*_):
    torch.backends.cudnn.allow_tf32 = False


def test_flag_excuses_no_other_of_its_row(run):
    run(accept=True, test=no_tf32)
    assert run(test=no_tf32) == []
    (problem,) = run(test=lambda _: no_tf32() or torch.set_float32_matmul_precision("medium"))
    assert "float32_matmul_precision" in problem


def test_hook_is_known_by_its_name_whatever_its_number(run):
    add = torch.nn.modules.module.register_module_forward_hook
    run(accept=True, test=lambda _: add(nothing) and None)
    assert run.entries() == {"T.test": {"module forward hooks[nothing]"}}
    assert run(test=lambda _: add(nothing) and None) == []
    assert "hooks[nothing #2]" in run(test=lambda _: add(nothing) and add(nothing) and None)[0]


@pytest.mark.parametrize("accept", [False, True])
def test_file_of_the_last_release_holds_whole_and_unchanged(run, caplog, accept):
    written = Path(__file__).with_name("baseline_of_5089b7e.json").read_text().replace("test_old.", f"{__name__}.")
    run.file.write_text(written)
    tests = {
        "test_variables": lambda _: os.environ.update({f"DOTENV_{number}": "1" for number in range(30)}),
        "test_flag": no_tf32,
        "test_hook": lambda _: torch.nn.modules.module.register_module_forward_hook(print) and None,
        "test_dtype": double,
    }
    assert run(accept, **tests) + messages(caplog) == []
    assert run.file.read_text() == written


def test_damaged_file_is_an_error_and_stays(run):
    run.file.write_text("{")
    assert "is damaged" in run(accept=True, test=double)[0]
    assert run.file.read_text() == "{"


def test_accept_with_no_baseline_says_so(run, caplog):
    run(accept=True, test=nothing, baseline=None)
    assert "no baseline" in messages(caplog)[0]


def test_lone_mixin(run):
    lone = type("T", (GradModeMixin, unittest.TestCase), {"baseline": run.file, "test": no_grad})
    assert "does not exist" in problems(run_classes(lone))[0]


SUITE = """
    import os, unittest, torch
    from compiler_testing import CompilerTestCase

    def setUpModule():
        torch.set_warn_always(True)

    class T(CompilerTestCase):
        baseline = "known.json"
        own_process = bool(os.getenv("OWN"))

        def test(self):
            os.chdir("/")

    if __name__ == "__main__":
        unittest.main()
"""


@pytest.mark.spawns
def test_one_file_serves_however_the_tests_are_started(tmp_path):
    (folder := tmp_path / "checks").mkdir()
    write(folder, test_it=SUITE)
    python("-m", "unittest", "checks.test_it", cwd=tmp_path, fork=True, COMPILER_TESTING_ACCEPT=1, OWN=1)
    owners = json.loads((folder / "known.json").read_text())["owners"]
    assert owners == {"test_it": ["warn always"], "test_it.T.test": ["working directory"]}
    for words in (["-m", "unittest", "discover", "-s", "checks"], ["checks/test_it.py"], ["-m", "pytest", "-q"]):
        output = python(*words, cwd=tmp_path, fork=True)
        assert "leak" not in output
        assert "fixed" not in output
