import json
import re

import pytest
import torch

from tests.cli.helpers import command
from tests.helpers import python, write
from tests.runners.pytest.helpers import run, summary

pytestmark = [pytest.mark.spawns, pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")]

HEADER = """
    import os, sys, unittest, torch
    import torch.distributed as dist
    from torch.testing._internal import common_distributed as common
    from compiler_testing import *

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    Ours = type("Nothing", (), {}) if os.environ.get("PLAIN") else CompilerTestCase
    del CompilerTestCase, InductorTestCase

    def double(x):
        return x * 2
"""
CONTINUOUS = (
    HEADER
    + """
    class T(BASES):
        world_size, guard_policy, allowed_leaks = 2, NpuGuardPolicy(disable_hasattr=True), "warn always"

        @classmethod
        def backend_str(cls, *device):
            return "gloo"

        def test_1_leaks(self):
            torch.compile(double, backend="eager")(torch.ones(1))
            torch.set_grad_enabled(False)
            torch.set_warn_always(True)
            torch.set_default_dtype([torch.float64, torch.float16][self.rank])

        def test_2_is_tidy(self):
            self.addCleanup(torch.set_printoptions, precision=4)
            torch.set_printoptions(precision=2)

        def test_3_is_as_alone(self):
            total = torch.ones(1, requires_grad=True).clone()
            self.assertEqual((total.dtype, total.requires_grad), (torch.float32, True))
            dist.all_reduce(total.detach())
            self.assertEqual(total.item(), 2)
            self.assertFalse(torch.is_warn_always_enabled())
            self.assertIsNotNone(get_installed_guard_filter())
            with assert_compiles():
                torch.compile(double, backend="eager")(torch.ones(1))
    """
)
OURS_FIRST, OURS_LAST = "Ours, common.{}", "common.{}, Ours"


def suite(folder, source, bases):
    write(folder, test_it=source.replace("BASES", bases))


def reports(output):
    return sorted(re.findall(r"Running \w+ \w+ (.*?): test_it.T.(\w+) \((.*)\)\n", output))


@pytest.mark.parametrize("bases", [OURS_FIRST, OURS_LAST])
def test_ranks_of_a_class_are_restored_and_each_leak_is_reported_once(tmp_path, bases):
    suite(tmp_path, CONTINUOUS, bases.format("MultiProcContinuousTest"))
    assert reports(python("-m", "unittest", "test_it.T", cwd=tmp_path, fork=True)) == [
        ("default dtype", "test_1_leaks", "torch.float32 -> torch.float16 on rank 1"),
        ("default dtype", "test_1_leaks", "torch.float32 -> torch.float64 on rank 0"),
        ("grad mode", "test_1_leaks", "True -> False on ranks 0, 1"),
    ]


def test_without_us_the_leak_breaks_a_later_test_and_the_plugin_says_that_it_cannot_help(tmp_path):
    suite(tmp_path, CONTINUOUS, OURS_FIRST.format("MultiProcContinuousTest"))
    output = run(tmp_path, "--compiler-isolate", "test_it.py::T", status=1, PLAIN=1)
    assert "FAILED test_it.py::T::test_3_is_as_alone" in output
    assert "The ranks of T are not isolated" in output
    assert summary(output) == []


def test_pytests_options_and_the_baseline_reach_the_ranks(tmp_path):
    suite(tmp_path, CONTINUOUS, OURS_FIRST.format("MultiProcContinuousTest"))
    (tmp_path / "pytest.ini").write_text("[pytest]\ncompiler_baseline = known.json")
    output = run(tmp_path, "--compiler-report=report.json", "test_it.py::T", status=1)
    assert "1 failed, 2 passed" in output
    assert [leak["ranks"] for leak in json.loads((tmp_path / "report.json").read_text())["leaks"]].count([0, 1]) == 1
    run(tmp_path, "test_it.py::T::test_1_leaks", COMPILER_TESTING_ACCEPT=1)
    assert "grad mode" in (tmp_path / "known.json").read_text()
    assert summary(run(tmp_path, "test_it.py::T::test_1_leaks")) == []


SPAWNED = (
    HEADER
    + """
    class T(BASES):
        world_size, guard_policy = 2, NpuGuardPolicy(disable_hasattr=True)

        def setUp(self):
            super().setUp()
            if self.id().endswith("exits"):
                self.special_return_code_checks[self.test_exits.__wrapped__] = 3
            self._spawn_processes()

        def test_leaks(self):
            os.environ["MASTER_ADDR"] = "localhost"
            dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
            self.assertIsNotNone(get_installed_guard_filter())
            if self.rank:
                torch.set_grad_enabled(False)

        def test_exits(self):
            sys.exit(3)
    """
)


@pytest.mark.parametrize("bases", [OURS_FIRST, OURS_LAST, "GuardPolicyMixin, GradModeMixin, common.{}"])
def test_ranks_of_a_test_have_the_policy_and_are_not_blamed_for_their_group(tmp_path, bases):
    suite(tmp_path, SPAWNED, bases.format("MultiProcessTestCase"))
    output = python("-m", "unittest", "test_it.T", cwd=tmp_path, fork=True)
    assert reports(output) == [("grad mode", "test_leaks", "True -> False on rank 1")]


def test_own_process_in_a_new_interpreter_still_has_ranks(tmp_path):
    more = """
    import threading
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    T.own_process = True
    """
    suite(tmp_path, SPAWNED + more, OURS_FIRST.format("MultiProcessTestCase"))
    output = python("-m", "unittest", "test_it.T.test_leaks", cwd=tmp_path, fork=True)
    assert reports(output) == [("grad mode", "test_leaks", "True -> False on rank 1")]


def test_leaks_command_gives_the_rank(tmp_path):
    suite(tmp_path, SPAWNED, OURS_FIRST.format("MultiProcessTestCase"))
    leaks = command(tmp_path, "leaks", "test_it.T.test_leaks")[1]["leaks"]
    assert [(leak["state"], leak["ranks"]) for leak in leaks if leak["kind"] == "test"] == [("grad mode", [1])]


@pytest.mark.parametrize("bases", [OURS_FIRST, OURS_LAST])
def test_threads(tmp_path, bases):
    source = """
    class T(BASES):
        world_size, guard_policy = 2, NpuGuardPolicy(disable_hasattr=True)

        def setUp(self):
            super().setUp()
            self._spawn_threads()

        def test_1_leaks(self):
            torch.set_default_dtype(torch.float64)
            if self.rank:
                torch.set_grad_enabled(False)

        def test_2_is_as_alone(self):
            total = torch.ones(1)
            dist.all_reduce(total)
            self.assertEqual((total.item(), total.dtype), (2, torch.float32))
            self.assertIsNotNone(get_installed_guard_filter())
            self.assertFalse(torch._dynamo.config.log_compilation_metrics)
    """
    suite(tmp_path, HEADER + source, bases.format("MultiThreadedTestCase"))
    assert reports(python("-m", "unittest", "test_it.T", cwd=tmp_path, fork=True)) == [
        ("default dtype", "test_1_leaks", "torch.float32 -> torch.float64"),
        ("grad mode", "test_1_leaks", "True -> False on rank 1"),
    ]


def test_process_that_a_test_starts_reuses_kernels_but_no_graph(tmp_path):
    source = """
    import glob, torch._inductor.codecache

    def work(rank):
        torch.compile(double)(torch.ones(4))
        assert not torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"], "served an earlier graph"

    def kernels():
        return {path: os.stat(path).st_mtime for path in glob.glob(f"{torch._inductor.codecache.cache_dir()}/*/*.so")}

    class T(Ours, unittest.TestCase):
        def test_1(self):
            torch.multiprocessing.spawn(work)

        def test_2(self):
            before = kernels()
            torch.multiprocessing.spawn(work)
            self.assertTrue(before)
            self.assertLessEqual(before.items(), kernels().items())
    """
    write(tmp_path, test_it=HEADER + source)
    python("-m", "unittest", "test_it.T", cwd=tmp_path, fork=True)
    assert "served an earlier graph" in python(
        "-m", "unittest", "test_it.T", cwd=tmp_path, status=1, PLAIN=1, fork=True
    )
