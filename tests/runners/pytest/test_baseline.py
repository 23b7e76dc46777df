"""The baseline under the plugin."""

import json

import pytest

from tests.helpers import python, write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns
ACCEPT = {"COMPILER_TESTING_ACCEPT": "1"}

CONFTEST = """
    import os, pytest, torch

    def is_on(name):
        return name not in os.getenv("FIXED", "").split()

    @pytest.fixture
    def plain():
        if is_on("plain"):
            torch.set_warn_always(True)

    @pytest.fixture(params=[0, 1])
    def varying(request):
        if request.param and is_on("varying"):
            torch.backends.cudnn.benchmark = True

    @pytest.fixture(scope="module")
    def wide():
        if is_on("wide"):
            torch.set_printoptions(precision=1)
"""
TESTS = """
    import os, pytest, torch
    from conftest import is_on

    @pytest.mark.xdist_group("one")
    def test_double():
        if os.getenv("SKIP"):
            pytest.skip()
        if is_on("double"):
            torch.set_default_dtype(torch.float64)

    def test_fixtures(plain, wide):
        if os.getenv("NEW"):
            torch.set_grad_enabled(False)

    def test_varying(varying): pass
"""
OWNERS = {
    "conftest.py::plain": ["warn always"],
    "conftest.py::varying": ["torch.backends.cudnn.benchmark"],
    "conftest.py::wide": ["print options: precision"],
    "test_it.py::test_double": ["default dtype"],
}


@pytest.fixture
def suite(tmp_path):
    write(tmp_path, conftest=CONFTEST, test_it=TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\ncompiler_isolate = true\ncompiler_baseline = ci/known.json\n")
    return tmp_path


@pytest.fixture
def accepted(suite):
    (suite / "ci").mkdir()
    (suite / "ci/known.json").write_text(json.dumps({"version": 1, "owners": OWNERS}))
    return suite


def owners(suite):
    return json.loads((suite / "ci/known.json").read_text())["owners"]


@pytest.mark.parametrize("options", [[], ["-n2", "--dist=loadgroup"], ["--compiler-own-process"]])
def test_accept_lists_every_kind_of_owner(suite, options):
    assert "4 added" in run(suite, *options, **ACCEPT)
    assert owners(suite) == OWNERS


def test_listed_is_quiet_and_just_the_new_fails(accepted):
    assert run(accepted).splitlines()[1].startswith("4 passed")
    output = run(accepted, status=1, NEW=1)
    assert summary(output) == ["grad mode", "    test_it.py::test_fixtures: True -> False"]
    assert "4 passed, 1 error" in output


def test_new_leak_of_a_wider_owner_fails_the_run(accepted):
    write(accepted, test_new="import torch\ndef setup_module(): torch.set_warn_always(True)\ndef test(wide): pass")
    assert "The run fails for the leaks of test_new.py (module)." in run(accepted, status=1)


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_fixed_is_named_and_dropped(accepted, options):
    fixed = {"FIXED": "plain varying wide double"}
    output = run(accepted, *options, **fixed)
    assert all(f"fixed: {owner}: {names[0]}" in output for owner, names in OWNERS.items())
    assert owners(accepted) == OWNERS
    run(accepted, **fixed, **ACCEPT)
    assert owners(accepted) == {}


@pytest.mark.parametrize(
    "options, variables",
    [
        (["-k", "varying and 0"], {}),
        (["test_it.py::test_varying[0]"], {}),
        ([], {"SKIP": 1}),
        (["--collect-only"], {}),
        (["--setup-only"], {}),
        (["--setup-plan"], {}),
    ],
)
def test_partial_run_drops_nothing(accepted, options, variables):
    assert "fixed" not in run(accepted, *options, **variables, **ACCEPT)
    assert owners(accepted) == OWNERS


@pytest.mark.parametrize("body, options", [("raise KeyboardInterrupt", []), ("assert False", ["-x"])])
def test_run_that_is_cut_short_drops_nothing(accepted, body, options):
    write(accepted, test_a=f"def test(varying): {body}")
    run(accepted, *options, status=None, **ACCEPT)
    assert owners(accepted) == OWNERS


def test_bad_file_stops_the_run(accepted):
    (accepted / "ci/known.json").write_text("<<<<<<< HEAD\n")
    assert "merge conflict at line 1" in run(accepted, status=4, **ACCEPT)
    assert (accepted / "ci/known.json").read_text() == "<<<<<<< HEAD\n"


def test_variable_is_relative_to_the_directory_and_ahead_of_the_ini_key(accepted):
    run(accepted / "ci", "../test_it.py", COMPILER_TESTING_BASELINE="other.json", **ACCEPT)
    assert json.loads((accepted / "ci/other.json").read_text())["owners"] == OWNERS


@pytest.mark.parametrize("runner", [["--pytest"], []])
def test_leaks_command_heeds_it_for_tests_and_imports(tmp_path, runner):
    source = """
        import os, unittest, torch
        if not os.getenv("FIXED"):
            torch.set_default_dtype(torch.float64)

        class T(unittest.TestCase):
            def test(self):
                torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)

    def leaks(**options):
        words = "-m", "compiler_testing", "leaks", *runner
        return python(*words, cwd=tmp_path, fork=True, COMPILER_TESTING_BASELINE="known.json", **options)

    output = leaks(status=1)
    assert "2 leaks" in output
    assert "isolation" not in output
    leaks(**ACCEPT)
    assert "No leaks" in leaks()
    assert "(import): default dtype" in leaks(FIXED=1)


LEAKS_FOR_ONE = """
    import os, pytest

    @pytest.fixture(scope="{}")
    def later():
        names = []
        yield names
        os.environ.update(dict.fromkeys(names, "1"))
"""


@pytest.mark.parametrize("scope", ["function", "module"])
def test_fixture_keeps_its_entry_until_all_its_tests_have_run(tmp_path, scope):
    skips = "def test_skips(later): __import__('pytest').skip()"
    write(tmp_path, conftest=LEAKS_FOR_ONE.format(scope), test_a=f"def test_tidy(later): pass\n{skips}")
    write(tmp_path, test_b="import os\ndef test_stops(): assert not os.getenv('STOP')")
    write(tmp_path, test_c="def test_leaks(later): later.append('LEFT')")

    def accept(*options, **variables):
        run(tmp_path, "--compiler-isolate", "-ocompiler_baseline=ci/known.json", *options, **variables, **ACCEPT)
        return owners(tmp_path)

    listed = {"conftest.py::later": ["os.environ['LEFT']"]}
    assert accept() == accept("test_a.py") == accept("-k", "tidy") == accept("-x", STOP=1, status=1) == listed
    write(tmp_path, test_c="def test_is_fixed(later): pass")
    assert accept("test_a.py", "test_b.py", "test_c.py") == {}


def test_modules_of_one_name_have_their_own_entries(tmp_path):
    source = """
        import torch
        from compiler_testing import CompilerTestCase

        def setUpModule(): torch.set_warn_always(True)

        class T(CompilerTestCase):
            def test(self): torch.set_grad_enabled(False)
    """
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        write(tmp_path / name, test_it=source)
    known = {"COMPILER_TESTING_BASELINE": "known.json"}
    python("-m", "unittest", "discover", "one", cwd=tmp_path, fork=True, **known, **ACCEPT)
    assert list(json.loads((tmp_path / "known.json").read_text())["owners"]) == ["one/test_it", "one/test_it.T.test"]
    output = run(tmp_path, "--import-mode=importlib", status=1, **known)
    assert "two/test_it.py (module)" in output and "two/test_it.py::T::test" in output
    assert "one/test_it" not in output
