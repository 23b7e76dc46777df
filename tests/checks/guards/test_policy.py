from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import compile as imported_compile

from compiler_testing import NpuGuardPolicy, get_installed_guard_filter, record_compiles
from tests.helpers import Counting, cached, needs_global_state_filter

x = torch.ones(1)


def drop_k(entries):
    return [entry.name != "k" for entry in entries]


def keep_all(entries):
    return [True] * len(entries)


def scale(x, k):
    return x * len(k)


@torch.compile(backend="eager")
def decorated(x, k):
    return x * len(k)


class Scale(torch.nn.Module):
    def forward(self, x, k):
        return x * len(k)


def is_filtered(fn):
    """With the guard on k gone, the second call gets the first one's answer."""
    return fn(x, "ab").item() == fn(x, "abc").item()


def compiled_in_place():
    (module := Scale()).compile(backend="eager")
    return module


def eager_scale(**options):
    return torch.compile(scale, backend="eager", **options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: decorated,
        lambda: imported_compile(scale, backend="eager", fullgraph=True),
        compiled_in_place,
        lambda: torch._dynamo.optimize("eager")(scale),
        lambda: torch.compile(scale, mode="reduce-overhead"),
    ],
)
def test_applies_to_callables_wrapped_earlier_and_only_inside_the_block(wrap):
    fn = wrap()
    with NpuGuardPolicy(filter_fn=drop_k):
        assert is_filtered(fn)
    assert not is_filtered(fn)


def test_explicit_option_wins():
    with NpuGuardPolicy(filter_fn=drop_k) as policy:
        assert not is_filtered(eager_scale(options={"guard_filter_fn": keep_all}))
    assert policy.dropped == []


def test_code_after_a_graph_break_does_not_outlive_the_block():
    @torch.compile(backend="eager")
    def broken(x, k):
        x = x + 0
        torch._dynamo.graph_break()
        return x * len(k)

    with NpuGuardPolicy(filter_fn=drop_k):
        assert is_filtered(broken)
    assert not is_filtered(broken)


def test_untouched_code_stays_cached():
    backend = Counting()
    before, during = (torch.compile(fn, backend=backend) for fn in (lambda x: x + 1, lambda x: x + 2))
    before(x)
    with NpuGuardPolicy(filter_fn=drop_k):
        before(x), during(x), decorated(x, "a")
    before(x), during(x)
    assert backend.count == 2


def test_nesting_re_entry_and_reuse():
    outer, inner = NpuGuardPolicy(filter_fn=drop_k), NpuGuardPolicy(filter_fn=keep_all)
    for _ in range(2):
        with outer as entered:
            with inner:
                assert (get_installed_guard_filter(), is_filtered(decorated)) == (keep_all, False)
                with outer:
                    assert (get_installed_guard_filter(), is_filtered(eager_scale())) == (drop_k, True)
                assert cached(scale) == 0
            assert (entered, get_installed_guard_filter()) == (outer, drop_k)
        assert get_installed_guard_filter() is None
        assert {(guard.guard_type, guard.name) for guard in outer.dropped} >= {("CONSTANT_MATCH", "k")}


def test_decorator_restores_on_an_exception():
    @NpuGuardPolicy(filter_fn=drop_k)
    def work():
        raise KeyError(is_filtered(eager_scale()))

    with pytest.raises(KeyError, match="True"):
        work()
    assert (get_installed_guard_filter(), cached(scale)) == (None, 0)


def test_applies_to_compiles_on_other_threads():
    with ThreadPoolExecutor(1) as pool:
        with NpuGuardPolicy(filter_fn=drop_k):
            assert pool.submit(is_filtered, decorated).result()
        assert not pool.submit(is_filtered, decorated).result()


def test_export_keeps_its_guards():
    with NpuGuardPolicy(filter_fn=lambda entries: [False] * len(entries)) as policy:
        program = torch.export.export(torch.nn.ReLU(), (x,), strict=True)
    assert (program.module()(x), policy.dropped) == (x, [])


