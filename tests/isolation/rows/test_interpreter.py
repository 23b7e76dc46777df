import contextlib
import io
import logging
import logging.config
import multiprocessing
import os
import signal
import sys
import warnings
from unittest import mock

import pytest
import torch

from compiler_testing import isolated
from tests.helpers import messages, names, script, write


def test_path_keeps_what_an_import_added_and_loses_what_the_test_did(tmp_path):
    write(tmp_path, extends_path="import sys; sys.path.insert(0, 'from_import')")
    before = list(sys.path)
    with isolated("ignore") as scope:
        sys.path.insert(0, str(tmp_path))
        sys.path.remove(before[-1])
        __import__("extends_path")
    assert sys.path.pop(0) == "from_import"
    assert sys.path == before
    assert names(scope) == ["sys.path"]


@pytest.mark.parametrize(
    "change", [sys.path.reverse, lambda: sys.path.insert(0, sys.path[-1]), lambda: setattr(sys, "path", ["a"])]
)
def test_order_of_the_path_is_restored(change):
    before = list(sys.path)
    with isolated("ignore") as scope:
        change()
    assert (sys.path, names(scope)) == (before, ["sys.path"])


def test_report_shows_only_the_new_entry_of_the_path(caplog):
    with isolated():
        sys.path.insert(1, "examples")
    assert messages(caplog)[0].endswith("([..., ...] -> [..., 'examples', ...])")


def test_warning_that_a_leaked_filter_suppressed_comes_again():
    def warn():
        warnings.warn("careful", UserWarning, stacklevel=1)

    with pytest.warns(UserWarning, match="careful") as caught:
        with isolated("ignore"):
            warnings.simplefilter("ignore")
            warn()
        warn()
    assert len(caught) == 1


def test_warnings_can_be_captured_again():
    for _ in range(2):
        with isolated("ignore") as scope:
            logging.captureWarnings(True)
        assert names(scope) == ["warnings.showwarning"]


def test_loggers_that_a_config_has_disabled_work_again():
    logger = logging.getLogger("made_earlier")
    with isolated("ignore") as scope:
        logging.config.dictConfig({"version": 1})
        assert logger.disabled
    assert not logger.disabled
    assert "logging.getLogger('made_earlier').disabled" in names(scope)


def test_logger_that_takes_the_place_of_a_placeholder_is_watched():
    logging.getLogger("parent.child")
    with isolated("ignore") as scope:
        logging.getLogger("parent").setLevel(logging.ERROR)
    assert names(scope) == ["logging.getLogger('parent').level"]


def test_basic_config_works_in_each_test(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    for level in (logging.INFO, logging.ERROR):
        with isolated("ignore") as scope:
            logging.basicConfig(level=level)
            assert logging.root.level == level
        assert names(scope) == ["logging.getLogger('root').level"]


def test_method_that_a_process_has_fixed_is_freed_in_silence():
    multiprocessing.set_start_method(None, force=True)
    with isolated() as scope:
        multiprocessing.get_start_method()
    assert (scope.leaks, multiprocessing.get_start_method(allow_none=True)) == ([], None)


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, print])
def test_interrupts_work_again(handler):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with isolated("ignore") as scope:
        signal.signal(signal.SIGINT, handler)
    assert (signal.getsignal(signal.SIGINT), names(scope)) == (signal.default_int_handler, ["handler of SIGINT"])


def test_stream_of_the_runner_comes_back(capsys):
    with isolated("ignore") as scope:
        sys.stdout = io.StringIO()
    print("seen")
    assert (capsys.readouterr().out, names(scope)) == ("seen\n", ["sys.stdout"])


def test_tidy_code_is_silent(monkeypatch):
    with isolated() as scope, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(mock.patch("sys.argv", ["train.py"]))
        stack.enter_context(mock.patch("os.environ", {}))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(monkeypatch.context()).syspath_prepend("examples")
        warnings.simplefilter("error")
        logging.getLogger("brand.new")
    assert scope.leaks == []


def test_variables_are_isolated_in_a_copy_that_the_surroundings_have_put_in_place(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with isolated("ignore") as scope:
        os.environ["MYLIB_MODE"] = "fast"
    assert ("MYLIB_MODE" in os.environ, names(scope)) == (False, ["object behind os.environ"])


def test_arguments_may_be_secrets(caplog):
    with isolated():
        sys.argv = ["hunter2-of-the-north"]
    assert "hunter2" not in caplog.text
    assert "sys.argv" in caplog.text


def test_limit_that_inductor_raises_stays_in_silence():
    sys.setrecursionlimit(1500)
    with isolated() as scope:
        torch.compile(lambda x: x.view(1, -1))(torch.ones(2))
    assert scope.leaks == []
    assert sys.getrecursionlimit() > 1500


@pytest.mark.spawns
def test_modules_that_torch_has_imported_come_back(tmp_path):
    source = """
        import sys, torch
        from unittest import mock
        from compiler_testing import isolated

        def run():
            return torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.zeros(2))

        with isolated("ignore") as scope, mock.patch.dict(sys.modules):
            run()
            imported = {name for name in sys.modules if name.startswith(("torch", "sympy"))}
        assert [leak.name for leak in scope.leaks] == ["sys.modules['torch.*']"], scope.leaks
        assert imported <= set(sys.modules), imported - set(sys.modules)
        with isolated("fail"):
            run()
    """
    script(tmp_path, source)


def test_module_of_torch_that_was_there_before_comes_back():
    module = sys.modules["torch.nn.init"]
    with isolated("ignore") as scope:
        del sys.modules["torch.nn.init"]
    assert (sys.modules["torch.nn.init"], names(scope)) == (module, ["sys.modules['torch.*']"])


@pytest.mark.spawns
@pytest.mark.skipif(not hasattr(sys.flags, "context_aware_warnings"), reason="this Python has none")
def test_filters_with_context_aware_warnings(tmp_path):
    source = """
        import unittest, warnings
        from compiler_testing import CompilerTestCase

        class T(CompilerTestCase):
            def test_1(self):
                warnings.simplefilter("error", UserWarning)

            def test_2(self):
                warnings.warn("harmless", UserWarning)

        unittest.main()
    """
    assert "changed warning filters" in script(tmp_path, source, PYTHON_CONTEXT_AWARE_WARNINGS=1)
