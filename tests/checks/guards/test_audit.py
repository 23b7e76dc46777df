import itertools
import types

import pytest
import torch

from compiler_testing import NpuGuardPolicy, audit_guard_filter, make_npu_guard_filter
from tests.helpers import cached, needs_global_state_filter

x = torch.ones(3)


def drop(*names):
    return lambda entries: [entry.name not in names for entry in entries]


def scale(x, k=2):
    return x * k


def no_grad(f):
    with torch.no_grad():
        return f(x)


@needs_global_state_filter
def test_runtime_state_is_safe_for_inference_and_unsafe_before_training():
    runtime_state, weight = make_npu_guard_filter(disable_runtime_state=True), torch.ones(3, requires_grad=True)
    inference = audit_guard_filter(scale, [no_grad, lambda f: f(x)], runtime_state)
    assert (inference.safe, inference.compiles_unfiltered, inference.compiles_filtered) == (True, 2, 1)
    assert "saved 1" in str(inference) and "only for the calls given" in str(inference)

    training = audit_guard_filter(lambda x: x * weight, [no_grad, lambda f: f(x)], runtime_state)
    (mismatch,) = training.mismatches
    assert (training.safe, mismatch.index, mismatch.guard.guard_type) == (False, 1, "GLOBAL_STATE")
    assert "output requires_grad is False, expected True" in str(training)
    assert "grad_mode" in str(mismatch)


def checked(x, k):
    if k == "bad":
        raise ValueError(k)
    return {"double": x.double(), "longer": x.repeat(2), "more": x + 1}.get(k, x + 0)


@pytest.mark.parametrize(
    "k, what", [("more", "values"), ("double", "dtype"), ("longer", "shape"), ("bad", "exception")]
)
def test_names_what_differs_and_the_one_guard_that_mattered(k, what):
    calls = [lambda f: f(x, "plain"), lambda f: f(x, "plain"), lambda f: f(x, k)]
    audit = audit_guard_filter(checked, calls, lambda entries: [False] * len(entries))
    (mismatch,) = audit.mismatches
    assert (mismatch.index, mismatch.guard.name) == (2, "k")
    assert what in mismatch.differences[0]
    assert len(audit.dropped) > 3


def test_filter_that_saves_nothing_and_the_recompiles_that_remain():
    audit = audit_guard_filter(scale, [lambda f: f(x), lambda f: f(x.double())], drop("k"))
    assert (audit.safe, audit.compiles_saved, len(audit.recompiles)) == (True, 0, 1)
    assert "saved nothing" in str(audit) and "dtype mismatch" in str(audit)


def test_leaves_no_filtered_code_and_ignores_what_was_cached_or_active():
    torch.compile(scale, backend="aot_eager")(x, 2)
    with NpuGuardPolicy(filter_fn=drop("k")):
        audit = audit_guard_filter(scale, [lambda f: f(x, 2), lambda f: f(x, 3)], drop("k"))
    assert (audit.safe, audit.compiles_unfiltered, cached(scale)) == (False, 2, 0)


def test_every_pass_starts_from_the_same_state():
    model, options, data = torch.nn.BatchNorm1d(3), types.SimpleNamespace(k="a"), torch.randn(4, 3)

    def fn(x):
        return torch.nn.functional.dropout(model(x.add_(1))) + model.running_mean + len(options.k)

    def changed(f):
        options.k = "ab"
        return f(data)

    original = data.clone()
    assert audit_guard_filter(fn, [lambda f: f(data), changed], drop()).differ_anyway == []
    unsafe = audit_guard_filter(fn, [lambda f: f(data), changed], drop("options.k"))
    assert [mismatch.index for mismatch in unsafe.mismatches] == [1]
    assert (options.k, model.num_batches_tracked.item(), torch.equal(data, original)) == ("a", 0, True)


def test_fault_of_the_backend_is_not_blamed_on_the_filter():
    audit = audit_guard_filter(scale, [lambda f: f(x)], drop("k"), backend=lambda gm, _: lambda *a: (x * 9,))
    assert (audit.safe, audit.mismatches, audit.differ_anyway) == (False, [], [0])
    assert "with every guard kept" in audit.unchecked[0].reason


def test_ignore_says_what_is_not_promised():
    def copying(graph, inputs):
        return lambda *args: [out.clone() for out in graph(*args)]

    for ignore, is_safe in [((), False), ("aliasing", True)]:
        assert (
            audit_guard_filter(lambda x: x[1:], [lambda f: f(x)], drop(), backend=copying, ignore=ignore).safe
            == is_safe
        )


@pytest.mark.parametrize("step, is_safe", [(torch.Tensor.add, False), (torch.Tensor.add_, True)])
def test_function_that_returns_nothing_has_to_write(step, is_safe):
    def fn(x):
        step(x, 1)

    assert audit_guard_filter(fn, [lambda f: f(torch.ones(2))], drop()).safe == is_safe


def test_calls_that_cannot_be_repeated():
    counter = itertools.count()
    with pytest.raises(ValueError, match="different results from run to run"):
        audit_guard_filter(scale, [lambda f: f(x + next(counter))], drop("k"))


