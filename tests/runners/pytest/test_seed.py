"""The run's seed under the plugin."""

import json
import re

import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run

pytestmark = pytest.mark.spawns

CONFTEST = """
    import json, os, random, numpy, pytest, torch

    def note(name):
        with open("drawn", "a") as file:
            print(json.dumps([name, torch.rand(()).item(), random.random(), numpy.random.rand()]), file=file)

    @pytest.fixture(scope="session")
    def late():
        note("late")

    @pytest.fixture(scope="module")
    def wide():
        note("wide")
"""
TESTS = """
    import os, pytest
    from conftest import note

    note(__name__)

    @pytest.mark.parametrize("n", range(3))
    def test(request, wide, n):
        request.getfixturevalue("late")
        note(f"test {n}")
        assert not os.getenv("FAIL")
"""


@pytest.fixture
def draw(tmp_path):
    write(tmp_path, conftest=CONFTEST, test_it=TESTS, test_first="from conftest import note\nnote('first')")

    def draw(*options, **how):
        draw.output = run(tmp_path, "--compiler-isolate", *options, **how)
        lines = (tmp_path / "drawn").read_text().splitlines()
        (tmp_path / "drawn").unlink()
        return {tuple(json.loads(line)) for line in lines}

    return draw


def test_same_seed_gives_the_same_numbers_alone_and_on_any_worker(draw):
    whole = draw("--compiler-seed=5")
    assert "seed" not in draw.output
    assert len({number for _, *numbers in whole for number in numbers}) == 3 * 7
    assert draw("--compiler-seed=5", "test_it.py::test[2]") < whole
    assert draw("--compiler-seed=5", "-n2") == whole
    assert draw("--compiler-own-process", COMPILER_TESTING_SEED=5) == whole
    assert draw("--compiler-seed=6").isdisjoint(whole)


@pytest.mark.parametrize("options, shuffle", [(["-n2"], False), ([], True)])
def test_failure_gives_the_seed_that_replays_it(draw, options, shuffle):
    failing = draw("--tb=no", *options, status=1, shuffle=shuffle, FAIL=1)
    (switch,) = re.findall(r"pass (--compiler-seed=.*)", draw.output)
    assert draw(switch, shuffle=shuffle) == failing
    assert draw(shuffle=shuffle).isdisjoint(failing)
