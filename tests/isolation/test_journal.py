"""Whose change a change is, on a table of plain values."""

import random
import threading

import pytest

from compiler_testing._base.values import refill
from compiler_testing.isolation import journal
from compiler_testing.isolation.journal import SURROUNDINGS, Owner
from compiler_testing.isolation.names import named
from compiler_testing.isolation.restoring import Teardown, culprits, restore
from compiler_testing.isolation.row import Row
from compiler_testing.isolation.table import Table


class State:
    def __init__(self):
        self.entries = {}
        row = Row("entries", self.entries.copy, lambda wanted: refill(self.entries, wanted), keyed=True)
        self.table = Table([row])

    def begin(self, owner=None):
        return journal.begin(owner or Owner("test"), [self.table])

    def undo(self, turn, kept=()):
        """End a turn as a scope does, and give its leaks."""
        owner = turn.owner.root
        turn.end()
        restored = restore(turn, owner, turn.read(), named(kept))
        turn.journal.pass_on(owner)
        return {leak.name: (leak.before, leak.after) for leak in restored.leaks}


@pytest.fixture
def state():
    made = State()
    made.entries.update(a=0, b=0)
    return made


def test_owners_changes_are_undone(state):
    turn = state.begin()
    state.entries["a"] = 1
    assert state.undo(turn) == {"a": (0, 1)}
    assert state.entries == {"a": 0, "b": 0}


def test_change_in_a_later_turn_is_not_the_earlier_owners(state):
    turn = state.begin()
    with journal.begin(SURROUNDINGS):
        state.entries["a"] = 1
    assert state.undo(turn) == {}
    assert state.entries["a"] == 1


def test_change_that_was_overwritten_is_left(state):
    turn = state.begin()
    state.entries["a"] = 1
    with journal.begin(SURROUNDINGS):
        state.entries["a"] = 2
    assert state.undo(turn) == {}
    assert state.entries["a"] == 2


def test_change_that_others_set_aside_and_put_back_is_still_the_owners(state):
    turn = state.begin()
    state.entries["a"] = 1
    for value in (2, 1):
        with journal.begin(SURROUNDINGS):
            state.entries["a"] = value
    assert state.undo(turn) == {"a": (0, 1)}


def test_entry_that_comes_back_takes_its_old_place(state):
    turn = state.begin()
    del state.entries["a"]
    state.undo(turn)
    assert list(state.entries) == ["a", "b"]


def test_what_an_inner_owner_keeps_becomes_the_outer_ones(state):
    outer, inner = state.begin(), state.begin()
    state.entries.update(a=1, b=1)
    assert state.undo(inner, kept=("a",)) == {"b": (0, 1)}
    assert state.undo(outer) == {"a": (0, 1)}


def test_outer_owner_holds_nothing_of_what_was_undone(state):
    outer, inner = state.begin(), state.begin()
    state.entries["a"] = 1
    state.undo(inner)
    assert outer.owner.entries == []
    assert state.undo(outer) == {}


def test_turns_may_end_in_any_order(state):
    first = state.begin()
    state.entries["a"] = 1
    second = state.begin()
    state.entries["b"] = 1
    first.end()
    assert restore(first, first.owner, first.read()).leaks[0].name == "a"
    assert state.undo(second) == {"b": (0, 1)}


def test_each_thread_has_a_journal_of_its_own(state):
    def work():
        turn = state.begin()
        state.entries["b"] = 1
        found.update(state.undo(turn))

    found, turn = {}, state.begin()
    state.entries["a"] = 1
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert found == {"b": (0, 1)}
    assert state.undo(turn) == {"a": (0, 1)}


@pytest.mark.parametrize(
    "steps, culprit",
    [
        ([("set-up", 1)], "fixture"),
        ([("set-up", 1), ("test", 2)], None),
        ([("set-up", 1), ("test", 2), ("teardown", 1)], "fixture"),
        ([("teardown", 1)], "fixture"),
        ([("test", 2), ("teardown", 1)], None),
        ([("set-up", 1), ("test", 2), ("teardown", 3)], "fixture"),
    ],
)
def test_culprit_among_a_test_and_its_fixture(state, steps, culprit):
    test = Owner("test")
    owners = {"test": test, "set-up": Owner("fixture", parent=test), "teardown": Teardown("fixture", parent=test)}
    with state.begin(test) as turn:
        for step, value in steps:
            turn.hand_to(owners[step])
            state.entries["a"] = value
    assert getattr(culprits(test, turn.read()).get("a"), "name", None) == culprit


@pytest.mark.parametrize("seed", range(30))
def test_nested_owners_each_get_back_what_they_found(state, seed):
    rng = random.Random(seed)

    def run(depth):
        before, turn = dict(state.entries), state.begin()
        for _ in range(rng.randrange(6)):
            if depth and rng.random() < 0.4:
                run(depth - 1)
            elif rng.random() < 0.2:
                state.entries.pop(rng.choice("abc"), None)
            else:
                state.entries[rng.choice("abc")] = rng.randrange(3)
        changed = {key for key in "abc" if before.get(key) != state.entries.get(key)}
        assert state.undo(turn).keys() == changed
        assert state.entries == before

    run(3)
