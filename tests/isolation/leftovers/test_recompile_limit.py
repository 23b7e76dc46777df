import contextlib

import pytest
import torch

from compiler_testing import isolated, record_compiles
from tests.helpers import messages, names


def double(x):
    return x * 2


def sweep(cases, **options):
    compiled = torch.compile(double, backend="eager", dynamic=False, **options)
    for size in range(2, 2 + cases):
        compiled(torch.ones(size))


def test_hit_is_named_with_its_function(caplog):
    with isolated() as scope:
        sweep(12)
    assert names(scope) == ["recompile limit"]
    assert messages(caplog)[0].startswith("Running test hit the recompile limit: ")
    assert f"later calls ran eagerly: double at {__file__}" in messages(caplog)[0]


def test_hit_fails_with_its_own_advice():
    with pytest.raises(AssertionError, match="Put each case in isolated"), isolated("fail"):
        sweep(9)


def test_using_the_limit_up_is_no_hit():
    with isolated() as scope:
        sweep(8)
    assert scope.leaks == []


def test_hit_that_the_test_sees_for_itself_is_not_named():
    with isolated() as raising, contextlib.suppress(torch._dynamo.exc.FailOnRecompileLimitHit):
        sweep(9, fullgraph=True)
    with isolated() as recorded, record_compiles() as record:
        sweep(9)
    assert record.fallbacks
    assert raising.leaks + recorded.leaks == []


def test_hit_can_be_allowed():
    with isolated("fail", allowed_leaks="recompile limit") as scope:
        sweep(9)
    assert scope.leaks == []
