import random

import pytest

from compiler_testing.cli.minimise import minimise


def searching(reproduces, tried):
    def first(subsets):
        return next((subset for subset in subsets if tried.append(subset) or reproduces(set(subset))), None)

    return first


@pytest.mark.parametrize("seed", range(200))
def test_answer_reproduces_and_no_single_test_can_be_dropped(seed):
    rng = random.Random(seed)
    tests = list(range(rng.randint(1, 60)))

    def some(most):
        return set(rng.sample(tests, rng.randint(1, min(most, len(tests)))))

    causes, pool, cleaner, undoer = [some(4) for _ in range(rng.randint(1, 3))], some(20), *rng.choices(tests, k=2)
    budget = rng.randint(1, len(pool))
    reproduces = [
        lambda chosen: any(cause <= chosen for cause in causes),
        lambda chosen: len(chosen & pool) >= budget,
        # Not monotonic: one test repairs the damage, unless another undoes the repair.
        lambda chosen: causes[0] <= chosen and (cleaner not in chosen or undoer in chosen),
    ][seed % 3]

    answer = minimise(tests, searching(reproduces, []))
    assert answer == sorted(answer) and reproduces(set(answer))
    assert not any(reproduces(set(answer) - {test}) for test in answer)


def test_one_culprit_takes_a_logarithmic_number_of_trials():
    tried = []
    assert minimise(range(2048), searching(lambda chosen: 2047 in chosen, tried)) == [2047]
    assert len(tried) == 22
