import multiprocessing
import threading
import time

import pytest
import torch

from compiler_testing import CompilerTestCase, isolated
from tests.helpers import messages, names, problems, run_classes

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
LIBRARY = """
    import functools, threading
    from concurrent.futures import ThreadPoolExecutor

    pool, monitor = ThreadPoolExecutor(2), None

    def read(stop):
        threading.Thread(target=stop.wait, daemon=True).start()

    def watch(stop):
        global monitor
        if monitor is None:
            monitor = threading.Thread(target=stop.wait, daemon=True)
            monitor.start()

    @functools.cache
    def lazy_pool():
        return ThreadPoolExecutor(2)
"""


@pytest.fixture
def stop():
    event = threading.Event()
    yield event
    event.set()


def test_thread_is_named_and_not_ended(stop, caplog):
    with isolated() as scope:
        thread = threading.Thread(target=stop.wait)
        thread.start()
    assert thread.is_alive()
    assert [(leak.name, leak.restored) for leak in scope.leaks] == [("running thread", False)]
    assert "Running test left a running thread: " in messages(caplog)[0]
    assert "(Event.wait)" in messages(caplog)[0]


def test_thread_that_a_library_starts_for_each_caller_is_named_once(library, stop):
    with isolated() as outer, isolated("ignore") as inner:
        library(LIBRARY).read(stop)
    assert (names(inner), names(outer)) == (["running thread"], [])


def test_thread_that_is_about_to_end_is_no_leak():
    with isolated() as scope:
        threading.Thread(target=time.sleep, args=(0.02,)).start()
    assert scope.leaks == []


def test_what_a_library_starts_once_is_no_leak(library, stop):
    lib = library(LIBRARY)
    with isolated() as scope:
        lib.watch(stop)
        lib.pool.submit(int).result()
        lib.lazy_pool().submit(int).result()
    assert lib.monitor.is_alive()
    assert scope.leaks == []


def test_thread_that_a_watched_package_keeps_is_named(library, stop):
    lib = library(LIBRARY)
    with isolated("ignore", watch_packages=lib.__name__) as scope:
        lib.watch(stop)
    assert "running thread" in names(scope)


def test_thread_that_an_import_starts_is_no_leak(library, stop):
    with isolated() as scope:
        lib = library(
            "import threading\nstop = threading.Event()\nthreading.Thread(target=lambda: stop.wait()).start()"
        )
    lib.stop.set()
    assert scope.leaks == []


def test_thread_that_the_test_starts_on_a_librarys_object_is_named(library):
    lib = library("import threading\nstop = threading.Event()")
    with isolated("ignore") as scope:
        threading.Thread(target=lib.stop.wait).start()
    lib.stop.set()
    assert names(scope) == ["running thread"]


def test_process_is_named():
    with isolated("ignore") as scope:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
    child.kill()
    child.join()
    assert names(scope) == ["running child process"]


@pytest.mark.parametrize("is_dropped", [True, False])
def test_persistent_workers_are_named_if_their_loader_lives(is_dropped):
    with isolated("ignore") as scope:
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        loader.cycle = loader
        list(loader)
        if is_dropped:
            del loader
    assert names(scope) == ([] if is_dropped else ["running child process"])
    if not is_dropped:
        del loader.cycle


def persistent_loader():
    return torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork")


def test_workers_of_a_loader_that_ends_with_the_test_or_the_class_are_no_leak(caplog):
    class T(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            cls.shared = persistent_loader()

        def test_shared(self):
            list(self.shared)

        def test_own(self):
            self.own = persistent_loader()
            list(self.own)

        def test_skipping(self):
            batches = iter(persistent_loader())
            self.skipTest(str(batches))

    assert problems(run_classes(T)) == []
    del T.shared
    assert messages(caplog) == []


@pytest.mark.parametrize("is_tidy", [True, False])
def test_thread_that_starts_on_demand_belongs_to_the_class_that_holds_it(is_tidy, stop, caplog):
    class T(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            cls.workers = []
            if is_tidy:
                cls.addClassCleanup(stop.set)

        def test(self):
            self.workers.append(threading.Thread(target=stop.wait))
            self.workers[0].start()

    assert problems(run_classes(T)) == []
    expected = [] if is_tidy else ["Running class left a running thread"]
    assert [message.partition(":")[0] for message in messages(caplog)] == expected
