"""The end of a run under unittest's text runner."""

import io
import json
import os
import unittest

import pytest
import torch

from compiler_testing import CompilerTestCase, isolated
from tests.helpers import messages


def run(*classes, **options):
    suite = unittest.TestSuite(map(unittest.defaultTestLoader.loadTestsFromTestCase, classes))
    return unittest.TextTestRunner(io.StringIO(), **options).run(suite)


def many(body, count=60, **members):
    return type("T", (CompilerTestCase,), {f"test_{number:02}": body for number in range(count)} | members)


def no_grad(_):
    torch.set_grad_enabled(False)


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_REPORT", str(tmp_path / "new" / "report.json"))
    return lambda: json.loads((tmp_path / "new" / "report.json").read_text())


def test_one_cause_is_summed_up(caplog):
    assert run(many(no_grad)).wasSuccessful()
    *warnings, summary = messages(caplog)
    assert [text.partition(":")[0] for text in warnings] == ["Running test changed grad mode"] * 3
    assert "grad mode: left by 60 owners" in summary
    assert "To get all 60, set COMPILER_TESTING_REPORT=FILE" in summary


def test_few_leaks_need_no_summary_and_each_run_counts_anew(caplog):
    for _ in range(2):
        run(many(no_grad, 3))
    assert len(messages(caplog)) == 6


def test_block_is_always_logged_as_its_test_may_assert_that():
    def test(self):
        with self.assertLogs("compiler_testing"), isolated():
            no_grad(self)

    assert run(many(test, 6)).wasSuccessful()


def test_report_has_the_leaks_and_the_failures_of_any_class(report):
    class Plain(unittest.TestCase):
        def test_chained(self):
            try:
                raise KeyError("first")
            except KeyError as error:
                raise ValueError("second\nand more") from error

        def test_subtests(self):
            for number in range(2):
                with self.subTest(number):
                    self.fail(f"number {number}")

    class Broken(many(no_grad, 2)):
        setUpClass = classmethod(lambda _: 1 / 0)

    run(Plain, many(no_grad, 5), Broken)
    assert (report()["runner"], report()["tests"], len(report()["leaks"])) == ("unittest", 7, 5)
    found = [entry["message"] for entry in report()["not_passed"]]
    assert found == ["ValueError: second", "ZeroDivisionError: division by zero", "AssertionError: number 0"]


def test_run_that_stops_early_is_incomplete(report):
    run(many(lambda self: self.fail(), 2), failfast=True)
    assert not report()["complete"]


def test_report_that_cannot_be_written_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPILER_TESTING_REPORT", str(tmp_path))
    ((_, text),) = run(many(lambda _: None, 1)).errors
    assert "could not be written" in text


def test_report_is_replaced_in_one_step(report, monkeypatch):
    run(many(no_grad, 1))
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    assert not run(many(no_grad, 2)).wasSuccessful()
    assert report()["tests"] == 1
