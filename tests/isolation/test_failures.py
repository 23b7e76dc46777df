"""A failure says what was undone and what was left before it."""

import functools
import os
import re
import shlex
import sys

import pytest
import torch

from compiler_testing import CompilerTestCase
from tests.helpers import problems, python, run_classes, write


def told(caplog, *methods, **members):
    tests = {f"test_{index}": method for index, method in enumerate(methods)}
    result = run_classes(type("T", (CompilerTestCase,), {"on_leak": "ignore"} | tests | members))
    return "\n".join(problems(result)) + (caplog.text if sys.version_info < (3, 11) else "")


def needs_home():
    @functools.cache
    def start():
        os.environ["MYLIB_HOME"] = "models"

    return lambda _: start() or os.environ["MYLIB_HOME"]


def double(_):
    torch.set_default_dtype(torch.float64)


def test_failure_names_the_state_that_it_mentions_and_how_to_keep_it(caplog):
    use = needs_home()
    text = told(caplog, use, double, use)
    assert "os.environ['MYLIB_HOME']: <unset> -> <hidden>, by tests.isolation.test_failures.T.test_0" in text
    assert """keep_state=["os.environ['MYLIB_HOME']"]""" in text
    assert text.index("\n  os.environ") < text.index("\n  default dtype")


def test_advice_cures_the_failure(caplog):
    use = needs_home()
    assert told(caplog, use, use, keep_state=["os.environ['MYLIB_HOME']"]) == ""


def test_failure_that_mentions_nothing_gets_the_latest_changes(caplog):
    text = told(caplog, double, lambda self: self.assertEqual(torch.ones(1).dtype.itemsize, 8))
    assert "default dtype" in text
    assert "keep_state" not in text


def test_failure_lists_the_work_of_an_import_and_of_a_library_with_its_owner(caplog, library, tmp_path):
    lib = library("import os\ndef start(): os.environ.setdefault('MYLIB_HOME', 'models')")
    write(tmp_path, voice="import os\nos.environ['VOICE_ENGINE'] = 'on'")

    def fail(self):
        self.assertIsNone(os.getenv("VOICE_ENGINE"))

    text = told(caplog, double, lambda _: __import__("voice") and None, lambda _: lib.start(), fail)
    del os.environ["VOICE_ENGINE"], os.environ["MYLIB_HOME"], sys.modules["voice"]
    note = text[text.index("These changes were left") :].splitlines()
    assert [line.replace(f"{__name__}.", "") for line in note[1:4]] == [
        "  os.environ['VOICE_ENGINE']: <unset> -> <hidden>, by T.test_1 (importing voice)",
        "  os.environ['MYLIB_HOME']: <unset> -> <hidden>, by T.test_2 (in a library)",
        "compiler_testing undid these changes before this test:",
    ]
    assert "keep_state" not in text


def test_index_of_a_submodule_is_no_mention(caplog):
    model = torch.nn.Sequential(torch.nn.Tanh())
    text = told(caplog, lambda _: model.append(torch.nn.Tanh()) and None, lambda self: self.fail("1 != 2"), model=model)
    assert "shared model T.model.1" in text
    assert "keep_state" not in text


def test_failure_lists_what_was_kept(caplog):
    text = told(caplog, double, lambda self: self.fail(), keep_state="default dtype")
    assert "left in place before this test:\n  default dtype: torch.float32 -> torch.float64, by" in text


UNWATCHED = """
    from compiler_testing import CompilerTestCase
    seen = []

    class T(CompilerTestCase):
        def test_a(self):
            seen.append(1)

        def test_b(self):
            assert not seen
"""


@pytest.mark.spawns
@pytest.mark.parametrize(
    "words", [["unittest", "discover", "-v", "-s", "my checks"], ["pytest", "--compiler-isolate", "my checks"]]
)
def test_command_in_a_failure_finds_the_culprit_of_state_that_no_row_holds(tmp_path, words):
    (tmp_path / "my checks").mkdir()
    write(tmp_path / "my checks", test_it=UNWATCHED)
    output = python("-m", *words, cwd=tmp_path, status=1, PYTEST_ADDOPTS="-p no:randomly")
    command = shlex.split(re.search("the cause, run: python (.*)", output)[1])
    assert "test_a" in python(*command, cwd=tmp_path, status=1, fork=True)


def test_failure_of_a_subtest(caplog):
    def fail(self):
        with self.subTest():
            self.fail()

    assert "default dtype" in told(caplog, double, fail)


def test_failure_after_nothing_was_changed_gets_only_the_command(caplog):
    text = told(caplog, lambda _: None, lambda self: self.fail())
    assert "changes" not in text
    assert "python -m compiler_testing order --test tests.isolation.test_failures.T.test_1" in text


def test_failure_of_the_first_test_is_left_as_it_is(caplog):
    assert told(caplog, lambda self: self.fail()).endswith("AssertionError: None")
