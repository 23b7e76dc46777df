"""The JSON report, the JUnit file and the size of the summary."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.helpers import python, write
from tests.runners.pytest.helpers import run, summary

pytestmark = pytest.mark.spawns

TESTS = """
    import pytest, torch

    @pytest.fixture(scope="module")
    def wide():
        torch.set_warn_always(True)

    def test_fails():
        assert 1 == 2

    def test_leaks(wide):
        torch.set_default_dtype(torch.float64)
"""


def report(folder, name="out/leaks.json"):
    return json.loads((folder / name).read_text())


def test_report_is_that_of_the_command_without_what_takes_a_second_run(tmp_path):
    write(tmp_path, test_it=TESTS)
    python("-m", "compiler_testing", "leaks", "--pytest", "--json=all.json", cwd=tmp_path, status=1, fork=True)
    run(tmp_path, "--compiler-isolate", "--compiler-report=out/leaks.json", status=1)
    expected = report(tmp_path, "all.json")
    expected["leaks"] = [leak | {"where": None} for leak in expected["leaks"]]
    expected["not_passed"][0]["broken_by_isolation"] = None
    assert report(tmp_path) == expected


@pytest.mark.parametrize("options", [[], ["-n2"], ["--compiler-own-process"]])
def test_files_have_the_leaks_of_other_processes(tmp_path, options):
    write(tmp_path, test_it=TESTS)
    run(tmp_path, "--compiler-isolate", "--compiler-report=out/leaks.json", "--junitxml=x.xml", *options, status=1)
    assert [leak["state"] for leak in report(tmp_path)["leaks"]] == ["default dtype", "warn always"]
    assert (report(tmp_path)["complete"], report(tmp_path)["tests"]) == (True, 2)
    cases = {
        case.get("name"): list(case.iter("property")) for case in ElementTree.parse(tmp_path / "x.xml").iter("testcase")
    }
    assert [found.get("name") for found in cases["test_fails"]] == ["compiler_seed"]
    assert [found.get("value") for found in cases["test_leaks"]] == [
        "test_it.py::test_leaks: default dtype: torch.float32 -> torch.float64",
        "test_it.py::wide (module fixture): warn always: False -> True",
    ]


def test_report_of_a_run_that_stopped_is_incomplete(tmp_path):
    write(tmp_path, test_it=TESTS)
    run(tmp_path, "--compiler-isolate", "--compiler-report=out/leaks.json", "-x", status=1)
    assert (report(tmp_path)["complete"], report(tmp_path)["not_run"]) == (False, ["test_it.py::test_leaks"])


@pytest.mark.parametrize("path", [".", "test_it.py/leaks.json"])
def test_report_that_cannot_be_written_is_refused_first(tmp_path, path):
    write(tmp_path, test_it=TESTS)
    assert "--compiler-report cannot write" in run(tmp_path, f"--compiler-report={path}", status=4)


@pytest.mark.parametrize("switch", ["--compiler-seed=1", "-ocompiler_baseline=known.json", "-ocompiler_on_leak=fail"])
def test_switch_with_nothing_to_isolate_says_so(tmp_path, switch):
    write(tmp_path, test_it="def test(): pass")
    assert f"{switch.removeprefix('-o').partition('=')[0]} had no effect" in run(tmp_path, switch)


def test_report_names_the_test_that_crashed_its_worker(tmp_path):
    write(tmp_path, test_it="import os\ndef test_crashes(): os._exit(1)\ndef test_passes(): pass")
    run(tmp_path, "--compiler-isolate", "-n1", "--compiler-report=out/leaks.json", status=1)
    written = report(tmp_path)
    assert [(test["test"], test["outcome"]) for test in written["not_passed"]] == [
        ("test_it.py::test_crashes", "crashed")
    ]
    assert (written["not_run"], written["tests"], written["complete"]) == ([], 2, True)


MANY = """
    import pytest, lib

    @pytest.mark.parametrize("n", range(60))
    def test_starts(n):
        vars(lib.runtime).update({f"field{k}": k for k in range(9)})
        lib.TABLES[n].append(1)
        setattr(lib, f"table{n}", n)
        getattr(lib, f"DICT{n}")["key"] = 1

    def test_fills():
        lib.WORDS.update({f"word{k}": [k] for k in range(5000)})
"""
LIB = """
    import types
    runtime, WORDS, TABLES = types.SimpleNamespace(), {}, [[] for _ in range(60)]
    globals().update({f"DICT{n}": {} for n in range(60)})
"""


def test_summary_is_grouped_fits_a_screen_and_says_where_the_rest_is(tmp_path):
    write(tmp_path, test_it=MANY, lib=LIB)
    lines = summary(run(tmp_path, "--compiler-isolate", "-ocompiler_watch_packages=lib"))
    assert len(lines) <= 30
    assert "lib.runtime.*: 9 entries left by 60 owners" in lines
    assert lines[-2] == "and 50 more objects"
    count, file = re.fullmatch(r"All (\d+) are in (.*)", lines[-1]).groups()
    leaks = report(tmp_path, file)["leaks"]
    assert len(leaks) == int(count) == 60 * 12 + 1
    assert (leaks[-1]["state"], leaks[-1]["after"]) == (
        "lib.WORDS[*]",
        "5000 entries changed, such as lib.WORDS['word0']",
    )


@pytest.mark.parametrize("words", [["unittest"], ["pytest", "--tb=short"]], ids=["unittest", "pytest"])
def test_failure_for_a_leak_shows_only_the_users_frames(tmp_path, words):
    source = """
        import unittest, torch
        from compiler_testing import CompilerTestCase, GradModeMixin, isolated

        def setUpModule(): torch.set_warn_always(True)

        class Whole(CompilerTestCase):
            @classmethod
            def setUpClass(cls): torch.set_printoptions(precision=1)

            def test(self): torch.set_grad_enabled(False)

        class Lone(GradModeMixin, unittest.TestCase):
            def test(self): torch.set_grad_enabled(False)

        class Blocks(unittest.TestCase):
            @isolated()
            def test_decorated(self): torch.set_grad_enabled(False)

            def test_block(self):
                with isolated(): torch.set_grad_enabled(False)
    """
    write(tmp_path, test_it=source)
    output = python("-m", *words, cwd=tmp_path, status=1, fork=True, COMPILER_TESTING_ON_LEAK="fail")
    assert output.count("leaked state:\n") >= 4
    assert re.findall(r'(?m)(\w+\.py)(?:", line \d+,|:\d+:) in ', output) == ["test_it.py"]
