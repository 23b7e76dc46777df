"""A leak reaches the user, with the right owner."""

import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns

FIXTURES = {
    "conftest": """
        import pytest, torch
        from compiler_testing import Setting

        mode = {"value": 0}

        def pytest_compiler_extra_state():
            return [Setting("mode", lambda: mode["value"], lambda value: mode.update(value=value))]

        @pytest.fixture(autouse=True)
        def be_deterministic():
            torch.use_deterministic_algorithms(True)
    """,
    "test_it": """
        import os, pytest, torch
        from conftest import mode

        @pytest.fixture
        def tidy():
            torch.use_deterministic_algorithms(False)
            yield
            torch.use_deterministic_algorithms(True)

        @pytest.fixture
        def untidy_teardown():
            yield
            mode["value"] = 2

        @pytest.fixture
        def factory():
            return torch.set_default_dtype

        @pytest.mark.parametrize("n", range(3))
        def test_innocent(n, tidy, untidy_teardown):
            assert mode["value"] == 0

        def test_through_a_factory(factory):
            factory(torch.float64)

        def test_under_monkeypatch(monkeypatch):
            os.environ["TORCH_MINE"] = "3"
            monkeypatch.setenv("TORCH_MINE", "4")

        def test_in_a_finalizer(request):
            request.addfinalizer(lambda: torch.set_default_dtype(torch.float16))
    """,
}


@pytest.mark.parametrize("options, status", [([], 0), (["--compiler-on-leak=fail"], 1), (["-n2"], 0)])
def test_function_fixture_is_named_itself_once(tmp_path, options, status):
    write(tmp_path, **FIXTURES)
    output = run(tmp_path, "--compiler-isolate", *options, status=status)
    expected = [
        "deterministic algorithms",
        "    conftest.py::be_deterministic (function fixture): False -> True",
        "mode",
        "    test_it.py::untidy_teardown (function fixture): 0 -> 2",
        "default dtype",
        "    test_it.py::test_through_a_factory: torch.float32 -> torch.float64",
        "    test_it.py::test_in_a_finalizer: torch.float32 -> torch.float16",
        "os.environ['TORCH_MINE']",
        "    test_it.py::test_under_monkeypatch: <unset> -> '3'",
    ]
    assert summary(output) == expected or ("-n2" in options and sorted(summary(output)) == sorted(expected))
    assert ("6 passed, 4 errors" if status else "6 passed") in output


