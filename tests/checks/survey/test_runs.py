"""The survey of whole runs."""

import json

import pytest

from tests.checks.survey.library import LIBRARY, TESTS, VERDICTS
from tests.helpers import python, write

pytestmark = pytest.mark.spawns
PYTEST = "pytest", "-q", "-pno:randomly", "--compiler-survey=mylib"
COMMAND = "compiler_testing", "survey", "mylib", "--json=report.json"


@pytest.fixture
def run(tmp_path):
    write(tmp_path, mylib=LIBRARY, test_it=TESTS.format(base="unittest.TestCase", attributes=""))

    def run(*command, status=0, **env):
        output = python("-m", *command, cwd=tmp_path, status=status, fork=True, **env, **to_report)
        rows = json.loads((tmp_path / "report.json").read_text())["survey"]
        return output, {row["name"].removeprefix("mylib."): row for row in rows}

    to_report = {"COMPILER_TESTING_REPORT": "report.json"}
    return run


def verdicts(rows):
    return {name: (row["compile"], row["export"]) for name, row in rows.items()}


@pytest.mark.parametrize("place", ["pytest", "isolated workers", "unittest", "the command"])
def test_same_rows_everywhere(run, tmp_path, place):
    commands = {"pytest": PYTEST, "isolated workers": [*PYTEST, "-n2", "--compiler-isolate"], "the command": COMMAND}
    if place == "unittest":
        write(tmp_path, test_it=TESTS.format(base="CompilerTestCase", attributes="survey = 'mylib'"))
    output, rows = run(*commands.get(place, ["unittest"]))
    assert verdicts(rows) == VERDICTS
    assert rows["Gate"]["part_of"] == "mylib.Block"
    assert rows["scale"]["test"].endswith("test_functions")
    assert [rows[name]["serves_other_batch_sizes"] for name in ("Block", "Block.first")] == [True, None]
    (found,) = rows["clipped"]["graph_breaks"]
    assert (found["file"], found["function"]) == ("mylib.py", "_clip")
    assert "# a break" in LIBRARY.splitlines()[found["line"] - 1]
    assert "compiled with aot_eager" in output
    assert f"1  mylib.py:{found['line']} in _clip: Data-dependent branching" in output


def test_wrong_result_fails_the_run_and_no_test(run, tmp_path):
    output, rows = run(*PYTEST, "-k", "functions", status=1, SKEWED="1")
    assert "1 passed" in output
    assert rows["skewed"]["compile"] == "wrong"
    assert "Rerun test_it.py::T::test_functions" in output

    (tmp_path / "report.json").rename(tmp_path / "first.json")
    run(*COMMAND, "--pytest", "--", "-k", "block")
    (tmp_path / "report.json").rename(tmp_path / "second.json")
    _, rows = run(*COMMAND, "--join=first.json", "--join=second.json", "--markdown=table.md", status=1)
    assert verdicts(rows) == VERDICTS | {"skewed": ("wrong", "passed")}
    assert "| mylib.skewed | wrong | 0 | passed | yes |" in (tmp_path / "table.md").read_text()

    shard = json.loads((tmp_path / "second.json").read_text())
    lost = {"complete": False, "not_run": ["late"], "not_passed": [{"test": "early"}]}
    (tmp_path / "second.json").write_text(json.dumps(shard | lost))
    run(*COMMAND, "--join=first.json", "--join=second.json", status=3)
    assert lost.items() <= json.loads((tmp_path / "report.json").read_text()).items()


