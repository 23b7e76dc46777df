import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns

LEAKY = """
    import torch

    def test_leaks():
        torch.set_grad_enabled(False)

    def test_needs_grad():
        assert torch.is_grad_enabled()
"""
LISTED = ["grad mode", "    test_it.py::test_leaks: True -> False"]


def test_off_it_imports_no_torch(tmp_path):
    source = """
        import sys, freezegun, pytest

        @pytest.mark.compiler_isolate(False)
        def test():
            with freezegun.freeze_time("2020-01-01"):  # it reads every attribute of every module
                pass
            assert "compiler_testing.pytest_plugin" in sys.modules and "torch" not in sys.modules
    """
    write(tmp_path, test_it=source)
    run(tmp_path, "--strict-markers", fork=False)


def test_off_it_changes_nothing(tmp_path):
    write(tmp_path, test_it=LEAKY)
    assert "1 failed, 1 passed" in run(tmp_path, status=1)


@pytest.mark.parametrize(
    "options, env, status, listed",
    [
        (["--compiler-isolate"], {}, 0, True),
        (["-o", "compiler_isolate=true", "--compiler-on-leak=fail"], {}, 1, True),
        (["--compiler-isolate", "--compiler-on-leak=ignore"], {"COMPILER_TESTING_ON_LEAK": "fail"}, 0, False),
        (["--compiler-isolate", "-n2"], {"COMPILER_TESTING_ON_LEAK": "fail"}, 1, True),
    ],
)
def test_turning_it_on(tmp_path, options, env, status, listed):
    write(tmp_path, test_it=LEAKY)
    output = run(tmp_path, *options, status=status, **env)
    assert "2 passed" in output
    assert summary(output) == (LISTED if listed else [])


def test_markers(tmp_path):
    write(
        tmp_path,
        test_it="""
        import pytest, torch
        from compiler_testing import Cache, Setting

        store, mode = {}, {"value": 0}
        pytestmark = pytest.mark.compiler_isolate(extra_state=[Cache("store", store.clear)])

        @pytest.mark.compiler_isolate(on_leak="ignore")
        class TestQuiet:
            def test_ignored(self):
                torch.set_grad_enabled(False)

            @pytest.mark.compiler_isolate(
                on_leak="fail", extra_state=[Setting("mode", lambda: mode["value"], lambda v: mode.update(value=v))]
            )
            def test_strict(self):
                store["key"] = mode["value"] = 1

        @pytest.mark.compiler_isolate(False)
        def test_opts_out():
            assert (store, mode["value"], torch.is_grad_enabled()) == ({}, 0, True)
            torch.set_default_dtype(torch.float64)

        def test_follows():
            assert torch.get_default_dtype() == torch.float64

        @pytest.mark.compiler_isolate(on_leak="loudly")
        def test_bad_marker():
            pass
        """,
    )
    output = run(tmp_path, status=1, fork=False)
    assert "4 passed" in output and "2 errors" in output
    assert "marker got () and {'on_leak': 'loudly'}" in output
    assert summary(output) == ["mode", "    test_it.py::TestQuiet::test_strict: 0 -> 1"]


FIXTURES = {
    "conftest": """
        import pytest, torch

        @pytest.fixture(scope="session", params=[torch.float32, torch.float64])
        def dtype(request):
            torch.set_default_dtype(request.param)
            yield request.param
            torch.set_default_dtype(torch.float32)

        @pytest.fixture(scope="session")
        def late():
            with torch._dynamo.config.patch(recompile_limit=99):
                yield
    """,
    "test_a": """
        import unittest
        import pytest, torch
        from compiler_testing import CompilerTestCase

        @pytest.fixture(scope="module", autouse=True)
        def untidy():
            torch.backends.cudnn.benchmark = True

        @pytest.fixture
        def per_test():
            with torch.no_grad():
                yield

        @pytest.mark.parametrize("n", range(2))
        def test_fixtures_last(request, dtype, per_test, n):
            request.getfixturevalue("late")
            assert torch._dynamo.config.recompile_limit == 99
            assert torch.backends.cudnn.benchmark and torch.get_default_dtype() == dtype

        class Plain(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                torch.set_warn_always(True)

            @classmethod
            def tearDownClass(cls):
                torch.set_warn_always(False)

            def setUp(self):
                torch.set_grad_enabled(False)

            def tearDown(self):
                torch.set_grad_enabled(True)

            def test_1(self):
                assert torch.is_warn_always_enabled()

            test_2 = test_1

        @pytest.mark.compiler_isolate(on_leak="warn")
        class Ours(CompilerTestCase):
            def test(self):
                torch.set_printoptions(precision=1)
    """,
    "test_b": """
        import torch

        def test_other_modules_fixture_is_over():
            assert not torch.backends.cudnn.benchmark and not torch.is_warn_always_enabled()
    """,
}


@pytest.mark.parametrize("options", [[], ["--pdb"], ["-n2"], ["--randomly-seed", "3"]])
def test_wider_fixtures_last_for_their_scope_and_no_test_is_blamed(tmp_path, options):
    write(tmp_path, **FIXTURES)
    switches = "--compiler-isolate", "--compiler-on-leak=fail"
    output = run(tmp_path, *switches, *options, shuffle=len(options) > 1, status=1)
    assert "8 passed" in output
    assert sorted(summary(output)) == [
        "    test_a.py::Ours::test: {'precision': 4} -> {'precision': 1}",
        "    test_a.py::untidy (module fixture): False -> True",
        "print options",
        "torch.backends.cudnn.benchmark",
    ]
