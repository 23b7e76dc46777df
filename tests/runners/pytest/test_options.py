import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns


def test_watch_packages_and_registrations_name_tests_and_fixtures(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\ncompiler_isolate = true\ncompiler_watch_packages = mylib\n")
    source = """
        import pytest, torch, mylib
        from compiler_testing import CompilerTestCase

        @pytest.fixture(scope="module")
        def wide():
            mylib.TABLE["wide"] = 1
            torch.library.define("wide::op", "() -> ()")
            yield
            del mylib.TABLE["wide"]

        @pytest.fixture
        def untidy():
            mylib.TABLE["fixture"] = 1
            torch.library.define("fixture::op", "() -> ()")

        class T(CompilerTestCase):
            on_leak = "fail"

            @pytest.fixture(autouse=True)
            def patches(self, monkeypatch):
                self.monkeypatch = monkeypatch
                monkeypatch.setitem(mylib.TABLE, "fixture's", 1)

            def test_first(self):
                self.monkeypatch.setenv("TIDY", "1")
                torch.library.define("own::op", "() -> ()")

        @pytest.mark.parametrize("n", range(3))
        def test_it(n, untidy, request, monkeypatch):
            request.getfixturevalue("wide")
            monkeypatch.setitem(mylib.TABLE, "tidy", 1)
            assert sorted(mylib.TABLE) == ["fixture", "tidy", "wide"]
            if n == 1:
                mylib.TABLE["test"] = 1
                torch.library.define("own::op", "() -> ()")
            with pytest.raises(RuntimeError):
                torch.library.define("wide::op", "() -> ()")
    """
    write(tmp_path, mylib="TABLE = {}", test_it=source)
    assert [line.split(": ")[0].strip() for line in summary(run(tmp_path))] == [
        *("mylib.TABLE['fixture']", "test_it.py::untidy (function fixture)"),
        *("registered operator fixture::op", "test_it.py::untidy (function fixture)"),
        *("registered operator own::op", "test_it.py::T::test_first"),
        *("mylib.TABLE['test']", "test_it.py::test_it[1]"),
    ]


def test_names_from_the_ini_file_the_class_and_markers_add_up(tmp_path):
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\ncompiler_isolate = true\ncompiler_allowed_leaks =\n    warn always\n    torch.backends.*\n"
        "compiler_keep_state = default dtype\n"
    )
    source = """
        import pytest, torch
        from compiler_testing import CompilerTestCase

        @pytest.fixture(scope="module")
        def untidy():
            torch.backends.cudnn.deterministic = True

        @pytest.mark.compiler_isolate(allowed_leaks="grad mode")
        def test_allowed(untidy):
            torch.set_warn_always(True), torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)

        class T(CompilerTestCase):
            keep_state = "number of threads"

            @pytest.mark.compiler_isolate(keep_state=["print options"], on_leak="fail")
            def test(self):
                torch.set_warn_always(True), torch.set_num_threads(3), torch.set_printoptions(precision=1)

        def test_after():
            assert torch.is_grad_enabled() and not torch.is_warn_always_enabled()
            assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, 3)
            assert str(torch.tensor(0.25)) == "tensor(0.2)"

        @pytest.mark.compiler_isolate(keep_state="defualt dtype")
        def test_bad_name():
            pass

        @pytest.mark.compiler_isolate(reuse=True)
        def test_bad_keyword():
            pass
    """
    write(tmp_path, test_it=source)
    output = run(tmp_path, "--compiler-on-leak=fail", status=1)
    assert "3 passed, 2 errors" in output and summary(output) == []
    assert "Did you mean 'default dtype'?" in output and "the keywords on_leak, extra_state, keep_state" in output


