"""What wider owners leave, and what pytest and its plugins change."""

import pytest

from tests.helpers import write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns
HEAD = """
    import logging, os, signal, sys, threading, warnings, pytest, torch
    from compiler_testing import CompilerTestCase
"""
LEAKS = {
    "test_it.py::double (module fixture)": """
    @pytest.fixture(scope="module")
    def double():
        torch.set_default_dtype(torch.float64)

    def test(double): pass
    """,
    "test_it.T (class)": """
    class T(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            torch.set_default_dtype(torch.float64)

        def test(self): pass
    """,
    "test_it.py (module)": """
    def setUpModule():
        torch.set_default_dtype(torch.float64)

    class T(CompilerTestCase):
        def test(self): pass
    """,
}


@pytest.mark.parametrize("owner", LEAKS)
def test_leak_fails_the_run_and_no_test(tmp_path, owner):
    write(tmp_path, test_it=HEAD + LEAKS[owner])
    options = ["--compiler-isolate"] if "fixture" in owner else []
    output = run(tmp_path, *options, "--compiler-on-leak=fail", status=1)
    assert summary(output) == ["default dtype", f"    {owner}: torch.float32 -> torch.float64"]
    assert "The run fails" in output
    assert "1 passed in" in output


def test_leak_in_a_worker_fails_the_run(tmp_path):
    write(tmp_path, test_it=HEAD + LEAKS["test_it.T (class)"])
    assert "1 passed in" in run(tmp_path, "-n1", "--compiler-on-leak=fail", status=1)


SESSION = """
    @pytest.fixture(scope="session")
    def served():
        {}

    def test_inference(served): pass

    def test_other({}):
        {}
"""
UNTIDY, TIDY = "torch.set_grad_enabled(False)", "with torch.no_grad(): yield"
TRAINS = "torch.ones(1, requires_grad=True).sin().backward()"


@pytest.mark.parametrize(
    "fixture, asks, body, status, is_named",
    [
        (UNTIDY, "", "pass", 1, True),
        (TIDY, "", TRAINS, 1, True),
        (TIDY, "", "pass", 0, False),
        (UNTIDY, "served", "pass", 0, False),
    ],
)
def test_session_fixture_is_named_if_it_reaches_others(tmp_path, fixture, asks, body, status, is_named):
    write(tmp_path, test_it=HEAD + SESSION.format(fixture, asks, body))
    output = run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail", status=status)
    assert summary(output) == (["grad mode", "    served (session fixture): True -> False"] if is_named else [])
    assert ("fixtures that it does not use" in output) is (body == TRAINS)


def test_failure_says_what_was_undone_and_a_fixtures_model_is_watched(tmp_path):
    source = """
    @pytest.fixture(scope="module")
    def model():
        return torch.nn.Identity()

    def test_patches(model):
        model.forward = torch.neg

    def test_relies(model):
        assert model(torch.ones(1)) == -1
    """
    write(tmp_path, test_it=HEAD + source)
    output = run(tmp_path, "--compiler-isolate", status=1)
    assert "before this test:\n  shared model model.forward: " in output
    assert summary(output)[0] == "shared model model.forward"


RUNNERS_CHANGES = """
    @pytest.fixture
    def verbose():
        level = logging.root.level
        logging.root.setLevel(logging.DEBUG)
        yield
        logging.root.setLevel(level)

    @pytest.fixture
    def weight():
        return torch.ones(150 * 2**20, dtype=torch.uint8)

    @pytest.mark.filterwarnings("error")
    def test_function(capsys, caplog, monkeypatch, recwarn, verbose, weight):
        caplog.set_level(5, "mylib")
        monkeypatch.syspath_prepend("examples")
        warnings.simplefilter("ignore")

    def test_after():
        assert logging.root.level == logging.WARNING

    class T(CompilerTestCase):
        @pytest.fixture(autouse=True)
        def inject(self, caplog, capsys, weight):
            self.caplog = caplog

        def test_level(self):
            self.caplog.set_level(5, "mylib")
            warnings.simplefilter("ignore")

        @pytest.mark.timeout(0)
        @pytest.mark.filterwarnings("ignore")
        def test_with_no_timeout(self):
            assert logging.getLogger("mylib").level == 0
"""


@pytest.mark.parametrize(
    "options",
    [
        ["--compiler-isolate", "--timeout=99", "--log-level=WARNING"],
        ["--compiler-isolate", "--timeout=99", "--timeout-method=thread", "-s"],
        ["--timeout=99", "--capture=sys"],
    ],
)
def test_what_pytest_and_its_plugins_change_is_no_leak(tmp_path, options):
    write(tmp_path, test_it=HEAD + RUNNERS_CHANGES)
    assert summary(run(tmp_path, *options, "--compiler-on-leak=fail")) == []


def test_slow_rows_are_followed_through_fixtures(tmp_path):
    source = """
    from unittest import mock
    import torch._dynamo.utils as utils

    @pytest.fixture
    def loud():
        logging.getLogger("lib").setLevel(5)

    @pytest.fixture
    def mocked():
        mock.patch("torch._dynamo.utils.is_namedtuple_cls").start()

    @pytest.fixture
    def tidy(monkeypatch):
        monkeypatch.setattr(utils, "is_typing", lambda value: False)
        monkeypatch.setattr(logging.getLogger("lib"), "disabled", True)

    def test_fixtures(loud, mocked, tidy): pass

    def test_assigns(tidy):
        utils.is_numpy_int_type = lambda value: False
    """
    write(tmp_path, test_it=HEAD + source)
    lines = [line.strip().partition(": ")[0] for line in summary(run(tmp_path, "--compiler-isolate"))]
    assert dict(zip(lines[::2], lines[1::2], strict=True)) == {
        "logging.getLogger('lib').level": "test_it.py::loud (function fixture)",
        "torch._dynamo.utils.is_namedtuple_cls": "test_it.py::mocked (function fixture)",
        "torch._dynamo.utils.is_numpy_int_type": "test_it.py::test_assigns",
    }


def test_what_pytest_or_a_tidy_fixture_holds_is_no_leak(tmp_path):
    source = """
    @pytest.fixture(scope="module")
    def workers():
        stop, threads = threading.Event(), []
        yield stop, threads
        stop.set()

    def test_thread_on_demand(workers):
        stop, threads = workers
        threads.append(threading.Thread(target=stop.wait))
        threads[0].start()

    @pytest.fixture
    def batches():
        return iter(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))

    def test_loader(batches):
        next(batches)

    def test_logged_error():
        weight = torch.ones(40_000_000)
        try:
            raise ValueError
        except ValueError:
            logging.getLogger("mylib").exception("again")

    @pytest.fixture(scope="module")
    def weights():
        made = {}
        return lambda name: made.setdefault(name, torch.ones(40_000_000))

    def test_factory(weights):
        weights("small")
    """
    write(tmp_path, test_it=HEAD + source)
    assert summary(run(tmp_path, "--compiler-isolate", "--compiler-on-leak=fail")) == []
