"""The run's seed under unittest."""

import random
import re

import numpy
import pytest
import torch

from compiler_testing import CompilerTestCase
from compiler_testing.report.runner import Runner
from tests.helpers import problems, run_classes

pytestmark = pytest.mark.usefixtures("unseeded")


@pytest.fixture
def unseeded():
    torch.default_generator.seed()
    random.seed()
    numpy.random.set_bit_generator(numpy.random.MT19937())


def draw():
    return torch.rand(()).item(), random.random(), numpy.random.rand()


def run(*names, then=lambda: None):
    """Run some tests as a new run would, and give the numbers of each and of their class."""
    drawn = {}

    def test(self):
        drawn[self._testMethodName] = draw()
        then()

    members = {"seed": None, "setUpClass": classmethod(lambda _: drawn.update({"class": draw()}))}
    hand_back = Runner().take_over()
    result = run_classes(type("T", (CompilerTestCase,), members | dict.fromkeys(names, test)))
    hand_back()
    return drawn, problems(result)


def differ_everywhere(a, b):
    return all(x != y for x, y in zip(a, b, strict=True))


def test_numbers_follow_from_the_seed_and_the_id_alone(monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_SEED", "7")
    both, _ = run("test_a", "test_b")
    alone, _ = run("test_b")
    assert alone == {"class": both["class"], "test_b": both["test_b"]}
    assert differ_everywhere(both["test_a"], both["test_b"])
    monkeypatch.setenv("COMPILER_TESTING_SEED", "8")
    assert differ_everywhere(run("test_b")[0]["test_b"], both["test_b"])


def test_each_run_has_a_new_seed():
    assert differ_everywhere(run("test_a")[0]["test_a"], run("test_a")[0]["test_a"])


@pytest.mark.skipif(not hasattr(Exception, "add_note"), reason="the note is logged")
def test_failure_gives_the_seed_that_replays_it(monkeypatch):
    drawn, (problem,) = run("test_a", then=lambda: 1 / 0)
    monkeypatch.setenv("COMPILER_TESTING_SEED", re.search(r"COMPILER_TESTING_SEED=(\d+)", problem)[1])
    assert run("test_a")[0] == drawn


def test_failure_of_a_seeded_class_gives_none():
    (problem,) = problems(run_classes(type("T", (CompilerTestCase,), {"test": lambda _: 1 / 0})))
    assert "SEED" not in problem


def test_seed_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_SEED", "abc")
    assert "$COMPILER_TESTING_SEED is 'abc'; set it to a whole number" in run("test_a")[1][0]
