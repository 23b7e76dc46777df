import os
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cpp_builder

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
            Path(listing).write_text(f"{target}: {workdir}/a.cpp {header or ''}")

    command = f"c++ {workdir}/a.cpp {flags} -o {target}"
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
    with isolated():
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith(str(tmp_path))
    assert (old.exists(), recent.exists(), os.environ["TORCHINDUCTOR_CACHE_DIR"]) == (False, True, str(tmp_path))
