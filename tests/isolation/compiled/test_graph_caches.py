import os
import sys
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder
from torch._inductor.codecache import FxGraphCache, write
from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir
from torch._inductor.utils import fresh_cache

from compiler_testing import CompilerTestCase, InductorTestCase, isolated
from tests.helpers import problems, python, run_classes, script


def compile_once():
    torch._dynamo.reset()
    counters.clear()
    torch.testing.assert_close(torch.compile(lambda x: x * 3 + 1)(torch.ones(4)), torch.full((4,), 4.0))
    return counters["inductor"]["fxgraph_cache_hit"] + counters["aot_autograd"]["autograd_cache_hit"] > 0


@pytest.mark.parametrize("base", [unittest.TestCase, CompilerTestCase, InductorTestCase])
def test_no_test_is_served_an_earlier_graph(base):
    hits, folders = [], []

    class T(base):
        def check(self):
            hits.append((compile_once(), compile_once()))
            folders.append(FxGraphCache._get_tmp_dir())

        test_1 = test_2 = check

    assert problems(run_classes(T)) == []
    assert hits == [(False, True), (base is unittest.TestCase, True)]
    assert os.path.exists(folders[1]) == (base is unittest.TestCase)


def test_inductor_test_case_turns_the_graph_caches_on():
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    hits = []
    for base in (CompilerTestCase, InductorTestCase):
        run_classes(type("T", (base,), {"test": lambda self: hits.append(compile_once() or compile_once())}))
    assert hits == [False, True]
    assert not torch._inductor.config.fx_graph_cache


@pytest.mark.spawns
def test_inductor_test_case_says_when_it_cannot(tmp_path):
    source = "from compiler_testing import InductorTestCase as T; T.setUpClass(); T.tearDownClass()"
    assert "an environment variable forces it" in script(tmp_path, source, TORCHINDUCTOR_FX_GRAPH_CACHE=0)


def test_kernel_is_built_once_for_all_tests(monkeypatch):
    with isolated():
        compile_once()
    monkeypatch.setattr(cpp_builder, "run_compile_cmd", mock.Mock(side_effect=AssertionError("built again")))
    with isolated():
        assert not compile_once()


def test_cache_directory_is_left_alone_and_its_files_stay():
    directory = cache_dir()
    with isolated():
        assert cache_dir() == directory
        package = Path(write(os.urandom(8).hex(), "pt2")[1])
    assert package.exists()
    package.unlink()


def test_directory_that_a_test_chooses_has_torchs_own_layout():
    with isolated("fail"), fresh_cache():
        assert FxGraphCache._get_tmp_dir() == os.path.join(cache_dir(), "fxgraph")


@pytest.mark.parametrize("keep_state, compiles", [((), 2), ("Inductor's cache folder", 1)])
def test_profile_of_dynamic_shapes_is_not_shared(keep_state, compiles):
    def double(x):
        return x * 2

    for _ in range(2):
        with isolated(keep_state=keep_state), torch.compiler.config.patch(job_id="a job"):
            for size in (2, 3):
                torch.compile(double, backend="eager")(torch.ones(size))
            made = counters["stats"]["unique_graphs"]
    assert made == compiles


