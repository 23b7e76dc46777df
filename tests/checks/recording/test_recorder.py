import functools
import inspect
import logging
import re

import pytest
import torch

from compiler_testing import NpuGuardPolicy, record_compiles
from tests.helpers import Counting, cached

x = torch.ones(3)


def double(x):
    return x * 2


def inner(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x + 2


def nested(x):
    return inner(x.sin()).cos() + inner(x)


def first_line(x):
    print(end="")
    return x + 1


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def no_graph(x):
    return x


def in_loop(x):
    for _ in range(2):
        x = x + 1
        torch._dynamo.graph_break()
    return x


def in_try(x):
    x = x + 1
    try:
        print(end="")
    finally:
        x = x + 2
    return x


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, x):
        return self.layer(x).relu()


def sizes(*lengths):
    return [(torch.ones(n),) for n in lengths]


# The function, its calls, compile options, then the compiles, recompiles, breaks and fallbacks.
SCENARIOS = {
    "cache hits": (double, sizes(3, 3, 3), {}, (1, 0, 0, 0)),
    "static shapes": (double, sizes(2, 3, 4, 2), {"dynamic": False}, (3, 2, 0, 0)),
    "automatic dynamic": (double, sizes(2, 3, 4), {}, (2, 1, 0, 0)),
    "dynamic shapes": (double, sizes(2, 3, 4), {"dynamic": True}, (1, 0, 0, 0)),
    "fullgraph": (double, [(x,), (x.double(),)], {"fullgraph": True}, (2, 1, 0, 0)),
    "module": (Model(), [(x,), (torch.ones(2, 3),)], {}, (2, 1, 0, 0)),
    "built-in module": (torch.nn.Linear(3, 3), [(x,), (torch.ones(2, 3),)], {}, (2, 1, 0, 0)),
    "nested break": (nested, [(x,)], {}, (5, 0, 1, 0)),
    "break on the first line": (first_line, [(x,)], {}, (2, 0, 1, 0)),
    "data-dependent branch": (branches, [(x,), (-x,)], {}, (3, 0, 1, 0)),
    "no graph": (no_graph, [(x,)], {}, (0, 0, 0, 0)),
    "break in a loop": (in_loop, [(x,)], {}, (0, 0, 1, 1)),
    "recompile limit": (double, sizes(*range(2, 14)), {"dynamic": False}, (8, 7, 0, 1)),
}


@pytest.fixture
def torch_log():
    lines = []

    class Handler(logging.Handler):
        def emit(self, record):
            lines.append(record.getMessage())

    torch._logging.set_logs(recompiles=True, graph_breaks=True)
    logging.getLogger("torch._dynamo").addHandler(handler := Handler())
    yield lines
    logging.getLogger("torch._dynamo").removeHandler(handler)


@pytest.mark.parametrize("name", SCENARIOS)
def test_counts_agree_with_independent_oracles(name, torch_log):
    fn, calls, options, expected = SCENARIOS[name]

    def work(backend):
        torch._dynamo.reset()
        compiled = torch.compile(fn, backend=backend, **options)
        for args in calls:
            compiled(*args)
        return [graph.code for graph in backend.graphs]

    # The oracles watch a run that is not recorded.
    frames = []
    with torch._dynamo.convert_frame.register_bytecode_hook(lambda code, new: frames.append(code)):
        graphs = work(Counting())
    log = "\n".join(torch_log)
    limit_hits = log.count("torch._dynamo hit config.")
    logged_breaks = set(re.findall(r"in user code at (\S+):(\d+)", log))

    with record_compiles() as record:
        assert work(backend := Counting()) == graphs
    assert record.graphs == backend.graphs
    assert len(record.compiles) == len(frames)
    assert len(record.recompiles) == log.count("Recompiling function") - limit_hits
    assert {(b.filename, str(b.lineno)) for b in record.graph_breaks} == logged_breaks
    assert sum(fallback.hit_recompile_limit for fallback in record.fallbacks) == limit_hits
    assert tuple(map(len, (record.compiles, record.recompiles, record.graph_breaks, record.fallbacks))) == expected
    assert {event.filename for event in record.compiles + record.fallbacks} <= {__file__}


def test_break_that_ends_the_tracing_of_a_frame():
    with record_compiles() as record:
        torch.compile(in_try, backend="eager")(x)
    assert [(b.function, b.lineno) for b in record.graph_breaks] == [("in_try", inspect.getsourcelines(in_try)[1] + 3)]


early = torch.compile(first_line, backend="eager")


def test_events_and_table():
    with record_compiles() as record:
        early(x), early(x.double())
    line = first_line.__code__.co_firstlineno
    first, recompile, found = record.compiles[0], record.recompiles[-1], record.graph_breaks[0]
    assert (first.function, first.filename, first.lineno) == ("first_line", __file__, line)
    assert recompile.reasons == ["tensor 'x' dtype mismatch. expected Float, actual Double"]
    assert (found.lineno, "print" in found.reason, "\n" in found.reason) == (line + 1, True, False)
    assert "graph breaks: 1, fallbacks: 0, graphs: 2" in str(record).splitlines()[0]
    assert f"  recompile    first_line, after a graph break ({__file__}:{line + 1}): tensor 'x'" in str(record)


