"""The survey's rows, its evidence for a baseline, and its texts."""

import json

import pytest

from compiler_testing.report.report import Report
from compiler_testing.report.survey import Break, Judgement, Surveyed, SurveyScope, rows_of
from compiler_testing.report.survey_text import summary, support_table

PASSED, UNCHECKED = Judgement("passed"), Judgement("unchecked", "its calls raise")
BREAKING = PASSED._replace(graph_breaks=(Break("lib/a.py", 3, "f", "Branching: more", "use cond"),))
SCOPE = SurveyScope(("lib",), "aot_eager", ())


@pytest.fixture
def settle(tmp_path):
    """Takes (test, variant, judgement) for each call of one function, and gives the failures and the fixed."""

    def settle(*calls, accept=False):
        report = Report()
        for test, variant, found in calls:
            exported = UNCHECKED if found is UNCHECKED else PASSED
            report.add(Surveyed("lib.f", test, variant, str(tmp_path / "known.json"), found, exported))
        report.add(SCOPE)
        fixed = [line for line in report.settle_baselines(accept) if "fixed: " in line]
        return [entry for _, entry in report.survey_failures], len(fixed)

    settle(("a", "1", PASSED), ("b", "2", BREAKING), accept=True)
    settle.entries = lambda: json.loads((tmp_path / "known.json").read_text())["owners"]["lib.f"]
    return settle


def test_shard_neither_fails_nor_drops_an_entry(settle):
    before = settle.entries()
    for calls in ([("a", "1", PASSED)], [("c", "3", UNCHECKED)], [("c", "1", Judgement("unsupported"))]):
        assert settle(*calls) == ([], 0)
        settle(*calls, accept=True)
        assert settle.entries() == before


def test_entry_is_fixed_once_all_its_calls_are_checked_again(settle):
    assert settle(("a", "1", PASSED), ("b", "2", PASSED)) == ([], 1)


@pytest.mark.parametrize(
    "call, entry",
    [
        (("a", "1", UNCHECKED), "compile: unchecked"),
        (("new", "3", Judgement("unsupported")), "compile: unsupported"),
        (("renamed", "1", Judgement("wrong")), "compile: wrong"),
        (
            ("b", "2", BREAKING._replace(graph_breaks=BREAKING.graph_breaks * 2)),
            "graph break in f of lib/a.py: Branching #2",
        ),
    ],
)
def test_what_is_new_fails(settle, call, entry):
    assert entry in settle(call)[0]


def test_summary_fits_a_screen_and_starts_with_the_most_costly_break():
    calls = []
    for number in range(500):
        breaks = (Break("lib/a.py", number % 50 if number < 400 else 7, "f", "x" * 900, "y" * 900),)
        calls.append(Surveyed(f"lib.f{number}", "t", "1", None, Judgement("wrong", "z" * 900, "here", breaks), PASSED))
    lines = summary(rows_of(calls, [SCOPE]), [SCOPE])
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 160
    assert next(line for line in lines if "lib/a.py" in line).startswith("  108  lib/a.py:7")


def test_names_and_reasons_stay_text_in_markdown():
    found = Judgement("unsupported", "a | b\n<script>*x*</script> [y](z) `w`")
    table = support_table(rows_of([Surveyed("lib.__f__", "t", "1", None, found, PASSED)], [SCOPE]), [SCOPE])
    assert table.splitlines()[-1] == (
        r"| lib.\_\_f\_\_ | unsupported | 0 | passed |  | a \| b \<script\>\*x\*\</script\> \[y\](z) \`w\` |"
    )


def test_own_wrong_export_is_not_mixed_with_the_pass_of_an_enclosing_module():
    own = Surveyed("lib.Part", "a", "1", None, UNCHECKED, Judgement("wrong"))
    whole = Surveyed("lib.Whole", "b", "2", None, PASSED, PASSED, inner=("lib.Part",))
    row, _ = rows_of([own, whole], [SCOPE])
    assert (row["compile"], row["export"], row["part_of"]) == ("unchecked", "wrong", None)


def test_secret_parameter_of_a_test_stays_out_of_the_baseline(settle, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "s3cr3t-value")
    settle(("c[s3cr3t-value]", "3", PASSED), accept=True)
    assert "checked with c[<hidden>] (variant 3)" in settle.entries()
    assert settle(("c[s3cr3t-value]", "3", Judgement("unsupported")))[0] == ["compile: unsupported"]


def test_run_without_any_test_that_the_baseline_names_says_so(settle, tmp_path):
    report = Report()
    report.add(Surveyed("lib.f", "renamed", "1", str(tmp_path / "known.json"), BREAKING, PASSED))
    report.add(SCOPE)
    assert "Only a wrong result counts for 1 callable(s), such as lib.f" in report.settle_baselines(False)[0]


def test_summary_starts_with_the_wrong_result_that_is_new():
    report = Report()
    for name in "abcdefgz":
        report.add(Surveyed(name, "t", "1", None, Judgement("wrong", "differs"), PASSED))
    report.add(SCOPE)
    report.survey_failures["z", "compile: wrong"] = None
    assert next(line for line in report.survey_summary() if "is wrong" in line) == "compile is wrong: z"
