import torch

from compiler_testing import audit_guard_filter


def shift(x, a, b, label, same):
    return x * a + b + same if label else -x


def drop_numbers(entries):
    return [entry.name not in ("a", "b", "label", "same") for entry in entries]


def audit(*arguments):
    calls = [lambda f, more=more: f(torch.ones(2), *more) for more in arguments]
    return audit_guard_filter(shift, calls, drop_numbers, dynamic=False)


def test_lists_each_guard_that_would_have_failed_even_behind_another():
    found = audit((2, 3, "x", 0), (4, 5, "x", 0))
    assert sorted(guard.name for guard in found.violated) == ["a", "b"]
    assert f"would have failed:\n  {found.violated[0]}" in str(found)


def test_guard_is_listed_although_the_result_was_right():
    found = audit((2, 3, "x", 0), (2, 3, "y", 0))
    assert (found.safe, [guard.name for guard in found.violated]) == (True, ["label"])


def test_guard_that_only_a_further_compile_has():
    calls = [lambda f, more=more: f(torch.ones(2), *more) for more in [(2, 3, "", 0), (2, 3, "x", 0), (4, 3, "x", 0)]]
    found = audit_guard_filter(shift, calls, drop_numbers, dynamic=False)
    assert [guard.name for guard in found.violated] == ["label", "a"]


def test_none_is_listed_if_all_hold():
    assert audit((2, 3, "x", 0), (2, 3, "x", 0)).violated == []
