import asyncio
import functools
import gc
import logging

import pytest
import torch

from compiler_testing import Cache, Leak, Setting, isolated
from tests.helpers import messages


class Box:
    def __init__(self, value):
        self.value = value
        self.setting = Setting("box", lambda: self.value, functools.partial(setattr, self, "value"))


def broken(*args):
    raise OSError("broken")


def test_restores_the_value_at_entry_and_names_the_place(caplog):
    torch.set_default_dtype(torch.float16)
    with isolated() as scope:
        torch.set_default_dtype(torch.float64)
    assert torch.get_default_dtype() == torch.float16
    assert scope.leaks == [Leak("default dtype", torch.float16, torch.float64)]
    (message,) = messages(caplog)
    assert message.startswith("Running test changed default dtype: test_restores_the_value_at_entry")
    assert "python -m compiler_testing leaks" in caplog.text
    assert message.endswith("(torch.float16 -> torch.float64)")
    assert caplog.records[0].levelno == logging.WARNING


def test_fail_raises_after_restoring():
    with pytest.raises(AssertionError, match="grad mode: True -> False"), isolated(on_leak="fail"):
        torch.set_grad_enabled(False)
    assert torch.is_grad_enabled()


def test_fail_does_not_hide_the_blocks_own_error(caplog):
    with pytest.raises(KeyError), isolated(on_leak="fail"):
        torch.set_grad_enabled(False)
        raise KeyError
    assert len(messages(caplog)) == 1


def test_ignore_restores_in_silence(caplog):
    with isolated(on_leak="ignore") as scope:
        torch.set_grad_enabled(False)
    assert (torch.is_grad_enabled(), len(scope.leaks), messages(caplog)) == (True, 1, [])


def test_decorates_functions_and_coroutines(caplog):
    @isolated()
    def function(depth):
        torch.set_grad_enabled(not torch.is_grad_enabled())
        return function(depth - 1) if depth else "done"

    @isolated()
    async def coroutine():
        await asyncio.sleep(0)
        torch.set_grad_enabled(False)

    assert (function(1), asyncio.run(coroutine())) == ("done", None)
    assert torch.is_grad_enabled()
    assert [m.split(" (")[0].rpartition(".")[2] for m in messages(caplog)] == ["function", "function", "coroutine"]


def test_refuses_to_decorate_a_generator():
    def generator():
        yield

    async def stream():
        yield

    for function in (generator, stream):
        with pytest.raises(TypeError, match="Put a with statement around the loop"):
            isolated()(function)


def test_on_leak_follows_the_environment(monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_ON_LEAK", "fail")
    with pytest.raises(AssertionError, match="grad mode"), isolated():
        torch.set_grad_enabled(False)


def test_block_is_given_only_the_leaks():
    with isolated() as scope:
        assert vars(scope) == {"leaks": []}


def test_leak_is_named_after_the_heap_is_frozen():
    with isolated("ignore"):
        mode = torch.inference_mode()
        mode.__enter__()
    del mode
    gc.freeze()
    with isolated("ignore") as scope:
        torch.set_grad_enabled(False)
    assert [leak.name for leak in scope.leaks] == ["grad mode"]


def test_closing_a_scope_closes_those_left_open_inside_it():
    with isolated(on_leak="ignore"):
        isolated(on_leak="ignore").__enter__()
        torch.set_grad_enabled(False)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    "make, change",
    [
        (lambda: [1], lambda value: value.append(2)),
        (lambda: {"a": [1]}, lambda value: value["a"].clear()),
        (lambda: torch.ones(2), lambda value: value.add_(1)),
    ],
)
def test_setting_changed_in_place(make, change):
    box = Box(make())
    with isolated(on_leak="ignore", extra_state=[box.setting]) as scope:
        change(box.value)
    assert repr(box.value) == repr(make()) == repr(scope.leaks[0].before)


@pytest.mark.parametrize(
    "make", [lambda: float("nan"), lambda: torch.tensor([1.0, torch.nan]), lambda: [torch.ones(2)]]
)
def test_equal_setting_is_neither_reported_nor_written(make):
    with isolated(extra_state=[Setting("fresh each time", make, broken)]) as scope:
        pass
    assert scope.leaks == []


def test_replaced_setting_gets_its_own_object_back():
    box = Box(original := [1])
    with isolated(on_leak="ignore", extra_state=[box.setting]):
        box.value = [2]
    assert box.value is original


def test_cache_is_cleared_at_both_ends_without_a_report():
    store = {"stale": 1}
    with isolated(extra_state=[Cache("store", store.clear)]) as scope:
        assert store == {}
        store["new"] = 2
    assert (store, scope.leaks) == ({}, [])


@pytest.mark.parametrize("step", ["getter", "setter", "clear function"])
def test_broken_extra_state_is_named_and_the_rest_restored(step):
    bad, good = Box(0), Box(0)
    row = {
        "getter": Setting("bad", lambda: bad.value and broken(), lambda value: None),
        "setter": Setting("bad", lambda: bad.value, broken),
        "clear function": Cache("bad", lambda: bad.value and broken()),
    }[step]
    with pytest.raises(RuntimeError, match=f"{step} of 'bad' raised OSError"), isolated("ignore", [row, good.setting]):
        bad.value = good.value = 1
        torch.set_grad_enabled(False)
    assert (good.value, torch.is_grad_enabled()) == (0, True)


def test_broken_setter_does_not_hide_the_blocks_own_error(caplog):
    box = Box(0)
    with pytest.raises(KeyError), isolated("ignore", [Setting("bad", lambda: box.value, broken)]):
        box.value = 1
        raise KeyError
    assert "setter of 'bad'" in messages(caplog)[0]


def test_getter_that_is_broken_from_the_start():
    with pytest.raises(RuntimeError, match="getter of 'bad'"), isolated(extra_state=[Setting("bad", broken, print)]):
        pytest.fail("the block must not run")


@pytest.mark.parametrize(
    "make, error, text",
    [
        (lambda: isolated(on_leak="raise"), ValueError, "'raise'; set it to 'warn', 'fail' or 'ignore'"),
        (lambda: isolated(print), TypeError, "with the parentheses"),
        (lambda: isolated()(Box), TypeError, "subclass of CompilerTestCase"),
        (lambda: isolated(extra_state=[print]), TypeError, "wrap it as Setting"),
        (lambda: isolated(extra_state=Cache("c", print)), TypeError, "must be a list"),
        (lambda: Setting("s", 3, print), TypeError, "get must be callable"),
        (lambda: Cache(print, print), TypeError, "takes a name first"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()
