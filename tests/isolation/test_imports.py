"""What an import does stays only if the import will not run again."""

import importlib
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from compiler_testing import GradModeMixin, isolated
from tests.helpers import messages, run_classes, write

DOUBLE = "import torch; torch.set_default_dtype(torch.float64)"
REGISTER = "; torch._dynamo.register_backend(lambda gm, inputs: gm, name='from_a_package')"
MODULES = {
    "ct_double": DOUBLE,
    "ct_library": """
        import os, torch
        os.environ["CT_LIBRARY"] = "1"
        torch.Tensor.ct_twice = lambda self: self * 2
        backend = torch._dynamo.register_backend(lambda gm, inputs: gm, name="ct_library")

        def use():
            has_backend = bool(torch._dynamo.lookup_backend("ct_library"))
            return os.environ["CT_LIBRARY"], torch.ones(1).ct_twice().item(), has_backend
    """,
    "ct_no_grad": "import torch; torch.set_grad_enabled(False)",
    "ct_broken": "import torch; torch.set_grad_enabled(False); import ct_double, no_such_package",
    "ct_tidy": "import torch; torch.set_warn_always(True); import ct_double; torch.set_warn_always(False)",
    "ct_toggling": """
        import torch
        torch.set_warn_always(not torch.is_warn_always_enabled())
        import ct_double
        torch.set_warn_always(not torch.is_warn_always_enabled())
    """,
    "ct_slow": """
        import sys, torch
        torch._dynamo.register_backend(lambda gm, inputs: gm, name="from_a_thread")
        sys.inside.set()
        sys.go_on.wait()
    """,
}


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    write(tmp_path, **MODULES)
    (tmp_path / "ct_package").mkdir()
    write(
        tmp_path / "ct_package",
        __init__="",
        sub=DOUBLE,
        backend=DOUBLE + REGISTER,
        broken="from . import backend, missing",
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("ct_")]:
        del sys.modules[name]


def outcome(block):
    with isolated("ignore") as scope:
        block()
    return [leak.name for leak in scope.leaks], torch.get_default_dtype(), torch.is_grad_enabled()


@pytest.mark.parametrize("name", ["ct_double", "ct_tidy", "ct_package.sub"])
def test_first_import_stays(name):
    assert outcome(lambda: importlib.import_module(name)) == ([], torch.float64, True)
    assert not torch.is_warn_always_enabled()


def test_failed_import_is_a_leak_but_not_what_it_imported():
    def block():
        with pytest.raises(ImportError):
            importlib.import_module("ct_broken")

    assert outcome(block) == (["grad mode"], torch.float64, True)


def test_import_that_will_run_again_is_a_leak():
    def block():
        with mock.patch.dict(sys.modules):
            importlib.import_module("ct_double")

    assert outcome(block) == (["default dtype"], torch.float32, True)


def test_dropped_module_that_its_package_still_holds_keeps_its_registrations():
    importlib.import_module("ct_package")

    def block():
        with mock.patch.dict(sys.modules):
            importlib.import_module("ct_package.backend")

    assert outcome(block) == (["default dtype"], torch.float32, True)
    assert torch._dynamo.lookup_backend("from_a_package")


def test_reload_is_a_leak():
    with isolated("ignore"), mock.patch("torch.set_default_dtype"):
        module = importlib.import_module("ct_double")
    assert outcome(lambda: importlib.reload(module)) == (["default dtype"], torch.float32, True)


def test_library_that_a_thread_imports_keeps_working():
    def block():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(importlib.import_module, "ct_library").result()

    assert outcome(block) == ([], torch.float32, True)
    assert sys.modules["ct_library"].use() == ("1", 2, True)


def test_package_that_fails_keeps_what_its_loaded_modules_have_registered():
    def block():
        with pytest.raises(ImportError):
            importlib.import_module("ct_package.broken")

    assert outcome(block) == (["default dtype"], torch.float32, True)
    assert torch._dynamo.lookup_backend("from_a_package")


def test_code_that_undoes_an_import_is_not_at_fault():
    def block():
        with mock.patch.dict(os.environ):
            importlib.import_module("ct_library")

    assert outcome(block)[0] == []
    assert "CT_LIBRARY" not in os.environ


def test_leak_while_a_thread_imports_is_seen(monkeypatch):
    for name in ("inside", "go_on"):
        monkeypatch.setattr(sys, name, threading.Event(), raising=False)

    def block():
        (thread := threading.Thread(target=importlib.import_module, args=("ct_slow",))).start()
        sys.inside.wait()
        torch.set_default_dtype(torch.float64)
        sys.go_on.set()
        thread.join()

    assert outcome(block) == (["default dtype"], torch.float32, True)
    assert torch._dynamo.lookup_backend("from_a_thread")


def test_lone_mixin_follows_the_same_rule(caplog):
    run_classes(type("T", (GradModeMixin,), {"test": lambda self: importlib.import_module("ct_no_grad") and None}))
    assert (torch.is_grad_enabled(), messages(caplog)) == (False, [])


def test_traceback_shows_no_frame_of_ours():
    with pytest.raises(ImportError) as caught:
        import ct_broken  # noqa: F401
    assert [frame.name for frame in traceback.extract_tb(caught.tb)][1:] == ["<module>"]


@pytest.mark.parametrize("leaks_first", [False, True])
def test_tidy_import_hides_no_leak_of_the_same_state(leaks_first):
    def block():
        torch.set_warn_always(leaks_first)
        importlib.import_module("ct_toggling")
        torch.set_warn_always(True)

    assert outcome(block)[0] == ["warn always"]
    assert not torch.is_warn_always_enabled()