def test_baseline(run, tmp_path):
    known = {"COMPILER_TESTING_BASELINE": "known.json"}
    run(*PYTEST, COMPILER_TESTING_ACCEPT="1", **known)
    accepted = (tmp_path / "known.json").read_text()

    write(tmp_path, mylib="\n\n\n" + LIBRARY)
    assert "fixed" not in run(*PYTEST, "-k", "bad_input or block", **known)[0]

    changed = LIBRARY.replace("return _clip(x.sin()) + 1", "return x.sin()").replace("x * by", "_clip(x) * by")
    write(tmp_path, mylib=changed)
    output, _ = run(*PYTEST, "-k", "functions", status=1, SKEWED="1", **known)
    failures = output.partition("The survey fails the run for:\n")[2].partition("To accept")[0].split("\n")[:-1]
    assert sorted(map(str.strip, failures)) == [
        "mylib.scale: export: unsupported",
        "mylib.scale: graph break in _clip of mylib.py: Data-dependent branching",
        "mylib.skewed: compile: wrong",
    ]
    assert "fixed: mylib.clipped: graph break in _clip of mylib.py" in output
    assert (tmp_path / "known.json").read_text() == accepted


HARD = """
import os, time, torch

def crashing(x):
    if os.getpid() != PID:
        os._exit(7)
    return x + 1

def hanging(x):
    time.sleep(0 if os.getpid() == PID else 60)
    return x + 1

def slow_at_other_sizes(x):
    return x + 1 if len(x) == 2 else hanging(x)

def large(x):
    return x + 1

def slow(x):
    time.sleep(0 if os.getpid() == PID else 0.05)
    return x + 1

PID = os.getpid()
"""


def test_crash_hang_and_size_cost_only_their_own_rows(run, tmp_path):
    tests = """
        import pytest, torch, mylib
        from compiler_testing.runners import surveying

        @pytest.mark.timeout(3)
        def test_all():
            surveying.SECONDS_FOR_A_CHECK = 4
            x = torch.ones(2)
            mylib.crashing(x), mylib.hanging(x), mylib.large(torch.ones(2**24 + 2**20)), mylib.slow(x)
            mylib.slow_at_other_sizes(x)
    """
    write(tmp_path, mylib=HARD, test_it=tests)
    output, rows = run(*PYTEST)
    assert "1 passed" in output
    assert {name: row["compile_reason"] for name, row in rows.items()} == {
        "crashing": "its check crashed (exit status 7)",
        "hanging": "its check took over 4 s",
        "large": "a copy would take 68 MB, and the limit is 64 MB",
        "slow": None,
        "slow_at_other_sizes": "with other sizes, its check took over 4 s",
    }
    assert rows["slow_at_other_sizes"]["compile"] == "passed"


def test_where_no_fork_is_safe_the_checks_wait_for_the_end(run, tmp_path):
    write(
        tmp_path, conftest="import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()"
    )
    output, rows = run(*PYTEST)
    assert "wait until the run's end" in output
    assert verdicts(rows) == VERDICTS


@pytest.mark.parametrize("command, status", [(["pytest", "--compiler-survey=mylbi"], 4), ([*COMMAND[:2], "mylbi"], 2)])
def test_misspelt_package(run, tmp_path, command, status):
    assert "cannot import 'mylbi'" in python("-m", *command, cwd=tmp_path, status=status, fork=True)


def test_joined_reports_fail_only_for_what_their_baseline_lacks(run, tmp_path):
    run(*PYTEST, "-k", "functions", COMPILER_TESTING_BASELINE="known.json", COMPILER_TESTING_ACCEPT="1", SKEWED="1")
    (tmp_path / "report.json").rename(tmp_path / "first.json")
    assert run(*COMMAND, "--join=first.json")[1]["skewed"]["compile"] == "wrong"


def test_call_that_the_baseline_names_is_checked_after_another_of_its_variant(run, tmp_path):
    library = "def double(x):\n    y = x + x\n    return y + 0\n"
    tests = "import mylib, torch\n" + "".join(f"def test_{name}(): mylib.double(torch.ones(2))\n" for name in "ab")
    write(tmp_path, mylib=library, test_it=tests)
    run(*PYTEST, "-k", "test_b", COMPILER_TESTING_ACCEPT="1", COMPILER_TESTING_BASELINE="known.json")
    write(tmp_path, mylib=library.replace("    return", "    print(1)\n    return"))
    output, _ = run(*PYTEST, status=1, COMPILER_TESTING_BASELINE="known.json")
    assert "mylib.double: graph break in double" in output