@pytest.mark.parametrize(
    "calls, filter_fn, error, text",
    [
        ([], drop(), ValueError, "calls is empty"),
        ([(x,)], drop(), TypeError, "one-argument callables"),
        (no_grad, drop(), TypeError, "one-argument callables"),
        ([lambda: None], drop(), ValueError, "compiled nothing.*TypeError"),
        ([no_grad], None, TypeError, "must be callable"),
        ([no_grad], lambda entries: [], ValueError, "wrong length"),
    ],
)
def test_bad_input(calls, filter_fn, error, text):
    with pytest.raises(error, match=text):
        audit_guard_filter(scale, calls, filter_fn)


def test_wrong_write_and_wrong_gradient():
    def write(cache, k):
        cache.mul_(k)

    cache, weight = torch.ones(2), torch.ones(2, requires_grad=True)
    for fn, argument, what in [
        (write, lambda: cache, "after the call"),
        (write, lambda: torch.ones(2), r"args[0] (after the call)"),
        (lambda w, k: (w - w.detach()) * k, lambda: weight, "gradient of"),
        (lambda w, k: (w - w.detach()) * k, lambda: torch.ones(2, requires_grad=True), "gradient of args[0]"),
    ]:
        audit = audit_guard_filter(fn, [lambda f, k=k, make=argument: f(make(), k) for k in (2, 3)], drop("k"))
        assert [(found.index, what in found.differences[0]) for found in audit.mismatches] == [(1, True)]
    assert (cache.tolist(), weight.grad) == ([1, 1], None)


class Generating(torch.nn.Module):
    def forward(self, x, k):
        return x * k

    def generate(self, x, k):
        return self(x, k)


def eagerly(f):
    with torch.compiler.set_stance("force_eager"):
        return f(x, 3)


@pytest.mark.parametrize(
    "call, why",
    [
        (lambda f: f(x, 2).summ(), "it raised AttributeError"),
        (lambda f: x * 3, "never called the function"),
        (lambda f: (f(x, k) for k in (2, 3)), "never called the function"),
        (lambda f: f.generate(x, 3), "without the compiled wrapper"),
        (lambda f: (f(x, 2), f.generate(x, 3)), "without the compiled wrapper"),
        (eagerly, "compiling was off"),
        (lambda f: [f(torch.ones([1] * rank), 2) for rank in range(12)], "recompile limit"),
        (lambda f: f(x * torch.inf, 2), "no finite number"),
        (lambda f: (f(x, 2), object()), "cannot be compared"),
    ],
)
def test_call_that_is_no_evidence(call, why):
    audit = audit_guard_filter(Generating(), [lambda f: f(x, 2), call], drop("k"), backend="eager")
    assert (audit.safe, audit.mismatches, [found.index for found in audit.unchecked]) == (False, [], [1])
    assert "INCONCLUSIVE" in str(audit) and why in str(audit)


def test_compile_options_and_tolerances():
    sizes = [lambda f: f(x), lambda f: f(torch.ones(5))]
    assert audit_guard_filter(scale, sizes, drop(), dynamic=True).compiles_unfiltered == 1
    nearly = [lambda f: f(x, 1000), lambda f: f(x, 1001)]
    assert [audit_guard_filter(scale, nearly, drop("k"), rtol=rtol).safe for rtol in (None, 0.01)] == [False, True]
    with pytest.raises(ValueError, match="Pass it as filter_fn"):
        audit_guard_filter(scale, sizes, drop(), backend="inductor", options={"guard_filter_fn": drop()})


def test_call_that_returns_nothing_is_judged_by_what_the_function_gave_it():
    calls = [lambda f, k=k: f(x, k) is None or None for k in (2, 3)]
    assert [found.index for found in audit_guard_filter(scale, calls, drop("k")).mismatches] == [1]


@pytest.mark.parametrize("own, given, compiles", [(None, None, 2), (True, None, 1), (False, None, 3), (False, True, 1)])
def test_compiled_function_keeps_its_dynamic_setting(own, given, compiles):
    calls = [lambda f, size=size: f(torch.ones(size)) for size in (2, 3, 4)]
    compiled = torch.compile(scale, backend="eager", dynamic=own)
    options = {} if given is None else {"dynamic": given}
    assert audit_guard_filter(compiled, calls, drop(), **options).compiles_unfiltered == compiles


def test_call_that_returns_only_a_shape_is_judged_by_the_result_too():
    audit = audit_guard_filter(scale, [lambda f: f(x, 2), lambda f: f(x, 3).shape], drop("k"))
    assert [found.index for found in audit.mismatches] == [1]


@pytest.mark.parametrize("dropped, is_safe", [("k", False), ("other", True)])
def test_audit_is_true_only_if_it_is_safe(dropped, is_safe):
    assert bool(audit_guard_filter(scale, [lambda f: f(x, 2), lambda f: f(x, 3)], drop(dropped))) == is_safe


def test_uses_the_backend_that_the_function_was_compiled_with():
    def static_kernels(graph, example_inputs):
        rows = len(example_inputs[0])
        return lambda x: (x[:rows].sum(0),)

    total = torch.compile(lambda x: x.sum(0), backend=static_kernels, dynamic=False)
    calls = [lambda f: f(torch.ones(2, 3)), lambda f: f(torch.ones(5, 3))]

    def keep(entries):
        return [entry.guard_type != "TENSOR_MATCH" for entry in entries]

    assert not audit_guard_filter(total, calls, keep).safe
    assert audit_guard_filter(total, calls, keep, backend="eager").safe
