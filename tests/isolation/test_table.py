import random

import pytest

from compiler_testing.isolation.row import UNSET, Change, Row
from compiler_testing.isolation.table import Table, apply, diff

PLAIN, KEYED, OTHER = Row("plain", int, None), Row("keyed", dict, None, keyed=True), Row("other", int, None)


def test_diff_lists_each_entry_of_a_keyed_row():
    assert diff({PLAIN: 1, KEYED: {"a": 1, "b": 1, "c": 1}}, {PLAIN: 2, KEYED: {"a": 1, "b": 2, "d": 1}}) == [
        Change(PLAIN, None, 1, 2),
        Change(KEYED, "b", 1, 2),
        Change(KEYED, "c", 1, UNSET),
        Change(KEYED, "d", UNSET, 1),
    ]


def test_nan_is_no_change():
    assert diff({PLAIN: float("nan")}, {PLAIN: float("nan")}) == []


def test_row_that_only_one_side_has_is_no_change():
    assert diff({PLAIN: 1}, {OTHER: 2}) == []


def test_apply_touches_only_what_changed_and_copies():
    snapshot = {PLAIN: 1, KEYED: {"a": 1, "b": 1}}
    changes = [Change(KEYED, "a", 7, UNSET), Change(KEYED, "c", UNSET, 3)]
    assert apply(snapshot, changes) == {PLAIN: 1, KEYED: {"b": 1, "c": 3}}
    assert snapshot == {PLAIN: 1, KEYED: {"a": 1, "b": 1}}


@pytest.mark.parametrize("seed", range(20))
def test_apply_is_the_inverse_of_diff(seed):
    rng = random.Random(seed)
    before, after = (
        {PLAIN: rng.randrange(2), KEYED: {key: rng.randrange(2) for key in rng.sample("abcde", 3)}} for _ in range(2)
    )
    assert apply(before, diff(before, after)) == after


def test_reading_is_the_same_object_until_something_changes():
    box = [1]
    table = Table([Row("box", lambda: box[0], None)])
    first = table.read()
    assert table.read() is first
    box[0] = 2
    assert list(table.read().values()) == [2]
