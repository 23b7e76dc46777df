"""``order`` imports a project once, and that changes no verdict."""

import pytest

from tests.cli.helpers import command, shell
from tests.helpers import write

pytestmark = pytest.mark.spawns

RUNNERS = pytest.mark.parametrize("runner", [[], ["--pytest"]])
PROJECT = """
    import os
    with open("imports", "a") as log:
        log.write(".")
    MODE = os.environ.get("MODE", "a")
"""


def module(head, **bodies):
    tests = "".join(f"    def {name}(self): {body}\n" for name, body in bodies.items())
    return f"import unittest\n{head}\nclass T(unittest.TestCase):\n{tests}"


def verdicts(report):
    def short(test):
        return test.replace("::", ".").rpartition(".")[2]

    return [(short(f["test"]), f["kind"], [*map(short, f["culprits"])], f["confirmed"]) for f in report["findings"]]


@RUNNERS
def test_one_import_for_the_search_and_two_to_confirm_a_cause_with_its_victims(tmp_path, runner):
    victims = {f"test_{n}": "self.assertEqual(project.MODE, 'a')" for n in range(3)}
    write(
        tmp_path,
        project=PROJECT,
        helper="import project",
        test_a=module("import project", test_sets="project.MODE = 'b'"),
        test_b=module("from helper import project", **victims),
        test_c=module("import sys", test_stranger="pass"),
    )
    output, report = command(tmp_path, "order", *runner)
    assert verdicts(report) == [(name, "polluted", ["test_sets"], True) for name in victims]
    assert (tmp_path / "imports").read_text() == "..."
    assert "3 tests pass alone and fail in the suite, for one cause:" in output
    (line,) = {finding["command"] for finding in report["findings"]}
    assert output.count(line) == 1
    rerun = shell(tmp_path, line)
    assert "failures=3" in rerun.stderr or "3 failed" in rerun.stdout


@RUNNERS
def test_module_gets_no_import_that_it_would_not_have_alone(tmp_path, runner):
    write(
        tmp_path,
        project=PROJECT,
        test_a=module("import project", test_a="pass"),
        test_b=module("import project", test_b="pass"),
        test_c=module("import os\nos.environ['MODE'] = 'c'\nimport project", test_c="assert project.MODE == 'c'"),
        test_d=module("import sys", test_d="assert 'project' not in sys.modules"),
    )
    report = command(tmp_path, "order", *runner)[1]
    assert [verdict[:2] for verdict in verdicts(report)] == [("test_c", "polluted"), ("test_d", "polluted")]


@RUNNERS
def test_tests_in_packages_of_their_own(tmp_path, runner):
    for folder in ("project", "tests", "tests/x", "tests/y"):
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, __init__=PROJECT if folder == "project" else "")
    write(tmp_path / "tests/x", test_a=module("import project", test_a="pass"))
    write(tmp_path / "tests/y", test_b=module("import project", test_b="assert False"))
    command(tmp_path, "order", *runner, status=0)
    assert (tmp_path / "imports").read_text() == "."


def test_what_a_conftest_sets_up_is_torn_down_once_and_its_folder_is_not_shared(tmp_path):
    conftest = """
        import os, shutil, tempfile

        def pytest_configure():
            os.environ["HOME_OF_MODELS"] = tempfile.mkdtemp()

        def pytest_unconfigure():
            shutil.rmtree(os.environ["HOME_OF_MODELS"])
    """
    head = "import os\nfolder = os.environ['HOME_OF_MODELS']"
    tests = module(head, test_1="os.mkdir(f'{folder}/model')", test_2="assert not os.listdir(folder)")
    write(tmp_path, conftest=conftest, test_it=tests)
    output, report = command(tmp_path, "order", "--pytest")
    assert verdicts(report) == [("test_2", "polluted", ["test_1"], True)]
    assert "tests write to a folder that the suite makes when it loads" in output


def test_project_that_starts_a_thread_is_imported_again_and_the_run_says_so(tmp_path):
    project = "import threading\nseen = []\nthreading.Thread(target=threading.Event().wait, daemon=True).start()"
    tests = module("from project import seen", test_1="seen.append(1)", test_2="assert not seen")
    write(tmp_path, project=project, test_it=tests)
    output, report = command(tmp_path, "order")
    assert verdicts(report) == [("test_2", "polluted", ["test_1"], True)]
    assert "is running" in output.partition("which is slow, because:")[2]


@pytest.mark.parametrize("run", ["super().run(result, debug)", "[test(result) for test in self]"])
def test_suite_of_the_users_own_class_and_unittests_warning_filter(tmp_path, run):
    source = f"""
        import unittest, warnings
        SERVER = {{}}

        class WithServer(unittest.TestSuite):
            def run(self, result, debug=False):
                SERVER["requests"] = 0
                {run}

        class T(unittest.TestCase):
            def test_culprit(self):
                SERVER["requests"] += 1

            def test_victim(self):
                with warnings.catch_warnings(record=True) as caught:
                    warnings.warn("old", DeprecationWarning)
                self.assertEqual((len(caught), SERVER["requests"]), (1, 0))

        def load_tests(loader, tests, pattern):
            return WithServer(test for suite in tests for test in suite)
    """
    write(tmp_path, test_it=source)
    report = command(tmp_path, "order", "test_it")[1]
    assert verdicts(report) == [("test_victim", "polluted", ["test_culprit"], True)]
    assert "(1, 1) != (1, 0)" in shell(tmp_path, report["findings"][0]["command"]).stderr


def test_command_runs_with_a_dot_in_a_name_and_no_python_on_the_path(tmp_path):
    source = module("seen = []", test_victim="assert not seen, 'polluted'")
    write(tmp_path, test_it=source + "setattr(T, 'test_lr_0.1[*]', lambda self: seen.append(1))")
    (finding,) = command(tmp_path, "order", PATH="/nowhere")[1]["findings"]
    assert not finding["command"].startswith("python ")
    assert "AssertionError: polluted" in shell(tmp_path, finding["command"]).stderr


def test_no_command_is_printed_for_ids_that_change(tmp_path):
    source = """
        import uuid, pytest
        seen = []

        @pytest.mark.parametrize("key", [str(uuid.uuid4())])
        def test_culprit(key): seen.append(1)

        def test_victim(): assert not seen
    """
    write(tmp_path, test_it=source)
    output, report = command(tmp_path, "order", "--pytest")
    assert report["findings"][0]["command"] is None
    assert "No command selects these tests" in output
