"""Ctrl-C at each line of the package leaves nothing half open."""

import collections
import contextlib
import importlib
import os
import signal
import sys
import unittest

import pytest
import torch

import compiler_testing
from compiler_testing import Cache, CompilerTestCase, NpuGuardPolicy, Setting, isolated
from compiler_testing.lifecycle import bracket, scopes
from compiler_testing.state import scope, watch
from compiler_testing.state.inductor import folder

PACKAGE = os.path.dirname(compiler_testing.__file__)
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def everything():
    return [
        *map(list, (scope._open, watch._watches, folder._in_use, bracket._brackets, bracket.open_classes)),
        dict(scopes._pending),
        compiler_testing.get_installed_guard_filter(),
        importlib._bootstrap._load_unlocked,
        torch._dynamo.guards.CheckFunctionManager.__init__,
        signal.getsignal(signal.SIGINT),
        dict(os.environ),
        torch._dynamo.config.log_compilation_metrics,
        torch.is_grad_enabled(),
        torch.is_warn_always_enabled(),
        torch.initial_seed(),
    ]


def leak(_=None):
    torch.set_grad_enabled(False)
    torch._C._set_warnAlways(True)


def run_a_test():
    members = {"test": leak, "guard_policy": NpuGuardPolicy(), "on_leak": "ignore"}
    type("T", (CompilerTestCase,), members)("test").run(unittest.TestResult())


def run_a_block():
    with isolated("ignore"):
        leak()


def trace(run, at_line, only=None):
    def tracer(frame, event, _):
        if not (frame.f_code is only if only else frame.f_code.co_filename.startswith(PACKAGE)):
            return None
        if event == "line":
            at_line((frame.f_code, frame.f_lineno))
        return tracer

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        run()
    finally:
        sys.settrace(earlier)


@pytest.mark.parametrize("run", [run_a_test, run_a_block])
def test_signal_at_any_line(run, monkeypatch):
    monkeypatch.setattr(watch, "_pin_open_contexts", lambda: None)  # it is slow, and changes no state
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    lines, left_open = [], []
    for _ in range(2):
        lines.clear()
        with isolated("ignore"):
            trace(run, lines.append)
    for line, count in collections.Counter(lines).items():
        for visit in {1, count}:
            visits = []

            def interrupt(here, line=line, visit=visit, visits=visits):
                if here == line:
                    visits.append(here)
                    if len(visits) == visit:
                        sys.settrace(None)
                        signal.raise_signal(signal.SIGINT)

            with isolated("ignore"):
                before = everything()
                with contextlib.suppress(KeyboardInterrupt):
                    trace(run, interrupt, only=line[0])
                    assert len(visits) < visit, "the interrupt was swallowed"
                if everything() != before:
                    left_open.append(f"{line[0].co_name}:{line[1]}")
    assert len(set(lines)) > 200
    signal.signal(signal.SIGINT, handler)
    # No context manager in Python can guard the first line of its __exit__, where the next scope out takes over.
    assert [place for place in left_open if not place.startswith("__exit__")] == []
    assert len(left_open) <= 1


@pytest.mark.parametrize("step", ["get", "set", "clear"])
@pytest.mark.parametrize("nth", [1, 2])
def test_exception_that_is_no_error_from_own_state(step, nth):
    """As pytest-timeout raises from its alarm."""
    calls, value = [], [0]

    def maybe_interrupted(name, result=None):
        calls.append(name)
        if name == step and calls.count(name) == nth:
            raise KeyboardInterrupt
        return result

    setting = Setting(
        "s", lambda: maybe_interrupted("get", value[0]), lambda v: maybe_interrupted("set") or value.insert(0, v)
    )
    before = everything()
    with (
        contextlib.suppress(KeyboardInterrupt),
        isolated("ignore", [setting, Cache("c", lambda: maybe_interrupted("clear"))]),
    ):
        leak()
        value[0] = 1
    assert (everything(), value[0]) == (before, 0)
