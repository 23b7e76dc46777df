import os
import shlex
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder
from torch._inductor.codecache import CppCodeCache

from compiler_testing import CompilerTestCase, InductorTestCase, isolated
from compiler_testing.state.inductor import folder, store
from compiler_testing.state.inductor.inputs import Build
from tests.helpers import problems, run_classes, script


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
            folders.append(os.environ["TORCHINDUCTOR_CACHE_DIR"])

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


@pytest.fixture
def builds(monkeypatch):
    """The kernels that the C++ compiler is run on."""
    commands, run = [], cpp_builder.run_compile_cmd

    def counting(command, cwd):
        commands.extend([command] if ".main.cpp" in command else [])
        run(command, cwd)

    monkeypatch.setattr(cpp_builder, "run_compile_cmd", counting)
    return commands


def test_kernels_are_reused_unless_damaged_or_switched_off(builds, tmp_path, monkeypatch):
    def count():
        builds.clear()
        with isolated():
            compile_once()
        return len(builds)

    monkeypatch.setenv(store.VARIABLE, str(tmp_path))
    assert (count(), count()) == (1, 0)
    (entries,) = tmp_path.iterdir()
    assert torch.__version__ in entries.name
    for entry in entries.iterdir():
        entry.write_bytes(entry.read_bytes()[:1000])
    assert (count(), count()) == (1, 0)
    monkeypatch.setenv(store.VARIABLE, "off")
    assert count() == 1


def build_in(workdir, where, source, run, flags="", header=None):
    """Stands for a compiler, which lists the files that it read."""
    workdir.mkdir()
    (workdir / "a.cpp").write_text(source)
    target = workdir / "a.so"

    def compiler(listing):
        run(target)
        if listing:
            Path(listing).write_text(f"a.so: {shlex.quote(f'{workdir}/a.cpp')} {header or ''}")

    command = f"c++ {shlex.quote(f'{workdir}/a.cpp')} {flags} -o {shlex.quote(str(target))}"
    store.build(str(where), str(workdir), Build(command, str(target), "v1", None, compiler))
    return target.read_bytes()


def test_store_is_addressed_by_content(tmp_path):
    results = [
        build_in(tmp_path / f"dir {index}", tmp_path / "store", source, lambda t, i=index: t.write_bytes(b"%d" % i))
        for index, source in enumerate(["x", "y", "x"])
    ]
    assert results == [b"0", b"1", b"0"]


def test_build_that_is_cut_short_leaves_nothing_in_the_store(tmp_path):
    def killed(target):
        target.write_bytes(b"half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_in(tmp_path / "a", tmp_path / "store", "x", killed)
    assert build_in(tmp_path / "b", tmp_path / "store", "x", lambda target: target.write_bytes(b"whole")) == b"whole"


def test_only_a_successful_load_of_the_same_binary_is_remembered(tmp_path):
    def loads(content, answer):
        (tmp_path / "a.so").write_text(content)
        return store.loads(str(tmp_path), str(tmp_path / "a.so"), lambda: answer)

    assert [loads("x", False), loads("x", True), loads("x", False), loads("y", False)] == [False, True, True, False]


def test_parallel_workers_never_see_half_an_entry(tmp_path):
    binary = b"k" * 2_000_000

    def work(index):
        return build_in(tmp_path / str(index), tmp_path / "store", f"{index // 8}", lambda t: t.write_bytes(binary))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(work, range(32))) == {binary}
    assert len(list((tmp_path / "store").iterdir())) == 4


def test_folders_of_killed_runs_are_swept(tmp_path):
    old, recent = (Path(folder.home_in(str(tmp_path)), name) for name in ("scope-1-old-0", "scope-2-recent-0"))
    old.mkdir(parents=True)
    recent.mkdir()
    os.utime(old, (time.time() - 2 * 86400,) * 2)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path)
    with mock.patch("time.time", return_value=time.time() + 10**6), isolated():
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith(str(tmp_path))
    assert (old.exists(), recent.exists(), os.environ["TORCHINDUCTOR_CACHE_DIR"]) == (False, True, str(tmp_path))


def builds_twice(tmp_path, between=lambda: None, source="x", **options):
    first = build_in(tmp_path / "a", tmp_path / "store", source, lambda target: target.write_text("1"), **options)
    between()
    return first != build_in(tmp_path / "b", tmp_path / "store", source, lambda t: t.write_text("2"), **options)


