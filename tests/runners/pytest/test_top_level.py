"""torch's settings at a test module's top level hold for its own tests alone."""

import pytest

from tests.helpers import python, write
from tests.runners.pytest.helpers import run

pytestmark = pytest.mark.spawns

SETS = """
    import torch
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 3

    def check():
        assert torch.get_default_dtype() == torch.float64
        assert (torch.initial_seed(), torch._dynamo.config.recompile_limit) == (0, 3)

    def test():
        check()
"""
PLAIN = """
    import torch
    DTYPE = torch.ones(1).dtype

    def test():
        assert (DTYPE, torch.get_default_dtype()) == (torch.float32, torch.float32)
        assert torch.initial_seed() != 0 and torch._dynamo.config.recompile_limit == 8
"""


def test_reaches_every_module_without_the_plugin(tmp_path):
    write(tmp_path, test_a=PLAIN, test_b=SETS, test_c=PLAIN)
    assert "2 failed, 1 passed" in run(tmp_path, status=1)


@pytest.mark.parametrize(
    "options, fork",
    [([], False), (["-n2"], True), (["--compiler-own-process"], True), (["--import-mode=importlib"], True)],
)
def test_holds_for_its_own_tests_in_silence(tmp_path, options, fork):
    write(tmp_path, test_a=SETS, test_b=PLAIN, test_c=SETS)
    output = run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail", *options, fork=fork)
    assert "3 passed" in output
    assert "state leaks" not in output


@pytest.mark.parametrize("importer", ["test_a", "test_z"])
@pytest.mark.parametrize(
    "statement", ["from test_sets import check", "import importlib; check = importlib.import_module('test_sets').check"]
)
def test_module_that_imports_another_gets_its_settings(tmp_path, importer, statement):
    source = f"{statement}\ncheck()\ndef test(): check()"
    write(tmp_path, test_sets=SETS, test_plain=PLAIN, test_zz=PLAIN, **{importer: source})
    assert "4 passed" in run(tmp_path, "--compiler-isolate")


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_conftest_package_and_library_keep_their_reach(tmp_path, mode):
    (folder := tmp_path / "checks").mkdir()
    library = """
        import os, torch
        torch.manual_seed(3)
        def start():
            global STARTED
            if not STARTED:
                STARTED = os.environ["STARTED"] = "1"
        STARTED = torch.set_warn_always(True)
    """
    user = """
        import os, torch, lib
        lib.start()
        def test():
            assert (torch.get_default_dtype(), torch.initial_seed(), os.getenv("STARTED")) == (torch.float64, 3, "1")
            assert torch.is_warn_always_enabled() and torch.backends.cudnn.benchmark
    """
    write(tmp_path, lib=library)
    write(folder, conftest="import torch\ntorch.set_default_dtype(torch.float64)", test_a=user, test_b=user)
    write(folder, __init__="import torch\ntorch.backends.cudnn.benchmark = True")
    assert "2 passed" in run(tmp_path, "--compiler-isolate", f"--import-mode={mode}")


def test_first_module_configures_torch_as_it_does_without_the_plugin(tmp_path):
    source = """
        import os, sys
        assert "torch" not in sys.modules
        import torch
        assert not [name for name in sys.modules if name.endswith(("_dynamo.config", "_inductor.config"))]
        os.environ["TORCHDYNAMO_SUPPRESS_ERRORS"] = "1"

        def test():
            assert torch._dynamo.config.suppress_errors
    """
    write(tmp_path, test_a=source)
    assert "1 passed" in run(tmp_path, "--compiler-isolate", fork=False)


def test_modules_that_make_the_same_stub_and_variable_share_them(tmp_path):
    source = """
        import os, sys, tempfile, torch
        from unittest import mock
        sys.modules.setdefault("vendor", mock.Mock())
        os.environ.setdefault("MY_HOME", tempfile.mkdtemp(dir="."))
        import vendor, project

        def test():
            assert (project.vendor, project.HOME) == (vendor, os.environ["MY_HOME"])
    """
    write(tmp_path, project="import os, vendor\nHOME = os.environ['MY_HOME']", test_a=source, test_b=source)
    assert "2 passed" in run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail")


def test_failure_is_told_what_other_modules_have_left_also_ahead_of_torch(tmp_path):
    write(tmp_path, test_a="import os\nos.environ['MODE'] = '1'", test_b="import torch\ntorch.sin = torch.cos")
    write(tmp_path, test_c="def test(): assert False")
    output = run(tmp_path, "--compiler-isolate", status=1, fork=False)
    assert "os.environ['MODE']: <unset> -> <hidden>, by test_a.py (import)" in output
    assert "by test_b.py (import)" in output


