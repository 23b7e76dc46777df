import contextlib
import gc
import sys

import pytest

from compiler_testing import isolated
from compiler_testing._audience import Audience
from tests import forked, helpers


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="use no fork for an interpreter, and audit every switch")


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session", autouse=True)
def _fork_server(request, thorough):
    spawns = any(item.get_closest_marker("spawns") for item in request.session.items)
    if spawns and forked.IS_AVAILABLE and not thorough:
        forked.start_server(helpers.clean_environment())
        helpers.may_fork = True


@pytest.fixture(scope="module", autouse=True)
def _freeze_the_heap():
    """Each leak starts a search of all objects that are not frozen, and these tests leak thousands of times."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _clean_up_after_controls(request, monkeypatch):
    """Many tests leak on purpose, to show what happens without isolation. That is nothing for the summary."""
    monkeypatch.delenv("COMPILER_TESTING_ON_LEAK", raising=False)
    monkeypatch.setattr(helpers, "may_spawn", bool(request.node.get_closest_marker("spawns")))
    hand_back = Audience().take_over()
    with isolated(on_leak="ignore"):
        yield
    hand_back()


@pytest.fixture(scope="session", autouse=True)
def _close_leaked_contexts():
    """Or Python would close them at exit, and print how each fails to undo what isolation has undone already."""
    yield
    with isolated(on_leak="ignore"):
        for manager in getattr(sys.modules.get("tests.state.leaks"), "entered", ()):
            with contextlib.suppress(Exception):
                manager.gen.close()
