import random

import pytest

from compiler_testing.state.row import UNSET, Change, Row
from compiler_testing.state.table import Table

PLAIN, KEYED, FOREIGN = Row("plain", int, None), Row("keyed", dict, None, keyed=True), Row("foreign", int, None)
table = Table([PLAIN, KEYED])


def test_diff_lists_each_entry_of_a_keyed_row():
    assert table.diff([1, {"a": 1, "b": 1, "c": 1}], [2, {"a": 1, "b": 2, "d": 1}]) == [
        Change(PLAIN, None, 1, 2),
        Change(KEYED, "b", 1, 2),
        Change(KEYED, "c", 1, UNSET),
        Change(KEYED, "d", UNSET, 1),
    ]
    assert table.diff([float("nan"), {}], [float("nan"), {}]) == []


def test_apply_touches_only_what_changed_and_copies():
    snapshot = [1, {"a": 1, "b": 1}]
    changes = [Change(KEYED, "a", 7, UNSET), Change(KEYED, "c", UNSET, 3), Change(FOREIGN, None, 0, 9)]
    assert table.apply(snapshot, changes) == [1, {"b": 1, "c": 3}]
    assert snapshot == [1, {"a": 1, "b": 1}]


def test_revert_leaves_what_has_been_written_since():
    changes = table.diff([1, {"a": 1}], [2, {"a": 2, "b": 2}])
    assert table.revert([3, {"a": 3, "b": 2}], changes) == [3, {"a": 3}]


@pytest.mark.parametrize("seed", range(20))
def test_apply_and_revert_are_inverses_of_diff(seed):
    rng = random.Random(seed)
    before, after = ([rng.randrange(2), {key: rng.randrange(2) for key in rng.sample("abcde", 3)}] for _ in range(2))
    assert table.apply(before, table.diff(before, after)) == after
    assert table.revert(after, table.diff(before, after)) == before
