"""What other plugins do to a run."""

import pytest

from tests.helpers import python, script, write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns


def test_reruns_timeouts_and_fakes(tmp_path):
    source = """
        import os, time
        import freezegun, pytest, torch

        attempts = []

        def fail_twice(name):
            assert torch.get_default_dtype() == torch.float32
            torch.set_default_dtype(torch.float64)
            attempts.append(name)
            assert attempts.count(name) > 2

        @pytest.fixture(scope="class")
        def wide():
            fail_twice("wide")
            yield
            torch.set_default_dtype(torch.float32)

        @pytest.fixture
        def narrow():
            fail_twice("narrow")
            yield
            torch.set_default_dtype(torch.float32)

        @pytest.mark.flaky(reruns=2)
        class TestWide:
            def test(self, wide):
                assert torch.get_default_dtype() == torch.float64

        @pytest.mark.flaky(reruns=2)
        def test_narrow(narrow):
            pass

        @pytest.mark.xfail(raises=pytest.fail.Exception, strict=True)
        @pytest.mark.timeout(1)
        def test_times_out():
            torch.set_grad_enabled(False)
            time.sleep(60)

        @freezegun.freeze_time("2100-01-01")
        def test_frozen():
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

        def test_fake_disk(fs):
            assert not os.path.exists(__file__)

        @pytest.mark.usefixtures("fs_class")
        @pytest.mark.parametrize("n", range(2))
        class TestFakeDisk:
            def test(self, n):
                assert not os.path.exists(__file__)

        def test_all_is_back():
            assert torch.is_grad_enabled() and torch.get_default_dtype() == torch.float32
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    """
    write(tmp_path, test_it=source)
    output = run(tmp_path, "--compiler-isolate", fork=False)
    assert "7 passed, 1 xfailed" in output and "4 rerun" in output
    assert summary(output) == [
        "default dtype",
        "    test_it.py::narrow (function fixture): torch.float32 -> torch.float64",
        "grad mode",
        "    test_it.py::test_times_out: True -> False",
    ]


@pytest.mark.parametrize("options", [[], ["--compiler-isolate", "--compiler-on-leak=fail"]])
def test_pytester_runs_within_a_run(tmp_path, options):
    source = '''
        import pytest, torch

        @pytest.mark.parametrize("n", range(2))
        def test_run(pytester, n):
            pytester.makepyfile("""
                import torch
                def test_leaks(): torch.set_grad_enabled(False)
                def test_after(): assert torch.is_grad_enabled()
            """)
            result = pytester.runpytest("--compiler-isolate", "-pno:randomly")
            result.assert_outcomes(passed=2)
            result.stdout.fnmatch_lines(["*::test_leaks: True -> False"])

        def test_compiles_afterwards():
            torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    '''
    write(tmp_path, test_it=source)
    output = run(tmp_path, "-ppytester", *options, fork=False)
    assert "3 passed" in output and summary(output) == []


@pytest.mark.parametrize("where", ["test", "set-up", "teardown"])
def test_interrupt_leaves_nothing_open(tmp_path, where):
    conftest = """
        import atexit, importlib, os
        import torch

        def state():
            return torch.is_grad_enabled(), torch.is_warn_always_enabled(), importlib._bootstrap._load_unlocked

        before = state()
        atexit.register(lambda: print("restored:", state() == before, "scope-" not in str(os.environ)))
    """
    source = f"""
        import pytest, torch

        def interrupt(where):
            torch.set_grad_enabled(False)
            if where == {where!r}:
                raise KeyboardInterrupt

        @pytest.fixture(scope="module")
        def wide():
            torch.set_warn_always(True)

        @pytest.fixture
        def narrow():
            interrupt("set-up")
            yield
            interrupt("teardown")

        def test(wide, narrow):
            interrupt("test")
    """
    write(tmp_path, conftest=conftest, test_it=source)
    assert "restored: True True" in run(tmp_path, "--compiler-isolate", status=2)


def test_leak_is_printed_with_no_terminal_plugin(tmp_path):
    write(tmp_path, test_it="import torch\ndef test(): torch.set_grad_enabled(False)")
    options = "-pno:terminal", "-pno:logging", "-pno:randomly", "--compiler-isolate", "-s"
    assert "Running test changed grad mode" in python("-m", "pytest", *options, cwd=tmp_path, fork=True)


OLD_PLUGGY = """
    import sys, pytest

    class Marker:
        def __call__(self, function=None, **options):
            if "wrapper" in options and sys._getframe(1).f_globals["__name__"].startswith("compiler_testing"):
                raise TypeError("unexpected keyword argument 'wrapper'")
            return real(function, **options)

    real, pytest.hookimpl = pytest.hookimpl, Marker()
    raise SystemExit(pytest.main())
"""


@pytest.mark.parametrize(
    "options, status, text", [([], 0, "1 passed"), (["--compiler-isolate"], 4, "Install pytest 8")]
)
def test_pluggy_without_new_style_wrappers(tmp_path, options, status, text):
    write(tmp_path, test_it="def test(): pass")
    options = ["test_it.py", "-p", "compiler_testing.pytest_plugin", *options]
    assert text in script(tmp_path, OLD_PLUGGY, *options, status=status, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1)