@pytest.mark.parametrize("first", ["", "import torch"])
def test_module_that_mocks_torch_keeps_its_outcome_and_the_run_says_so(tmp_path, first):
    mocks = "import sys\nfrom unittest import mock\nsys.modules['torch'] = mock.MagicMock()\nimport packaging.tags"
    write(tmp_path, test_a=f"{first}\n{mocks}\ndef test(): pass", test_b="import torch\ndef test(): pass")
    output = run(tmp_path, "--compiler-isolate", fork=False)
    assert "2 passed" in output
    assert "Tests are not isolated, as sys.modules['torch'] holds a stand-in" in output


@pytest.mark.parametrize("line", ["sys.modules['triton'] = mock.MagicMock()", "torch.cuda = mock.MagicMock()"])
def test_stub_does_not_keep_dynamo_from_being_imported(tmp_path, line):
    tests = "def test_a(): torch.set_grad_enabled(False)\ndef test_b(): assert torch.is_grad_enabled()"
    write(tmp_path, test_it=f"import sys, torch\nfrom unittest import mock\n{line}\n{tests}")
    assert "2 passed" in run(tmp_path, "--compiler-isolate", fork=False)


def test_reaches_its_fixtures_parameters_and_skips_and_a_session_fixture_overrides_it(tmp_path):
    conftest = """
        import pytest, torch

        def pytest_generate_tests(metafunc):
            if "dtype" in metafunc.fixturenames:
                metafunc.parametrize("dtype", [torch.get_default_dtype()])

        @pytest.fixture(scope="session", autouse=True)
        def limit():
            torch._dynamo.config.recompile_limit = 5
    """
    source = """
        import pytest, torch, warnings
        torch.set_default_dtype(torch.float64)
        torch._dynamo.config.recompile_limit = 3
        warnings.simplefilter("error")  # which pytest undoes

        @pytest.fixture(scope="module")
        def ones():
            return torch.ones(1)

        class Test:
            @pytest.mark.skipif("torch.get_default_dtype() != torch.float64")
            def test(self, ones, dtype):
                warnings.warn("harmless")
                assert (ones.dtype, dtype, torch._dynamo.config.recompile_limit) == (torch.float64, torch.float64, 5)
    """
    write(tmp_path, conftest=conftest, test_a=source, test_b=source)
    assert "2 passed" in run(tmp_path, "--compiler-isolate")


DOUBLE = "import pytest, torch\ntorch.set_default_dtype(torch.float64)\n"
RELIES = "import torch\ndef test(): assert torch.get_default_dtype() == torch.float64"


@pytest.mark.parametrize(
    "marker, options",
    [
        ("", ["-ocompiler_keep_state=default dtype"]),
        ("pytestmark = pytest.mark.compiler_isolate(keep_state='def*')", []),
    ],
)
def test_keep_state_opts_out(tmp_path, marker, options):
    write(tmp_path, test_a=DOUBLE + marker, test_b=RELIES)
    assert "1 passed" in run(tmp_path, "--compiler-isolate", *options)


def test_module_that_skips_is_undone_and_a_test_that_relied_on_it_is_told(tmp_path):
    write(tmp_path, test_a=DOUBLE + "pytest.importorskip('not_installed')", test_b=RELIES)
    output = run(tmp_path, "--compiler-isolate", status=1)
    assert "default dtype: torch.float32 -> torch.float64, by test_a.py (import)" in output


@pytest.mark.parametrize("runner, excuse", [(["--pytest"], "-ocompiler_allowed_leaks=default dtype"), ([], "")])
def test_allowed_leaks_covers_it_in_the_leaks_command(tmp_path, runner, excuse):
    source = DOUBLE + "torch.set_warn_always(True)\nfrom compiler_testing import CompilerTestCase\n"
    allowed = [] if excuse else ["default dtype"]
    write(tmp_path, test_a=f"{source}class T(CompilerTestCase):\n    allowed_leaks = {allowed}\n    def test(_): pass")
    words = ["-m", "compiler_testing", "leaks", *runner, *(["--", excuse] if excuse else [])]
    output = python(*words, cwd=tmp_path, status=1, fork=True)
    assert "warn always: False -> True\n        at test_a.py:3" in output
    assert "1 leak " in output


def test_module_may_take_its_setting_back_but_a_class_may_not(tmp_path):
    undo = "torch.set_default_dtype(torch.float32)"
    write(tmp_path, test_a=f"{DOUBLE}def teardown_module(): {undo}\ndef test(): pass")
    assert "leak" not in run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail")
    write(tmp_path, test_b=f"{DOUBLE}class Test:\n    def teardown_class(): {undo}\n    def test(_): pass")
    assert "test_b.py::Test (class)" in run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail", status=1)


def test_packages_that_pytest_makes_up_are_no_setting(tmp_path):
    (tmp_path / "checks/unit").mkdir(parents=True)
    write(tmp_path / "checks/unit", test_a="def test(): pass", test_b="def test(): pass")
    write(tmp_path, conftest="import torch")
    words = "-m", "compiler_testing", "leaks", "--pytest", "--", "--import-mode=importlib"
    assert "No leaks" in python(*words, cwd=tmp_path, fork=True)
