"""Nobody can tell that our patches are there."""

import contextlib
import gc
import inspect
import signal
import types
from unittest import mock

import pytest

from compiler_testing import isolated
from compiler_testing._base.patching import OpenBlocks, passing_through
from compiler_testing.isolation import journal, scope
from compiler_testing.isolation.compiled import graph_caches
from tests.helpers import script


def live_patches():
    return [patch for blocks in (scope._open, journal._active, graph_caches._blocks) for patch in blocks._applied]


def test_each_function_keeps_its_signature():
    compared = 0
    for owner, name, original, _ in live_patches():
        with contextlib.suppress(TypeError, ValueError):  # it is no function, or one in C
            signature = inspect.signature(original.__func__ if type(original) is staticmethod else original)
            assert inspect.signature(getattr(owner, name)) == signature, name
            compared += 1
    assert compared > 15


def test_no_code_is_swapped():
    assert [name for owner, name, *_ in live_patches() if type(owner) is types.FunctionType] == []


@pytest.mark.spawns
def test_mock_of_anything_that_we_patch_is_the_object_that_a_test_finds(tmp_path):
    source = """
        from unittest import mock
        from compiler_testing import isolated
        from compiler_testing.isolation import journal, scope
        from compiler_testing.isolation.compiled import graph_caches

        with isolated():
            blocks = scope._open, journal._active, graph_caches._blocks
            places = [patch[:2] for block in blocks for patch in block._applied]
        for owner, name in places:
            real = getattr(owner, name)
            if callable(real) and name != "__setattr__":
                for stand_in in (mock.Mock(wraps=real), lambda *args, **kwargs: real(*args, **kwargs)):
                    with mock.patch.object(owner, name, stand_in), isolated():
                        assert getattr(owner, name) is stand_in, name
    """
    script(tmp_path, source, fork=True)


@pytest.mark.parametrize("target", ["os.environ.get", "threading.current_thread"])
def test_mock_that_lasts_for_a_class_is_not_called(target):
    with mock.patch(target, return_value="abc") as stand_in, isolated():
        pass
    stand_in.assert_not_called()


def test_patch_that_a_mock_has_covered_goes_once_that_has_put_it_back():
    owner, blocks = types.SimpleNamespace(work=print), OpenBlocks(lambda value: isinstance(value, mock.Mock))

    def patches():
        return [(owner, "work", passing_through(print))]

    patcher = mock.patch.object(owner, "work")
    for step in (patcher.start, patcher.stop):  # as the set-up and the teardown of a wider fixture do
        blocks.enter(None, patches)
        step()
        blocks.leave(None)
    assert owner.work is print


def test_leak_searches_the_heap_only_if_a_context_manager_may_be_open(monkeypatch):
    searches, search = [], gc.get_referrers
    monkeypatch.setattr(gc, "get_referrers", lambda *kinds: searches.append(1) or search(*kinds))
    counts, left_open = [], []
    for leaves_open in (False, False, False, False, True):
        with isolated("ignore"):
            signal.signal(signal.SIGTERM, print)
            if leaves_open:
                left_open.append(contextlib.contextmanager(lambda: iter([0]))())
        counts.append(len(searches))
    assert counts[2] == counts[3] == counts[4] - 1
