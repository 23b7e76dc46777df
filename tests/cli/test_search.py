"""The search, on a pool that only pretends to run tests."""

import dataclasses
import os
import random
import sys

import pytest

from compiler_testing.cli import protocol
from compiler_testing.cli.order import OrderSearch
from compiler_testing.cli.protocol import Invocation, Mode
from compiler_testing.cli.suite import Suite
from compiler_testing.cli.trial import Trial
from compiler_testing.report.events import CRASHED, FAILED, PASSED, Ended


@dataclasses.dataclass
class Fake:
    kind: str = "healthy"
    #: The tests that together decide its result.
    causes: frozenset = frozenset()
    runs: int = 0

    def outcome(self, ran):
        self.runs += 1
        is_reached = self.causes <= ran
        fails = {"polluted": is_reached, "dependent": not is_reached, "broken": True, "flaky": self.runs % 2}
        if self.kind == "crashes" or (self.kind == "crashes if polluted" and is_reached):
            return CRASHED
        return FAILED if fails.get(self.kind) else PASSED


class FakePool:
    fork, count = True, 0

    def __init__(self, fakes):
        self.fakes = fakes
        self.all = tuple(protocol.Test(name, name, f"m{int(name[1:]) // 7}", "", (name, 0)) for name in fakes)

    def start_server(self, invocation):
        pass

    def stop_server(self):
        pass

    def run(self, jobs, on_progress=lambda _: None):
        for job in jobs:
            self.count += 1
            trial = self._trial(job)
            on_progress(trial)
            yield trial

    def _trial(self, job):
        trial, ran = Trial(job), set()
        trial.take(protocol.Loaded(job.tests or self.all, job.invocation))
        for test in trial.waiting():
            if job.mode is Mode.INSPECT and test == job.until:
                trial.take(protocol.Left({name: f"state of {name}" for name in sorted(ran)}))
                ran -= set(job.names)
            trial.take(protocol.Started(test))
            outcome = self.fakes[test].outcome(set() if job.mode is Mode.EACH_ALONE else ran)
            if outcome == CRASHED and job.mode is not Mode.EACH_ALONE:
                trial.cut_short(CRASHED, "")
                return trial
            trial.take(Ended(test, outcome))
            ran.add(test)
        trial.take(protocol.Finished())
        return trial


def random_suite(rng):
    fakes = {f"t{index:02}": Fake() for index in range(rng.randint(2, 30))}
    for name, fake in fakes.items():
        usable = [other for other in fakes if other < name and not fakes[other].kind.startswith("crashes")]
        kinds = [
            "broken",
            "flaky",
            "crashes",
            *(["polluted", "dependent", "crashes if polluted"] * 2 if usable else []),
        ]
        if rng.random() < 0.3:
            fake.kind = rng.choice(kinds)
            if fake.kind not in kinds[:3]:
                fake.causes = frozenset(rng.sample(usable, min(len(usable), rng.randint(1, 3))))
    return fakes


def searched(fakes, **options):
    search = OrderSearch(Suite(FakePool(fakes), Invocation("unittest", ())), **options)
    search.run()
    assert search.not_run() == []
    return search.document()


@pytest.mark.parametrize("seed", range(150))
def test_each_verdict_is_right(seed):
    fakes = random_suite(random.Random(seed))
    report = searched(fakes)
    findings = {finding["test"]: finding for finding in report["findings"]}
    assert report["tests"] == len(fakes)
    assert [entry["test"] for entry in report["always_fail"]] == [
        name for name, fake in fakes.items() if fake.kind in ("broken", "crashes")
    ]
    for name, fake in fakes.items():
        if fake.causes:
            found = findings.pop(name)
            assert (found["kind"], found["confirmed"]) == (fake.kind.rpartition(" ")[2], True)
            assert found["culprits"] == sorted(fake.causes)
            assert found["state"] in [[f"state of {cause}"] for cause in fake.causes]  # restoring any one cures it
        elif fake.kind == "flaky" and name in findings:  # it may have passed both times that it was run
            assert findings.pop(name)["kind"] == "flaky"
        elif fake.kind == "flaky":
            assert fake.runs <= 2 + sum(other.kind.startswith("crashes") for other in fakes.values())
    assert findings == {}


def test_shuffling_finds_what_the_order_hides_and_can_be_repeated(monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))
    fakes = {"t00": Fake("polluted", frozenset({"t09"})), **{f"t{index:02}": Fake() for index in range(1, 10)}}
    assert searched(fakes)["findings"] == []
    report = searched(fakes, shuffles=8, seed=1)
    (found,) = report["findings"]
    assert (found["culprits"], found["command"], report["seed"]) == (["t09"], "python -m unittest t09 t00", 1)
    assert found["shuffle"] and searched(fakes, shuffles=8, seed=1) == report