@pytest.mark.parametrize(
    "options, rebuilt",
    [
        ({"flags": "-O3 -march=native -D X -fopenmp -Wall -ltorch -lgomp", "source": "#include <vector>"}, False),
        ({"flags": "-I/opt/mine"}, True),
        ({"flags": "-L/opt/mine"}, True),
        ({"flags": "-lmine"}, True),
        ({"flags": "/opt/mine/other.cpp"}, True),
        ({"flags": "-include /opt/mine.h"}, True),
        ({"flags": "-Wl,-T,script"}, True),
        ({"flags": "-fprofile-use"}, True),
        ({"flags": "@more-flags"}, True),
        ({"source": '#include "beside.h"'}, True),
        ({"source": "#include NAME"}, True),
        ({"source": "#if __has_include(<maybe.h>)"}, True),
        ({"source": 'asm(".incbin \\"weights\\"");'}, True),
        ({"source": "auto built = __TIME__;"}, True),
        ({"header": "relative.h"}, True),
    ],
)
def test_store_is_used_only_where_every_input_is_known(tmp_path, options, rebuilt):
    assert builds_twice(tmp_path, **options) == rebuilt


def test_store_is_not_used_with_a_search_path_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("CPATH", "/opt/mine")
    assert builds_twice(tmp_path)


@pytest.mark.parametrize("change", ["nothing", "header", "new neighbour"])
def test_entry_is_checked_against_its_headers(tmp_path, change):
    (header := tmp_path / "include" / "k.h").parent.mkdir()
    header.write_text("1")
    time.sleep(0.02)  # a header that is as new as the build may have changed during it
    changes = {"nothing": int, "header": lambda: header.write_text("2"), "new neighbour": header.with_name("n.h").touch}
    assert builds_twice(tmp_path, changes[change], header=header) == (change != "nothing")


@pytest.mark.parametrize("brackets", ["<>", '""'])
def test_real_kernel_follows_its_header(tmp_path, monkeypatch, brackets):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "store"))
    source = f'#include {brackets[0]}{tmp_path}/k.h{brackets[1]}\nextern "C" int f() {{ return V; }}'
    for value in (1, 2):
        (tmp_path / "k.h").write_text(f"#define V {value}\n")
        with isolated():
            assert CppCodeCache.load(source).f() == value


def test_failed_write_to_the_store_leaves_nothing(tmp_path):
    def block_the_entry():
        (entry,) = (tmp_path / "store").iterdir()
        entry.unlink()
        entry.mkdir()

    assert builds_twice(tmp_path, block_the_entry)
    assert len(list((tmp_path / "store").iterdir())) == 1


def test_relative_store_does_not_follow_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, tmp_path.name)
    monkeypatch.chdir(tmp_path.parent)
    first = store.location("home")
    monkeypatch.chdir(tmp_path)
    assert store.location("home") == first and first.startswith(str(tmp_path))


def test_each_scope_runs_its_own_ahead_of_time_weights():
    for weight in (2.0, 3.0):
        with isolated():
            model, x = torch.nn.Linear(1, 1, bias=False).requires_grad_(False), torch.ones(1, 1)
            model.weight.fill_(weight)
            library = torch._inductor.aot_compile(torch.export.export(model, (x,)).module(), (x,))
            runner = torch._C._aoti.AOTIModelContainerRunnerCpu(library, 1)
            assert runner.run([x])[0].item() == weight


@pytest.mark.parametrize("how", ["cleared", "from the class", "from the import"])
def test_changing_the_whole_environment_shares_no_graph_and_is_no_leak(how):
    hits, copies = [], {"cleared": {"PATH": os.environ["PATH"]}, "from the import": dict(os.environ)}

    class T(CompilerTestCase):
        on_leak = "fail"
        allowed_leaks = [f"os.environ[{name!r}]" for name in os.environ if "CACHE_DIR" not in name] * (how == "cleared")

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
        from compiler_testing import isolated

        with isolated():
            os.makedirs(mine := os.environ["TORCHINDUCTOR_CACHE_DIR"])
            if not (child := os.fork()):
                torch.set_grad_enabled(False)
                sys.exit(0)
            os.waitpid(child, 0)
            assert os.path.isdir(mine)
        assert not os.path.exists(mine)

        isolated().__enter__()
        os.makedirs(left_open := os.environ["TORCHINDUCTOR_CACHE_DIR"])
        print(left_open)
    """
    output = script(tmp_path, source)
    assert "Running" not in output and not os.path.exists(output.splitlines()[-1])
