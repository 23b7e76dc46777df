import contextlib
import gc
import importlib
import itertools
import sys

import pytest
import torch

from compiler_testing import isolated
from compiler_testing.checks.sites import site
from compiler_testing.report.runner import Runner
from tests import forked, helpers


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="take none of the shortcuts that save time")
    parser.addoption("--suites", type=int, default=8, help="how many random suites to run under pytest")
    parser.addoption("--device", action="append", help="run the device tests there; by default, on each that is there")


def _devices(config):
    accelerator = torch.accelerator.current_accelerator()
    found = [accelerator.type] if accelerator and torch.accelerator.is_available() else []
    return config.getoption("--device") or ["cpu", *found]


def pytest_configure(config):
    for name, module in (("toy", "tests.devices.toy"), ("xla", "torch_xla")):
        if name in (config.getoption("--device") or ()):
            importlib.import_module(module)


def pytest_report_header(config):
    return f"torch {torch.__version__}, devices: {', '.join(_devices(config))}"


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", _devices(metafunc.config), indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("device")


@pytest.fixture
def device(request, _clean_up_after_controls):
    """The type of each device in turn. It is the default device, so a test's tensors and modules are made there."""
    for marker in request.node.iter_markers("only_on"):
        if request.param not in marker.args:
            pytest.skip(f"only on {', '.join(marker.args)}")
    with contextlib.nullcontext() if request.param == "cpu" else torch.device(request.param):
        yield request.param


_libraries = itertools.count()


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Makes and imports a module that is not of the tests."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(source):
        names.append(f"library{next(_libraries)}")
        helpers.write(tmp_path, **{names[-1]: source})
        importlib.invalidate_caches()
        return importlib.import_module(names[-1])

    yield make
    for name in names:
        vars(sys.modules.pop(name)).clear()


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session", autouse=True)
def _fork_server(thorough):
    helpers.takes_shortcuts = not thorough
    if forked.IS_AVAILABLE and not thorough:
        helpers.server = forked.Server(helpers.with_startup(helpers.clean_environment()))
    yield
    if helpers.server:
        helpers.server.close()


@pytest.fixture(scope="module", autouse=True)
def _freeze_the_heap():
    """A leak may start a search of all objects that are not frozen, and these tests leak thousands of times."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_up_after_controls(request, monkeypatch):
    """Many tests leak on purpose, to show what happens without isolation. That is nothing for the summary."""
    monkeypatch.delenv("COMPILER_TESTING_ON_LEAK", raising=False)
    monkeypatch.setattr(helpers, "may_spawn", bool(request.node.get_closest_marker("spawns")))
    hand_back = Runner().take_over()
    with isolated(on_leak="ignore"):
        yield
    hand_back()


@pytest.fixture(autouse=True)
def _spare_the_search(request, thorough):
    """Hundreds of comparisons fail on purpose, and looking for a site takes several times as long."""
    with contextlib.nullcontext() if thorough or request.node.get_closest_marker("locates") else site.paused():
        yield


@pytest.fixture(scope="session", autouse=True)
def _close_leaked_contexts():
    """Or Python would close them at exit, and print how each fails to undo what isolation has undone already."""
    yield
    with isolated(on_leak="ignore"):
        for manager in getattr(sys.modules.get("tests.isolation.leaks"), "entered", ()):
            with contextlib.suppress(Exception):
                manager.gen.close()
