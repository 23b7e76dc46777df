"""One suite gives one JSON report and one baseline, wherever its tests run."""

import json

import pytest

from compiler_testing.report.baseline import read
from tests.helpers import python, write

pytestmark = pytest.mark.spawns

SUITE = """
    import os, threading, time, torch
    from compiler_testing import CompilerTestCase

    LEFT_OUT = os.environ["LEFT_OUT"].split()
    if os.environ.get("WITH_THREAD"):  # no fork is safe beside it
        threading.Thread(target=time.sleep, args=[300], daemon=True).start()

    class T(CompilerTestCase):
        if os.environ.get("IN_A_CHILD"):
            own_process = True

        def test_crash(self):
            os._exit(3)

        def test_failure(self):
            self.fail("as it should")

        def test_fixed(self):
            pass

        def test_leak(self):
            torch.set_default_dtype(torch.float64)

        def test_skip(self):
            self.skipTest("not here")

        def test_timeout(self):
            time.sleep(60)

    for name in LEFT_OUT:
        delattr(T, f"test_{name}")
"""
LISTED = {f"test_it.T.test_{name}": {"grad mode"} for name in ("crash", "failure", "fixed", "skip", "timeout")}
OUTCOMES = {"crash": "crashed", "failure": "failed", "timeout": "timed out"}
PYTEST = "pytest", "-q", "-pno:randomly", "--timeout=3", "--compiler-isolate"
LEAKS = "compiler_testing", "leaks", "--timeout=3", "--json=report.json"
#: The command, the tests that it cannot survive or stop, and more variables.
PLACES = {
    "unittest": (["unittest"], "crash timeout", {}),
    "unittest, a fork": (["unittest"], "timeout", {"IN_A_CHILD": "1"}),
    "unittest, a new interpreter": (["unittest"], "timeout skip", {"IN_A_CHILD": "1", "WITH_THREAD": "1"}),
    "pytest": (PYTEST, "crash", {}),
    "pytest, a fork": ([*PYTEST, "--compiler-own-process"], "", {}),
    "pytest, a new interpreter": ([*PYTEST, "--compiler-own-process"], "skip", {"WITH_THREAD": "1"}),
    "pytest, a worker": ([*PYTEST, "-n1"], "", {}),
    "a trial of unittest": (LEAKS, "", {}),
    "a trial of pytest": ([*LEAKS, "--pytest"], "", {}),
}


def short(test):
    return test.rpartition("test_")[2]


@pytest.mark.parametrize("place", PLACES)
def test_same_report_and_baseline(tmp_path, place, thorough):
    command, left_out, variables = PLACES[place]
    write(tmp_path, test_it=SUITE)
    variables |= {"LEFT_OUT": left_out, "COMPILER_TESTING_REPORT": "report.json"}
    is_slow = "WITH_THREAD" in variables and not thorough  # each test takes seconds, so one run has to show both

    def run(**more):
        python("-m", *command, cwd=tmp_path, status=1, fork=True, **variables, **more)
        return json.loads((tmp_path / "report.json").read_text())

    baseline = tmp_path / "known.json"
    baseline.write_text(json.dumps({"version": 1, "owners": {owner: list(LISTED[owner]) for owner in LISTED}}))
    report = run(COMPILER_TESTING_BASELINE=baseline, COMPILER_TESTING_ACCEPT="1")
    expected = {owner: names for owner, names in LISTED.items() if short(owner) != "fixed"}
    assert read(str(baseline)) == expected | {"test_it.T.test_leak": {"default dtype"}}
    outcomes = {short(entry["test"]): entry["outcome"] for entry in report["not_passed"]}
    assert outcomes == {name: outcome for name, outcome in OUTCOMES.items() if name not in left_out}
    assert "AssertionError: as it should" in [entry["message"] for entry in report["not_passed"]]
    assert (report["tests"], report["complete"], report["leaks"]) == (6 - len(left_out.split()), True, [])

    variables["LEFT_OUT"] = "crash fixed skip timeout" if is_slow else left_out
    (leak,) = run()["leaks"]
    facts = short(leak["owner"]), *(leak[key] for key in ("kind", "state", "before", "after", "restored"))
    assert facts == ("leak", "test", "default dtype", "torch.float32", "torch.float64", True)