def test_conftest_hook_reaches_the_base_class_and_only_its_own_folder(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    conftest = """
        import state
        from compiler_testing import Cache

        def pytest_compiler_extra_state(config):
            return [Cache("plans", state.plans.clear)]
    """
    source = """
        import pytest, state
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            def test_1(self):
                assert not state.plans
                state.plans.append(1)

            test_2 = test_1

        @pytest.mark.compiler_isolate
        class Filled(CompilerTestCase):
            @pytest.fixture(autouse=True)
            def fill(self):
                state.plans.append(1)

            def test(self):
                assert state.plans == [1]
    """
    outer = """
        import pytest, state

        @pytest.mark.compiler_isolate
        @pytest.mark.parametrize("n", range(2))
        def test(n):
            assert len(state.plans) == n
            state.plans.append(1)
    """
    write(inner, conftest=conftest, test_a=source)
    write(tmp_path, state="plans = []", test_b=outer)
    assert "5 passed" in run(tmp_path)


SHARING = """
    import time
    import pytest, torch
    from compiler_testing import CompilerTestCase
    from library import backend, fn, graphs

    def compiles():
        count = len(graphs)
        assert torch.is_grad_enabled()
        torch.compile(fn, backend=backend)(torch.ones(1))
        torch.set_grad_enabled(False)
        return len(graphs) - count

    @pytest.mark.parametrize("n", range(4))
    def test(n):
        print("compiles", compiles())

    @pytest.mark.compiler_isolate(reuse_compiled=False)
    def test_opts_out():
        assert compiles() == 1

    @pytest.mark.compiler_isolate(reuse_compiled=True)
    @pytest.mark.parametrize("n", range(2))
    class TestMarked:
        def test(self, n):
            assert compiles() == 1 - n

    class Ours(CompilerTestCase):
        reuse_compiled = True

        def test_1(self):
            assert compiles() == 1

        def test_2(self):
            assert compiles() == 0
"""
LIBRARY = """
    import time
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        time.sleep(0.35)
        return graph

    def fn(x):
        return x + 1
"""


@pytest.mark.parametrize("reuse", [False, True])
def test_reuse_compiled_and_the_advice_to_use_it(tmp_path, reuse):
    write(tmp_path, test_a=SHARING, test_b=SHARING.partition("    @pytest.mark.compiler_isolate")[0], library=LIBRARY)
    options = ["--compiler-isolate", "--compiler-on-leak=ignore", "-s", "-o", f"compiler_reuse_compiled={reuse}"]
    output = run(tmp_path, *options)
    assert (output.count("compiles 1"), output.count("compiles 0")) == ((2, 6) if reuse else (8, 0))
    assert ("test_b.py: 3 tests spent" in output, "reuse_compiled=True" in output) == (not reuse, not reuse)


def test_isolate_subtests(tmp_path):
    source = """
        import unittest
        import pytest, torch
        from compiler_testing import CompilerTestCase

        pytestmark = pytest.mark.compiler_isolate(isolate_subtests=True)

        def check(subtest):
            for index in range(2):
                with subtest(index=index):
                    assert torch.is_grad_enabled()
                    torch.set_grad_enabled(False)

        class Plain(unittest.TestCase):
            def test(self):
                check(self.subTest)

        class Ours(CompilerTestCase):
            def test(self):
                check(self.subTest)

        if hasattr(pytest, "Subtests"):
            def test(subtests):
                check(subtests.test)
    """
    write(tmp_path, test_it=source)
    owners = ["Plain::test", "Ours::test", *["test"] * hasattr(pytest, "Subtests")]
    listed = [line.partition(" (index=")[0].partition(": True")[0] for line in summary(run(tmp_path))[1:]]
    assert list(dict.fromkeys(listed)) == [f"    test_it.py::{owner}" for owner in owners]


def test_isolated_subtests_take_any_keyword_and_draw_different_numbers(tmp_path):
    if not hasattr(pytest, "Subtests"):
        pytest.skip("this pytest has no subtests fixture")
    source = """
        import pytest, torch

        @pytest.mark.compiler_isolate(isolate_subtests=True)
        def test(subtests):
            torch.manual_seed(0)
            seen = set()
            for name in "ab":
                with subtests.test(test=name, around=name):
                    seen.add(torch.rand(1).item())
            assert len(seen) == 2
    """
    write(tmp_path, test_it=source)
    assert "1 passed" in run(tmp_path)


@pytest.mark.parametrize(
    "value, variables, status",
    [("fail", {}, 1), ("fail", {"COMPILER_TESTING_ON_LEAK": "warn"}, 0), ("warn", {}, 0), ("loudly", {}, 4)],
)
def test_ini_key_for_on_leak(tmp_path, value, variables, status):
    write(tmp_path, test_it="import torch\ndef test(): torch.set_grad_enabled(False)")
    output = run(tmp_path, "--compiler-isolate", f"-ocompiler_on_leak={value}", status=status, **variables)
    assert ("compiler_on_leak is 'loudly'" if status == 4 else "grad mode") in output
