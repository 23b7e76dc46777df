import pytest

from tests.cli.helpers import command, shell
from tests.helpers import write

pytestmark = pytest.mark.spawns

SUITE = """
    import os, pathlib, time, unittest
    import torch

    flags = set()

    def marker(x):
        return x + torch.compiler.is_compiling()

    def compiles(*sizes):
        compiled = torch.compile(marker, backend="eager", dynamic=False)
        return all(compiled(torch.zeros(size)).all() for size in sizes)

    class T(unittest.TestCase):
        def test_01_fills_the_cache(self): self.assertTrue(compiles(*range(2, 10)))
        def test_02_sets_a(self): flags.add("a")
        def test_03_crashes(self): os._exit(3)
        def test_04_polluter(self): torch.set_default_dtype(torch.float64)
        def test_05_innocent(self): torch.set_printoptions(precision=2)
        def test_06_sets_b(self): flags.add("b")
        def test_07_victim(self): self.assertEqual(torch.ones(1).dtype, torch.float32)
        def test_08_needs_both(self): self.assertFalse(flags >= {"a", "b"})
        def test_09_relies_on_a(self): self.assertIn("a", flags)
        def test_10_over_the_limit(self): self.assertTrue(compiles(11))
        def test_11_always_fails(self): self.fail("always")

        def test_15_flaky(self):
            with open("runs", "a") as runs:
                runs.write("x")
                self.assertTrue(runs.tell() % 2)

        def test_13_crashes_after_b(self):
            if "b" in flags:
                os.abort()

        @unittest.skip("skipped")
        def test_14_skipped(self): pass
"""


def short(test):
    return test.rpartition("test_")[2][:2]


@pytest.mark.parametrize("runner", [[], ["--pytest"]])
def test_explains_each_kind_of_dependence(tmp_path, runner):
    write(tmp_path, test_it=SUITE)
    output, report = command(tmp_path, "order", *runner)
    findings = {short(finding["test"]): finding for finding in report["findings"]}
    assert {name: (f["kind"], [*map(short, f["culprits"])], f["confirmed"]) for name, f in findings.items()} == {
        "07": ("polluted", ["04"], True),
        "08": ("polluted", ["02", "06"], True),
        "09": ("dependent", ["02"], True),
        "10": ("polluted", ["01"], True),
        "15": ("flaky", [], False),
        "13": ("polluted", ["06"], True),
    }
    assert [short(entry["test"]) for entry in report["always_fail"]] == ["03", "11"]
    assert findings["07"]["state"] == ["default dtype: torch.float32 -> torch.float64"]
    assert findings["08"]["state"] == findings["08"]["left"] == [] and "may not be torch's" in output
    assert findings["10"]["state"][0].startswith("Dynamo's cache for marker")
    assert findings["07"]["command"] in output and shell(tmp_path, findings["07"]["command"]).returncode == 1
    if not runner:
        assert findings["07"]["command"] == "python -m unittest test_it.T.test_04_polluter test_it.T.test_07_victim"


PAIR = """
    import unittest
    flags = []

    class T(unittest.TestCase):
        pass

    setattr(T, "test_a [it's \\"odd\\"]", lambda self: flags.append(1))
    T.test_b = lambda self: self.assertFalse(flags)
"""


@pytest.mark.parametrize(
    "target, options",
    [("sub dir", ["--no-fork"]), ("package/test_it.py", []), ("package.test_it.T", ["--jobs", "1"]), ("package", [])],
)
def test_targets_and_quoting(tmp_path, target, options):
    (folder := tmp_path / ("sub dir" if " " in target else "package")).mkdir()
    write(folder, test_it=PAIR, **({} if " " in target else {"__init__": ""}))
    (finding,) = command(tmp_path, "order", target, *options)[1]["findings"]
    rerun = shell(tmp_path, finding["command"])
    assert "Ran 2 tests" in rerun.stderr and "failures=1" in rerun.stderr


def test_pytest_ids_options_and_another_root(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -x -n 2\n")
    (folder := tmp_path / "inner").mkdir()
    source = """
        import pytest
        seen = []

        def test_deselected():
            seen.append(0)

        @pytest.mark.parametrize("text", ["it's a \\"test\\"", "$HOME [1]"])
        def test_chosen(text):
            seen.append(text)
            assert len(seen) == 1
    """
    write(folder, test_it=source)
    victim = "test_it.py::test_chosen[$HOME [1]]"
    (finding,) = command(folder, "order", "--pytest", "--test", victim, "test_it.py", "--", "-k", "chosen")[1][
        "findings"
    ]
    assert finding["culprits"] == ['test_it.py::test_chosen[it\'s a "test"]']
    assert "1 failed, 1 passed" in shell(folder, finding["command"]).stdout


def test_pollution_on_import_of_a_later_module_and_by_a_class_fixture(tmp_path):
    write(
        tmp_path,
        test_a="""
        import unittest, torch

        class A(unittest.TestCase):
            def test(self):
                self.assertEqual(torch.get_default_dtype(), torch.float32)
                torch.set_grad_enabled(False)

        class B(unittest.TestCase):
            @classmethod
            def setUpClass(cls):
                assert not torch.is_warn_always_enabled()

            def test(self):
                pass
        """,
        test_b="""
        import unittest, torch
        torch.set_default_dtype(torch.float64)
        torch.set_warn_always(True)

        class C(unittest.TestCase):
            def test(self):
                pass
        """,
    )
    findings = command(tmp_path, "order")[1]["findings"]
    assert [(f["test"], f["culprits"]) for f in findings] == [(f"test_a.{c}.test", ["test_b.C.test"]) for c in "AB"]
    assert "default dtype: torch.float32 -> torch.float64, on import of test_b" in findings[0]["state"]


def test_stops_forking_for_a_suite_that_configures_torch_before_importing_it(tmp_path):
    source = """
        import os, unittest
        os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch._dynamo

        class T(unittest.TestCase):
            def test(self):
                self.assertTrue(torch._dynamo.config.verbose)
    """
    write(tmp_path, test_it=source)
    assert command(tmp_path, "order", status=0, fork=False)[1]["always_fail"] == []


def test_trials_do_not_share_graph_caches(tmp_path):
    source = """
        import unittest, torch

        class T(unittest.TestCase):
            def test(self):
                torch.compile(lambda x: x @ x)(torch.eye(2))
                self.assertEqual(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"], 1)
    """
    write(tmp_path, test_it=source)
    report = command(tmp_path, "order", status=0)[1]
    assert (report["tests"], report["findings"], report["always_fail"]) == (1, [], [])