HOOKS = {
    "plain": """
        def pytest_runtest_setup(item): enter(item)
        def pytest_runtest_teardown(item): leave(item)
    """,
    "call": """
        def pytest_runtest_call(item): enter(item)
        def pytest_runtest_teardown(item): leave(item)
    """,
    "outermost": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_setup(item):
            yield
            enter(item)

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_teardown(item):
            yield
            leave(item)
    """,
}
HOOKED = """
    import pytest, torch
    from compiler_testing import CompilerTestCase

    @pytest.fixture(autouse=True)
    def any_fixture():
        pass

    def check(*_):
        assert torch.get_default_dtype() == torch.float32 and torch.ones(1).device.type == "cpu"

    def check_hooked(*_):
        assert torch.get_default_dtype() == torch.float64 and torch.ones(1).device.type == "meta"

    def test_hooked():
        check_hooked()

    def test_after():
        check()

    class First(CompilerTestCase):
        def test_1_hooked(self): check_hooked()
        def test_2(self): check()

    class Last(CompilerTestCase):
        def test_1(self): check()
        def test_2_hooked(self): check_hooked()

    def test_at_the_end():
        check()
"""


@pytest.mark.parametrize("style, options", [*((style, ["--compiler-isolate"]) for style in HOOKS), ("plain", [])])
def test_tidy_hooks_are_never_blamed(tmp_path, style, options):
    conftest = """
        import pytest, torch

        def enter(item):
            if "hooked" in item.name:
                torch.set_default_dtype(torch.float64)
                item.device = torch.device("meta")
                item.device.__enter__()

        def leave(item):
            if "hooked" in item.name:
                item.device.__exit__(None, None, None)
                torch.set_default_dtype(torch.float32)
    """
    write(tmp_path, conftest=conftest + HOOKS[style], test_it=HOOKED)
    output = run(tmp_path, "--compiler-on-leak=fail", *options)
    assert "7 passed" in output and summary(output) == []


def test_untidy_hook_reaches_no_other_test_and_hides_no_leak(tmp_path):
    conftest = """
        import pytest, torch

        def pytest_runtest_call(item):
            if "hooked" in item.name:
                torch.set_warn_always(True)

        @pytest.hookimpl(wrapper=True)
        def pytest_pyfunc_call():
            with torch.no_grad():
                return (yield)
    """
    source = """
        import torch

        def test_hooked():
            torch.set_default_dtype(torch.float64)

        def test_after():
            assert not torch.is_warn_always_enabled()
    """
    write(tmp_path, conftest=conftest, test_it=source)
    assert summary(run(tmp_path, "--compiler-isolate"))[::2] == ["default dtype"]


@pytest.mark.parametrize("options", [[], ["--compiler-isolate"]])
def test_xfail_does_not_excuse_a_leak(tmp_path, options):
    source = """
        import pytest, torch
        from compiler_testing import CompilerTestCase, isolated

        @pytest.mark.compiler_isolate
        @pytest.mark.xfail(strict=True)
        def test_fails_and_leaks():
            torch.set_grad_enabled(False)
            assert False

        @pytest.mark.xfail
        @isolated("fail")
        def test_decorated():
            torch.set_grad_enabled(False)

        @pytest.mark.xfail
        class T(CompilerTestCase):
            def test_fails_and_leaks(self):
                torch.set_grad_enabled(False)
                self.fail()

            def test_only_leaks(self):
                torch.set_grad_enabled(False)

            def test_only_fails(self):
                self.fail()
    """
    write(tmp_path, test_it=source)
    output = run(tmp_path, "--compiler-on-leak=fail", *options, status=1)
    assert "2 failed, 3 xfailed, 2 errors" in output and len(summary(output)) == 5


def test_base_class_is_listed_with_the_plugin_off(tmp_path):
    source = """
        import torch
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            def test(self):
                torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)
    assert summary(run(tmp_path)) == ["grad mode", "    test_it.py::T::test: True -> False"]


def test_fixture_that_was_idle_is_still_named(tmp_path):
    source = """
        import pytest, torch
        runs = []

        @pytest.fixture
        def idle():
            yield

        @pytest.fixture
        def by_parameter(dtype, idle):
            torch.set_default_dtype(dtype)

        @pytest.fixture
        def from_its_second_use():
            runs.append(torch.set_warn_always(bool(runs)))

        @pytest.mark.parametrize("dtype", [torch.float32, torch.float32, torch.float64])
        def test_varying(by_parameter):
            pass

        @pytest.mark.parametrize("n", range(3))
        def test_steady(n, idle, from_its_second_use):
            pass
    """
    write(tmp_path, test_it=source)
    assert summary(run(tmp_path, "--compiler-isolate")) == [
        "default dtype",
        "    test_it.py::by_parameter (function fixture): torch.float32 -> torch.float64",
        "warn always",
        "    test_it.py::test_steady[1] or one of its fixtures: False -> True",
        "    test_it.py::from_its_second_use (function fixture): False -> True",
    ]


@pytest.mark.parametrize("line", ["logging.getLogger('mylib').disabled = True", "torch._utils._type = lambda: 0"])
def test_fixture_is_named_for_a_plain_assignment(tmp_path, line):
    fixture = f"import logging, pytest, torch\n@pytest.fixture\ndef quiet(): {line}\n"
    write(tmp_path, test_it=fixture + "def test_first(): pass\ndef test_empty(quiet): pass")
    assert summary(run(tmp_path, "--compiler-isolate"))[1].startswith("    test_it.py::quiet (function fixture)")


def test_tidy_fixtures_that_end_out_of_turn_leave_nothing(tmp_path):
    source = """
        import pytest, torch

        @pytest.fixture(scope="class")
        def inference():
            with torch.no_grad():
                yield

        @pytest.fixture
        def training():
            with torch.enable_grad():
                yield

        def test_both(inference, training): pass
        def test_later(): assert torch.is_grad_enabled()
    """
    write(tmp_path, test_it=source)
    assert "2 passed" in run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail")