@pytest.mark.spawns
def test_process_that_a_test_starts_is_served_no_earlier_graph(tmp_path):
    code = """
import torch
torch.compile(lambda x: x.view(-1))(torch.ones(2, 2))
print("hits:", torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""

    def run():
        return python("-c", code, TORCH_COMPILE_CACHE_KEY_TAG=os.environ["TORCH_COMPILE_CACHE_KEY_TAG"])

    with isolated():
        assert "hits: 0" in run()
        assert "hits: 1" in run()
    with isolated():
        assert "hits: 0" in run()


def test_each_scope_runs_its_own_ahead_of_time_weights():
    for weight in (2.0, 3.0):
        with isolated():
            model, x = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), torch.ones(1, 1)
            model.weight.fill_(weight)
            library = torch._inductor.aot_compile(torch.export.export(model, (x,)).module(), (x,))
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(library, 1)
            assert runner.run([x])[0].item() == weight


@pytest.mark.parametrize("how", ["cleared", "from the class", "from the import"])
def test_changing_the_whole_environment_shares_no_graph_and_is_no_leak(how, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())  # clearing one of the user's own is a leak
    hits, copies = [], {"cleared": {"PATH": os.environ["PATH"]}, "from the import": dict(os.environ)}
    cleared = os.environ.keys() - {"TORCHINDUCTOR_CACHE_DIR", TAG} if how == "cleared" else []

    class T(CompilerTestCase):
        on_leak = "fail"
        allowed_leaks = [f"os.environ[{name!r}]" for name in cleared]

        @classmethod
        def setUpClass(cls):
            copies["from the class"] = dict(os.environ)
            cls._exit_stack.enter_context(mock.patch.dict(os.environ))

        def test_1(self):
            os.environ.clear()
            os.environ.update(copies[how])
            torch.compile(lambda x: x.view(-1))(torch.ones(2, 2))
            hits.append(counters["inductor"]["fxgraph_cache_hit"])

        test_2 = test_1

    assert (problems(run_classes(T)), hits) == ([], [0, 0])


def test_pointing_the_cache_elsewhere_is_a_leak(tmp_path):
    with isolated("ignore") as scope:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    assert [leak.name for leak in scope.leaks] == ["os.environ['TORCHINDUCTOR_CACHE_DIR']"]


@pytest.mark.spawns
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_child_that_exits_leaves_the_folder_and_reports_nothing(tmp_path):
    source = """
        import os, sys, torch
        from torch._inductor.codecache import FxGraphCache
        from compiler_testing import isolated

        with isolated():
            os.makedirs(mine := FxGraphCache._get_tmp_dir())
            if not (child := os.fork()):
                torch.set_grad_enabled(False)
                sys.exit(0)
            os.waitpid(child, 0)
            assert os.path.isdir(mine)
        assert not os.path.exists(mine)

        isolated().__enter__()
        os.makedirs(left_open := FxGraphCache._get_tmp_dir())
        print(left_open)
    """
    output = script(tmp_path, source, fork=True)
    assert "Running" not in output and not os.path.exists(output.splitlines()[-1])


def test_relative_cache_directory_is_isolated_and_no_leak(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "cache")
    with isolated("fail"):
        assert Path(FxGraphCache._get_tmp_dir()).is_relative_to(tmp_path / "cache" / "compiler_testing")


def test_block_inside_a_tests_own_directory_does_not_end_the_tests_isolation(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with isolated("fail"):
        with fresh_cache(), isolated():
            pass
        assert Path(FxGraphCache._get_tmp_dir()).is_relative_to(tmp_path / "compiler_testing")


TAG = "TORCH_COMPILE_CACHE_KEY_TAG"


def test_inner_block_leaves_the_environment_as_it_was():
    before = dict(os.environ)
    with isolated():
        assert os.environ[TAG] != before[TAG]
    assert dict(os.environ) == before


def test_users_own_tag_is_left_alone_and_is_watched():
    with isolated("ignore") as scope:
        os.environ[TAG] = "mine"
        with isolated():
            assert os.environ[TAG] == "mine"
        assert os.environ[TAG] == "mine"
    assert [leak.name for leak in scope.leaks] == [f"os.environ[{TAG!r}]"]


def compile_in_own_directory():
    with fresh_cache():
        torch.compile(lambda x: x.view(-1))(torch.ones(2, 2))
        return dict(os.environ)


def save_artifacts():
    torch.compiler.save_cache_artifacts()
    return dict(os.environ)


@pytest.mark.parametrize("share", [compile_in_own_directory, save_artifacts])
def test_children_of_a_test_that_shares_its_graphs_get_no_tag(share):
    with isolated("fail"):
        assert TAG in os.environ
        assert TAG not in share()