def test_bad_arguments():
    with pytest.raises(TypeError, match="filter_fn must be callable"):
        NpuGuardPolicy(filter_fn=[True])
    with pytest.raises(ValueError, match="both filter_fn and disable_hasattr"):
        NpuGuardPolicy(filter_fn=keep_all, disable_hasattr=True)
    with pytest.raises(RuntimeError, match="without being entered"):
        NpuGuardPolicy().__exit__(None, None, None)


@pytest.mark.parametrize(
    "filter_fn, text",
    [
        (lambda entries: [True], "wrong length: 1 for"),
        (lambda entries: [1] * len(entries), "returned 1, not a bool"),
        (lambda entries: None, "returned NoneType, not a list"),
    ],
)
def test_bad_answer_from_a_filter(filter_fn, text):
    with pytest.raises(RuntimeError, match=text), NpuGuardPolicy(filter_fn=filter_fn):
        decorated(x, "a")
    assert (get_installed_guard_filter(), is_filtered(decorated)) == (None, False)


def test_exit_out_of_order():
    outer, inner = NpuGuardPolicy(filter_fn=keep_all).__enter__(), NpuGuardPolicy(filter_fn=drop_k).__enter__()
    assert is_filtered(decorated)
    with pytest.raises(RuntimeError, match="out of order"):
        outer.__exit__(None, None, None)
    assert (get_installed_guard_filter(), is_filtered(decorated)) == (None, False)
    inner.__exit__(None, None, None)


def test_says_so_on_a_torch_without_the_hook(monkeypatch):
    monkeypatch.delattr(torch._dynamo.guards, "CheckFunctionManager")
    with pytest.raises(RuntimeError, match="NpuGuardPolicy cannot work on torch"), NpuGuardPolicy():
        pytest.fail("the block must not run")
    assert get_installed_guard_filter() is None


def test_suspended_generator_keeps_the_filter_and_its_code_to_itself():
    backend = Counting()
    compiled = torch.compile(scale, backend=backend)

    @NpuGuardPolicy(filter_fn=drop_k)
    def stream():
        yield compiled(x, "a").item()
        yield compiled(x, "a").item(), get_installed_guard_filter()

    items = stream()
    assert (next(items), get_installed_guard_filter()) == (1, None)
    assert compiled(x, "abc").item() == 3
    assert list(items) == [(1, drop_k)]


def turn(x, k):  # a view, so that Inductor has no kernel to build
    return x.t() if k == "a" else x.flatten()


def test_filtered_code_stays_out_of_the_precompile_cache():
    from torch._dynamo.package import DynamoCache
    from torch._dynamo.precompile_context import PrecompileContext

    if not hasattr(PrecompileContext, "save_to_dynamo_cache"):
        pytest.skip("this torch saves its precompile cache in another way")
    try:
        with torch._dynamo.config.patch(caching_precompile=True):
            with NpuGuardPolicy(filter_fn=drop_k):
                torch.compile(turn)(torch.ones(2, 2), "a")
            PrecompileContext.save_to_dynamo_cache()
            torch._dynamo.reset()
            assert torch.compile(turn)(torch.ones(2, 2), "b").shape == (4,)
    finally:
        DynamoCache.clear()
        PrecompileContext.clear()


@needs_global_state_filter
def test_autocast_still_recompiles_and_the_advice_says_what_does_not():
    def double(x):
        return x * 2

    x = torch.ones(2)
    with NpuGuardPolicy(disable_runtime_state=True), record_compiles() as record:
        compiled = torch.compile(double, backend="eager")
        compiled(x)
        with torch.autocast("cpu"):
            compiled(x)
    (recompile,) = record.recompiles
    assert "autocast" in recompile.fix
    assert "disable_runtime_state does not help" in recompile.fix