def test_nests_and_survives_resets_and_an_earlier_log_of_the_break(torch_log):
    early(x)
    with record_compiles() as outer:
        for _ in range(2):
            torch._dynamo.reset()
            with record_compiles() as record:
                early(x)
                torch._dynamo.utils.counters.clear()
            assert (len(record.compiles), len(record.graph_breaks)) == (2, 1)
    assert (len(outer.compiles), len(outer.recompiles), len(outer.graph_breaks)) == (4, 0, 1)


def test_sees_a_recompile_of_code_cached_before_the_block_and_keeps_the_cache():
    compiled = torch.compile(double, backend="eager")
    compiled(x)
    with record_compiles() as record:
        compiled(x), compiled(x.double())
    compiled(x.half())
    assert (len(record.compiles), len(record.recompiles), cached(double)) == (1, 1, 3)


def test_suppressed_error_is_a_fallback_and_a_raised_one_is_not():
    def failing(graph, inputs):
        raise OSError("no compiler")

    with record_compiles() as record:
        with pytest.raises(RuntimeError, match="no compiler"):
            torch.compile(double, backend=failing)(x)
        assert record.fallbacks == []
        with torch._dynamo.config.patch(suppress_errors=True):
            torch.compile(double, backend=failing)(x)
    assert ["no compiler" in fallback.reason for fallback in record.fallbacks] == [True]


def test_non_recursive_disable_is_not_disturbed():
    skipped = torch._dynamo.disable(lambda x: x + 5, recursive=False)
    counts = []
    for recorded in (False, True):
        torch._dynamo.reset()
        compiled = torch.compile(lambda x: skipped(x + 1), backend=(backend := Counting()))
        (record_compiles()(compiled) if recorded else compiled)(x)
        counts.append(backend.count)
    assert counts == [1, 1]


def test_says_so_on_a_torch_without_a_hook(monkeypatch):
    monkeypatch.delattr(torch._dynamo.convert_frame, "format_error_msg")
    with pytest.raises(RuntimeError, match=r"record_compiles cannot work.*format_error_msg"), record_compiles():
        pytest.fail("the block must not run")


def static(fn):
    return torch.compile(fn, backend="eager", dynamic=False)


def test_first_compiles_of_different_models_are_no_recompiles():
    layers = [torch.nn.Sequential(torch.nn.Linear(3, 3)), torch.nn.ReLU(), torch.nn.Linear(3, 2), torch.nn.Linear(3, 5)]
    with record_compiles() as record:
        models = [static(layer) for layer in layers]
        for model in models:
            model(x)
        assert (len(record.compiles), record.recompiles) == (4, [])
        models[0](torch.ones(2, 3))
    assert len(record.recompiles) == 1


def test_first_compiles_of_different_functions_behind_one_wrapper_are_no_recompiles():
    with record_compiles() as record:
        for wrap in (torch.no_grad(), functools.partial):
            static(wrap(lambda x: x + 1))(x), static(wrap(lambda x: x + 2))(x)
    assert (len(record.compiles), record.recompiles) == (4, [])


def test_code_that_a_policy_discards_after_each_call_is_recompiled():
    step = NpuGuardPolicy(filter_fn=lambda entries: [False] * len(entries))(static(double))
    with record_compiles() as record:
        step(x), step(x), step(x)
    assert [event.fix for event in record.recompiles] == ["enter the policy once, around all the calls"] * 2


def test_compiled_autograd_gives_no_fallbacks():
    with torch._dynamo.config.patch(compiled_autograd=True), record_compiles() as record:
        torch.compile(lambda x: x.sin().sum().backward(), backend="aot_eager")(torch.ones(2, requires_grad=True))
    assert record.graphs and not record.fallbacks


@pytest.mark.parametrize(
    "dynamic, first, second, fix",
    [
        (False, torch.ones(3), torch.ones(4), "dynamic=True"),
        (True, torch.ones(4), torch.ones(1), "sizes 0 and 1"),
        (False, torch.ones(3), torch.ones(3, 3), "number of dimensions"),
        (False, torch.ones(3, 3), torch.ones(3, 3).t(), "memory layout"),
    ],
)
def test_likely_fix_applies(dynamic, first, second, fix):
    compiled = torch.compile(double, backend="eager", dynamic=dynamic)
    with record_compiles() as record:
        compiled(first), compiled(second)
    assert fix in record.recompiles[0].fix


def test_break_in_a_dependency_has_the_users_line(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "somedep.py").write_text("def clip(x):\n    return x if x.max() < 9 else x / 9\n")
    monkeypatch.syspath_prepend(folder)
    import somedep

    def forward(x):
        return somedep.clip(x.sin()).cos()

    with record_compiles() as record:
        torch.compile(forward, backend="eager")(torch.ones(2))
    (found,) = record.graph_breaks
    assert (found.function, found.called_from.lineno) == ("clip", forward.__code__.co_firstlineno + 1)
    assert f"called from forward ({__file__}" in str(found)
