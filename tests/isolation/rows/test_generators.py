"""With the plugin or ``seed = None``, a generator behaves as it would in a new process."""

import random

import pytest

from compiler_testing._base import twister
from tests.helpers import script


def words_after(seed, draws=0):
    twister = random.Random(seed)
    fresh = twister.getstate()[1]
    for _ in range(draws):
        twister.random()
    return fresh, twister.getstate()[1]


@pytest.mark.parametrize("seed", [0, 1234, -1, 2**64 + 1, 2**500, 0.5, "a name", b"x" * 200])
@pytest.mark.parametrize("draws", [0, 1, 5000])
def test_chosen_seed_is_told_from_the_systems(seed, draws):
    assert not any(map(twister.is_unseeded, words_after(seed, draws)))
    assert all(map(twister.is_unseeded, words_after(None, draws)))


SUITE = """
    import random, unittest
    import numpy, torch
    from compiler_testing import CompilerTestCase, isolated

    SEEDERS = {"torch": torch.manual_seed, "random": random.seed, "numpy": lambda n: numpy.random.seed(n % 2**32)}

    def draw():
        return {"torch": torch.rand(2).tolist(), "random": random.random(), "numpy": numpy.random.rand()}

    def repeating(set_up_class=int, test=draw, seed=None):
        '''The generators that give three tests the same numbers, although each test seeds them all.'''
        draws = []

        def body(self):
            draws.append(test())
            for seeder in SEEDERS.values():
                seeder(5)

        members = dict.fromkeys(("test_1", "test_2", "test_3"), body)
        cls = type("T", (CompilerTestCase,), members | {"seed": seed, "setUpClass": staticmethod(set_up_class)})
        assert unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(unittest.TestResult()).wasSuccessful()
        counts = {name: len({str(numbers[name]) for numbers in draws}) for name in SEEDERS}
        assert set(counts.values()) <= {1, 3}, counts
        return [name for name, count in counts.items() if count == 1]

    draw()  # at import, which seeds nothing
    assert repeating() == repeating(draw) == []
    assert repeating(test=isolated()(draw)) == []
    assert repeating(seed=3) == list(SEEDERS)
    for name, seeder in SEEDERS.items():
        for number in (0, 2**63 + 11):
            assert repeating(lambda: (seeder(number), [draw() for _ in range(700)])) == [name], (name, number)
    assert repeating() == []  # no seed has outlived its class

    first, second = isolated()(draw)(), isolated()(draw)()
    assert first == second == draw()

    for seeder in SEEDERS.values():
        seeder(1)
    expected = isolated()(draw)()
    seen = []
    assert repeating(test=lambda: seen.append(draw()) or seen[-1]) == list(SEEDERS) and seen[0] == expected
"""


@pytest.mark.spawns
def test_seed_none(tmp_path):
    assert "Running" not in script(tmp_path, SUITE)


@pytest.mark.spawns
def test_seed_from_before_the_package_was_imported(tmp_path):
    source = """
        import random
        random.seed(0)
        random.random()
        from compiler_testing._base import twister
        assert not twister.is_unseeded(random.getstate()[1])
        random.seed()
        print(twister.is_unseeded(random.getstate()[1]))
    """
    assert script(tmp_path, source) == "True\n"


@pytest.mark.spawns
def test_numpy_that_does_not_hand_out_its_bit_generator(tmp_path):
    source = """
        import numpy
        from compiler_testing import CompilerTestCase, isolated
        del numpy.random.get_bit_generator, numpy.random.set_bit_generator

        with isolated():
            first = numpy.random.rand()
        assert numpy.random.rand() == first
        print("isolated")
        T = type("T", (CompilerTestCase,), {"seed": None, "test": lambda self: numpy.random.rand() and None})
        assert all(T("test").run().wasSuccessful() for _ in range(2))
    """
    before, _, after = script(tmp_path, source).partition("isolated\n")
    assert (before + after).count("each test gets the same numbers from it") == 1