def test_model_of_a_test_that_has_failed_is_freed_before_the_next(tmp_path):
    source = """
        import gc, weakref, pytest, torch
        gc.disable()
        tables = []

        @pytest.mark.parametrize("n", range(2))
        def test(n):
            assert all(table() is None for table in tables)
            model = torch.nn.Module()
            model.table, model.cycle = torch.ones(40_000_000), [model]
            tables.append(weakref.ref(model.table))
            assert n
    """
    write(tmp_path, test_it=source)
    assert "1 failed, 1 passed" in run(tmp_path, "--compiler-isolate", status=1)


def test_wider_fixture_is_not_served_a_graph_from_disk(tmp_path):
    source = """
        import pytest, torch
        from torch._dynamo.utils import counters

        def compile():
            torch._dynamo.reset()
            counters.clear()
            torch.compile(lambda x: x.view(-1))(torch.ones(2, 2))
            return counters["inductor"]["fxgraph_cache_hit"]

        HITS = compile(), compile()  # outside isolation, as in an earlier run
        hits = pytest.fixture(compile, name="hits", scope="module")

        def test(hits):
            assert (HITS[1], hits) == (1, 0)
    """
    write(tmp_path, test_it=source)
    assert "1 passed" in run(tmp_path, "--compiler-isolate")


def test_broken_getter_is_an_error_of_its_own_test_alone(tmp_path):
    source = """
        import pytest, torch
        from compiler_testing import Setting

        @pytest.fixture
        def untidy():
            assert torch.is_grad_enabled()
            torch.set_grad_enabled(False)

        @pytest.mark.compiler_isolate(extra_state=[Setting("mine", {}.popitem, print)])
        def test_with_the_getter(untidy):
            pass

        def test_healthy(untidy):
            pass
    """
    write(tmp_path, test_it=source)
    output = run(tmp_path, "--compiler-isolate", status=1)
    assert "1 passed, 1 error" in output
    assert "The getter of 'mine' raised KeyError" in output


def test_finalizers_that_are_added_during_a_test(tmp_path):
    source = """
        import pytest, torch

        @pytest.fixture
        def factory(request):
            def use(dtype):
                torch.set_default_dtype(dtype)
                request.addfinalizer(lambda: torch.set_default_dtype(torch.float16))

            return use

        def test_factory(factory):
            factory(torch.float64)

        def test_own(request):
            request.addfinalizer(lambda: torch.set_warn_always(True))
            request.getfixturevalue("monkeypatch")

        def test_after():
            assert torch.get_default_dtype() == torch.float32 and not torch.is_warn_always_enabled()
    """
    write(tmp_path, test_it=source)
    assert summary(run(tmp_path, "--compiler-isolate")) == [
        "default dtype",
        "    test_it.py::test_factory: torch.float32 -> torch.float16",
        "warn always",
        "    test_it.py::test_own: False -> True",
    ]


@pytest.mark.parametrize("autouse", [True, False])
def test_wider_fixture_that_holds_a_block_open(tmp_path, autouse):
    source = f"""
        import pytest, torch
        from compiler_testing import isolated

        @pytest.fixture(scope="module", autouse={autouse})
        def inference():
            with isolated("fail"), torch.no_grad():
                yield

        @pytest.mark.parametrize("n", range(2))
        def test(request, n):
            request.getfixturevalue("inference")
            assert not torch.is_grad_enabled() and not torch.is_warn_always_enabled()
            torch.set_warn_always(not n)
    """
    write(tmp_path, test_a=source, test_b="import torch\ndef test(): assert torch.is_grad_enabled()")
    assert summary(run(tmp_path, "--compiler-isolate")) == ["warn always", "    test_a.py::test[0]: False -> True"]


def test_wider_owner_that_puts_the_environment_back_is_not_blamed_for_what_an_import_set(tmp_path):
    source = """
        import os
        from unittest import mock
        import pytest
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            @classmethod
            def setUpClass(cls):
                cls._exit_stack.enter_context(mock.patch.dict(os.environ))

            def test(self):
                import first

        @pytest.fixture(scope="module")
        def environment():
            with mock.patch.dict(os.environ):
                yield

        def test(environment):
            import second
    """
    write(tmp_path, test_it=source, **{name: f"import os; os.environ[{name!r}] = '1'" for name in ("first", "second")})
    output = run(tmp_path, "--compiler-isolate")
    assert "2 passed" in output
    assert summary(output) == []
