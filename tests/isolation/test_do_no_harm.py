"""What healthy suites really do."""

import logging
import os
import sys
import types
from unittest import mock

import freezegun
import pytest
import torch
from pyfakefs import fake_filesystem_unittest

from compiler_testing import CompilerTestCase, DynamoResetMixin
from tests.helpers import messages, problems, python, run_classes, script, write


def compile_something(backend="eager"):
    torch.compile(lambda x: x * 2, backend=backend)(torch.ones(1))


@pytest.mark.parametrize(
    "target",
    [
        *("torch.cuda", "torch.mps", "torch.xpu", "torch.accelerator", "torch.version", "torch.backends", "torch.nn"),
        *("torch.cuda.is_available", "torch.cuda.is_initialized", "torch.cuda.device_count", "torch.manual_seed"),
        *("torch.cuda.manual_seed_all", "torch.get_default_dtype", "torch.is_grad_enabled", "torch.inference_mode"),
        *("torch._dynamo.reset", "torch._dynamo", "torch._inductor", "torch.compile", "torch.compiler", "torch.jit"),
        *(
            "torch._logging",
            "torch.distributions",
            "torch.is_anomaly_enabled",
            "torch.default_generator",
            "torch.Tensor",
        ),
        *("random.seed", "random.getstate", "numpy.random", "numpy.random.get_state", "signal.signal", "time.time"),
        *("os.getpid", "os.access", "os.stat", "os.makedirs", "os.path.exists", "shutil.rmtree", "builtins.open"),
    ],
)
def test_mock_for_a_whole_class_is_not_called(target, tmp_path, monkeypatch, caplog):
    write(tmp_path, ct_imported="")
    monkeypatch.syspath_prepend(tmp_path)
    calls = []

    class T(CompilerTestCase):
        on_leak = "fail"

        @classmethod
        def setUpClass(cls):
            cls.mock = cls._exit_stack.enter_context(mock.patch(target))

        def test_1(self):
            __import__("ct_imported")
            del sys.modules["ct_imported"]
            torch.random.default_generator.manual_seed(3)
            calls.extend(self.mock.mock_calls)

        test_2 = test_1

    assert (problems(run_classes(T)), calls, messages(caplog)) == ([], [], [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: mock.patch.dict(sys.modules, numpy=types.ModuleType("numpy")),
        lambda: mock.patch.dict(sys.modules, numpy=None),
        lambda: mock.patch.dict(os.environ, clear=True),
        lambda: mock.patch("os.environ", {}),
        lambda: mock.patch("torch.privateuseone", create=True),
        lambda: freezegun.freeze_time("2100-01-01"),
        fake_filesystem_unittest.Patcher,
    ],
)
@pytest.mark.parametrize("for_class", [False, True])
def test_faked_surroundings(make, for_class, caplog):
    class T(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            if for_class:
                cls._exit_stack.enter_context(make())

        def setUp(self):
            if not for_class:
                (faked := make()).__enter__()
                self.addCleanup(faked.__exit__, None, None, None)

        def test_1(self):
            self.assertTrue(torch.is_warn_always_enabled() is False)
            torch.set_warn_always(True)

        test_2 = test_1

    assert problems(run_classes(T)) == []
    assert [message.partition(":")[0] for message in messages(caplog)] == ["Running test changed warn always"] * 2


@pytest.mark.parametrize("base", [CompilerTestCase, DynamoResetMixin])
@pytest.mark.parametrize("register", ["on_compile_start", "on_compile_end"])
def test_callback_that_raises_fails_one_test(base, register):
    class T(base):
        def test_1(self):
            callback = getattr(torch._dynamo, register)(lambda args: self.fail("in the callback"))
            handler = torch._dynamo.callback_handler
            self.addCleanup((handler.start_callbacks or handler.end_callbacks).remove, callback)
            compile_something()

        def test_2(self):
            compile_something()

    (problem,) = problems(run_classes(T, type("U", (base,), {"test": T.test_2})))
    assert "in the callback" in problem


def test_backend_whose_reset_raises_fails_one_test():
    class Backend:
        def __call__(self, graph, inputs):
            return graph

        def reset(self):
            raise OSError("in the reset")

    tests = {"test_1": lambda self: compile_something(Backend()), "test_2": lambda self: compile_something()}
    (problem,) = problems(run_classes(type("T", (CompilerTestCase,), tests)))
    assert "in the reset" in problem


@pytest.mark.spawns
def test_no_device_driver_is_asked(tmp_path):
    source = """
        import os, unittest, torch, torch._dynamo
        from compiler_testing import CompilerTestCase

        calls = []
        for module in (torch.cuda, torch.xpu, torch.accelerator):
            for name in ("is_available", "device_count"):
                setattr(module, name, lambda real=getattr(module, name): calls.append(real) or real())
        assert type("T", (CompilerTestCase,), {"test": lambda self: torch.ones(1).sum() and None})("test").run()
        if not (child := os.fork()):
            os._exit(torch.cuda._is_in_bad_fork())
        print(calls, os.waitpid(child, 0)[1])
    """
    assert "[] 0" in script(tmp_path, source).splitlines()


@pytest.mark.parametrize(
    "silence, shown",
    [
        (lambda log: setattr(log, "disabled", True), True),
        (lambda log: logging.disable(), True),
        (lambda log: logging.root.setLevel(logging.ERROR), True),
        (lambda log: setattr(logging.root, "handlers", [logging.NullHandler()]), True),
        (lambda log: log.setLevel(logging.ERROR), False),  # this one is meant for us
        (lambda log: None, False),  # the handler has it
    ],
)
def test_leak_is_named_when_logging_is_off(silence, shown, capfd, monkeypatch):
    log, level = logging.getLogger("compiler_testing"), logging.root.level
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    silence(log)
    try:
        run_classes(type("T", (CompilerTestCase,), {"test": lambda self: torch.set_warn_always(True)}))
    finally:
        log.disabled = False
        for undo, value in ((logging.disable, 0), (log.setLevel, 0), (logging.root.setLevel, level)):
            undo(value)
    assert capfd.readouterr().err.count("Running test changed warn always") == shown


@pytest.mark.spawns
def test_leak_is_named_once_when_output_is_buffered(tmp_path):
    source = """
        import torch
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            @classmethod
            def setUpClass(cls):
                torch.set_warn_always(True)

            def test(self):
                torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)
    output = python("-m", "unittest", "-b", cwd=tmp_path, fork=True)
    assert output.count("Running test changed grad mode") == output.count("Running class changed warn always") == 1


@pytest.mark.spawns
def test_clearing_the_environment_does_not_end_fail_mode(tmp_path):
    source = """
        import os, torch, unittest
        from compiler_testing import CompilerTestCase
        os.environ.clear()
        T = type("T", (CompilerTestCase,), {"test": lambda self: torch.set_warn_always(True)})
        unittest.main()
    """
    assert "leaked state" in script(tmp_path, source, status=1, COMPILER_TESTING_ON_LEAK="fail")
