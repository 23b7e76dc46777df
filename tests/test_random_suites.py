"""Do no harm: a healthy suite sees and ends the same with isolation, and a planted leak has exactly its owner named."""

import json
import re
from typing import NamedTuple

from tests import helpers
from tests.random_suites import Suite

ISOLATE = "--compiler-isolate", "--compiler-report=report.json"


class Run(NamedTuple):
    outcomes: list[str]
    #: For each test and fixture, the state that it saw.
    seen: list[str]
    #: The last word of each name that a report gives.
    named: set[str]


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--suites")
    suites = [*(("pytest", seed) for seed in range(count)), *(("unittest", seed) for seed in range(count // 4))]
    metafunc.parametrize("runner, seed", suites)


def run(suite, folder, *options, **how):
    folder.mkdir()
    suite.write(folder, **how)
    words = ["unittest"] if suite.for_unittest else ["pytest", "-q", "-rA", "--tb=line", "--assert=plain", *options]
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1, "PYTEST_PLUGINS": "compiler_testing.pytest_plugin"}
    output = helpers.python("-m", *words, cwd=folder, status=None, fork=True, **plugins)
    outcomes = re.findall(r"(?m)^(?:PASSED|FAILED|ERROR|SUBFAILED|FAIL:|OK)\S* ?\S*", output)
    if (folder / "report.json").exists():
        owners = {leak["owner"] for leak in json.loads((folder / "report.json").read_text())["leaks"]}
    else:
        owners = re.findall(r"Running \w+ (?:changed|left a) .*?: (test_m[\w.]+)", output)
    named = {re.split(r"::|\.", re.sub(r"\[.*?\]", "", owner).removesuffix(".py"))[-1] for owner in owners}
    return Run(sorted(outcomes), sorted((folder / "seen.log").read_text().splitlines()), named)


def test_random_suite(runner, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(helpers, "may_spawn", True)  # its forks are quick
    suite = Suite(seed, for_unittest=runner == "unittest")
    base = "compiler_testing.CompilerTestCase" if suite.for_unittest or seed % 2 else "unittest.TestCase"
    plain = run(suite, tmp_path / "plain")
    assert plain.outcomes

    healthy = run(suite, tmp_path / "healthy", *ISOLATE, base=base)
    assert healthy.outcomes == plain.outcomes
    assert healthy.seen == plain.seen
    assert healthy.named == set()

    planted = run(suite, tmp_path / "planted", *ISOLATE, base=base, planted=True)
    has_leaked = any(line.startswith("leak") for line in planted.seen)
    assert planted.outcomes == plain.outcomes
    assert planted.named == (set(suite.sites[suite.site]) if has_leaked else set())
