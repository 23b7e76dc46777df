"""Ctrl-C, or a timeout that raises, leaves nothing open."""

import contextlib
import importlib
import os
import unittest

import pytest
import torch

import compiler_testing
from compiler_testing import Cache, CompilerTestCase, NpuGuardPolicy, Setting, isolated
from compiler_testing.isolation import journal, scope
from compiler_testing.runners.lifecycle import bracket, classes, scopes


def everything():
    return [
        *map(list, (scope.open_scopes(), journal.running_turns(), bracket._brackets, classes.open_classes)),
        list(scopes._scopes),
        compiler_testing.get_installed_guard_filter(),
        importlib._bootstrap._load_unlocked,
        torch._dynamo.guards.CheckFunctionManager.__init__,
        dict(os.environ),
        torch._dynamo.config.log_compilation_metrics,
        torch.is_grad_enabled(),
        torch.is_warn_always_enabled(),
    ]


def leak():
    torch.set_grad_enabled(False)
    torch.set_warn_always(True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, pytest.fail.Exception])
@pytest.mark.parametrize("where", ["setUpClass", "setUp", "test", "tearDown"])
def test_in_the_users_code(where, error):
    def interrupted(_):
        leak()
        raise error

    members = {"test": lambda self: None, "guard_policy": NpuGuardPolicy(), "on_leak": "ignore"}
    members[where] = classmethod(interrupted) if where == "setUpClass" else interrupted
    before = everything()
    with contextlib.suppress(error):
        unittest.TestSuite([type("T", (CompilerTestCase,), members)("test")]).run(unittest.TestResult())
    assert everything() == before


@pytest.mark.parametrize("step, nth", [("get", 1), ("get", 2), ("set", 1), ("clear", 1), ("clear", 2)])
def test_in_a_function_of_extra_state(step, nth):
    calls, value = [], [0]

    def call(name):
        calls.append(name)
        if name == step and calls.count(name) == nth:
            raise KeyboardInterrupt
        return value[0]

    state = [Setting("s", lambda: call("get"), lambda _: call("set")), Cache("c", lambda: call("clear"))]
    before = everything()
    with pytest.raises(KeyboardInterrupt), isolated("ignore", state):
        leak()
        value[0] = 1
    assert everything() == before
