import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns


def test_generators(tmp_path):
    write(
        tmp_path,
        conftest="""
        import random, numpy, pytest, torch

        def seed_all(number):
            torch.manual_seed(number), random.seed(number), numpy.random.seed(number)

        @pytest.fixture(scope="session")
        def draw():
            return lambda: (torch.rand(2).tolist()[0], random.random(), numpy.random.rand())

        @pytest.fixture(scope="module")
        def seeded():
            seed_all(7)

        @pytest.fixture(scope="session")
        def seeded_for_good():
            seed_all(8)
        """,
        test_a="""
        import pytest
        from conftest import seed_all
        seen = []

        @pytest.mark.flaky(reruns=2)
        @pytest.mark.parametrize("n", range(2))
        def test_new_numbers_for_each_test_and_rerun(draw, n):
            seen.extend(draw())
            seed_all(0)
            assert len(seen) > 3

        def test_all_differed():
            assert len(set(seen)) == len(seen) == 9

        @pytest.mark.parametrize("n", range(2))
        def test_seeded_by_a_fixture(seeded, draw, n):
            first = draw()
            seed_all(7)
            assert first == draw()
            seed_all(n)
        """,
        test_b="""
        import pytest
        seen = []

        @pytest.mark.parametrize("n", range(2))
        def test_that_seed_is_gone(draw, n):
            assert not {*(numbers := draw())} & {*seen}
            seen.extend(numbers)

        def test_asks_late(seeded, request):
            request.getfixturevalue("draw")

        def test_starts_a_fixture_that_outlasts_the_modules(seeded_for_good):
            pass
        """,
        test_c="""
        from conftest import seed_all

        def test_still_seeded(seeded_for_good, draw):
            first = draw()
            seed_all(8)
            assert first == draw()
        """,
    )
    assert "10 passed, 1 rerun" in run(tmp_path, "--compiler-isolate", fork=False)


WARM = """
    import unittest
    import pytest, torch
    from compiler_testing import CompilerTestCase, record_compiles

    def fn(x):
        return x.sin()

    def compiles(size=3):
        with record_compiles() as record:
            torch.compile(fn, backend="eager")(torch.ones(size))
        return len(record.compiles), len(record.recompiles)

    @pytest.fixture(scope="module")
    def warmed():
        compiles()

    @pytest.mark.parametrize("n", range(2))
    class TestEach:
        def test_warm(self, warmed, n):
            assert (compiles(), compiles(4)) == ((0, 0), (1, 1))

        def test_cold_without_the_fixture(self, n):
            assert compiles() == (1, 0)

        def test_asks_late(self, request, n):
            request.getfixturevalue("warmed")
            assert compiles() == (0, 0)

    @pytest.mark.usefixtures("warmed")
    class Ours(CompilerTestCase):
        def test(self):
            assert compiles() == (0, 0)

    class Plain(unittest.TestCase):
        setUpClass = classmethod(lambda cls: compiles(5))

        def test_1(self):
            assert (compiles(5), compiles(6)) == ((0, 0), (1, 1))

        test_2 = test_1
"""


@pytest.mark.parametrize("options", [[], ["--randomly-seed", "1"]])
def test_code_of_a_wider_fixture_is_warm_for_its_tests_only(tmp_path, options):
    write(tmp_path, test_a=WARM, test_b=WARM)
    output = run(tmp_path, "--compiler-isolate", *options, shuffle=bool(options))
    assert "18 passed" in output and summary(output) == []


def test_importing_dynamo_is_on_no_tests_clock(tmp_path):
    source = """
        import sys
        from compiler_testing import CompilerTestCase
        assert "torch._dynamo" not in sys.modules

        class T(CompilerTestCase):
            def test(self):
                pass
    """
    conftest = """
        import sys

        def pytest_runtestloop():
            assert "torch._dynamo" in sys.modules and "torch._inductor.codecache" in sys.modules
    """
    write(tmp_path, test_it=source, conftest=conftest)
    assert "1 passed" in run(tmp_path, fork=False)


def test_wider_fixture_that_is_set_up_inside_a_test_keeps_its_seed_files_and_settings(tmp_path):
    source = """
        import pathlib
        import pytest, torch
        from torch._inductor.runtime.cache_dir_utils import cache_dir

        @pytest.fixture(scope="module")
        def late():
            torch.manual_seed(7)
            torch.set_default_dtype(torch.float64)
            (package := pathlib.Path(cache_dir(), "a test's model.pt2")).touch()
            yield package
            package.unlink()
            torch.set_default_dtype(torch.float32)

        @pytest.mark.parametrize("n", range(2))
        def test_asks_late(request, n):
            assert request.getfixturevalue("late").exists()
            assert torch.get_default_dtype() == torch.float64
            assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(7))
    """
    write(tmp_path, test_it=source, test_later="import torch\ndef test(): assert torch.initial_seed() != 7")
    output = run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail")
    assert "3 passed" in output
    assert summary(output) == []


def test_config_that_an_async_test_leaves_in_a_task_which_outlives_it(tmp_path):
    pytest.importorskip("anyio")
    source = """
        import pytest, torch._dynamo

        pytestmark = pytest.mark.anyio

        @pytest.fixture(scope="module")
        def anyio_backend():
            return "asyncio"

        @pytest.fixture(scope="module", autouse=True)
        async def server(anyio_backend):
            yield

        async def test_leaks():
            torch._dynamo.config.verbose = True

        async def test_tidy(monkeypatch):
            monkeypatch.setattr(torch._dynamo.config, "verbose", True)

        async def test_next():
            assert not torch._dynamo.config.verbose
    """
    write(tmp_path, test_it=source)
    assert summary(run(tmp_path, "--compiler-isolate")) == [
        "torch._dynamo.config.verbose",
        "    test_it.py::test_leaks: False -> True",
    ]
