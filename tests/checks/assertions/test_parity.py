import contextlib
import copy
import dataclasses
import functools
import re
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import compiler_testing as ct
from compiler_testing import CompilerTestCase, InconclusiveWarning, ParityError, assert_matches_eager
from tests.helpers import only_on_cpu, problems, run_classes, with_inductor

pytestmark = pytest.mark.usefixtures("device")

matches = functools.partial(assert_matches_eager, backend="aot_eager")
GLOBAL_MODEL = nn.BatchNorm1d(3)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    extras: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.unused = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(1, 1)

    def forward(self, x, scale=1.0):
        y = nn.functional.dropout(self.norm(self.linear(x))).softmax(-1) * scale
        return Output(y, {"parts": [y.argmax(), None, "text", 3]})


def data():
    return torch.randn(4, 3, requires_grad=True)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=with_inductor)])
def test_module_with_nested_outputs_buffers_and_dropout(backend):
    CompilerTestCase().assertMatchesEager(Net(), (data(),), {"scale": 2.0}, backend=backend)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: lambda x: model(x),
        lambda model: functools.partial(model),
        lambda model: torch.compile(model, backend="eager"),
        pytest.param(lambda model: lambda x: GLOBAL_MODEL(x), marks=only_on_cpu),
    ],
)
def test_callers_model_inputs_and_generator_are_left_alone(wrap):
    model, x = Net(), data()
    model.linear.weight.grad = torch.ones(3, 3)
    before = copy.deepcopy([model.state_dict(), GLOBAL_MODEL.state_dict(), x.detach(), torch.get_rng_state()])
    matches(wrap(model), (x,))
    torch.testing.assert_close(
        [model.state_dict(), GLOBAL_MODEL.state_dict(), x.detach(), torch.get_rng_state()], before
    )
    assert (x.grad, model.linear.bias.grad, GLOBAL_MODEL.weight.grad) == (None, None, None)
    assert torch.equal(model.linear.weight.grad, torch.ones(3, 3))


def test_mutated_aliased_and_non_leaf_inputs():
    def fn(a, view, hidden, log):
        a.add_(1)
        log.append(a.sum())
        return view * hidden.mul_(2)

    a, leaf, log = torch.zeros(4), torch.ones(2, requires_grad=True), []
    matches(fn, (a, a[:2], leaf * 3, log))
    assert (a.sum(), leaf.grad, log) == (0, None, [])


@only_on_cpu
def test_method_that_takes_a_training_step():
    class Trainer:
        def __init__(self):
            self.model, self.generator = nn.BatchNorm1d(3), torch.Generator()
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

        def step(self, x):
            self.model(x + torch.rand(4, 3, generator=self.generator)).sin().sum().backward()
            self.optimizer.step()

    trainer = Trainer()
    matches(trainer.step, (data(),))
    assert (trainer.model.weight.tolist(), trainer.model.num_batches_tracked, trainer.optimizer.state) == (
        [1] * 3,
        0,
        {},
    )


def test_can_be_repeated_beyond_the_recompile_limit():
    for length in range(2, 12):
        assert_matches_eager(torch.sin, (torch.randn(length),), backend="eager", dynamic=False)


def corrupt(change):
    def backend(graph, inputs):
        return lambda *args: change(graph(*args), args)

    return backend


def same_value_twice_the_gradient(outputs, args):
    return [2 * out - out.detach() for out in outputs]


def bump_buffer(outputs, args):
    next(arg for arg in args if arg.dtype == torch.int64).add_(1)
    return outputs


@pytest.mark.parametrize(
    "change, only",
    [
        (lambda outputs, args: [out + 0.01 for out in outputs], "output values differ"),
        (same_value_twice_the_gradient, "gradient of"),
        (bump_buffer, "num_batches_tracked (after the call)"),
    ],
)
@pytest.mark.parametrize("captured", [False, True])
def test_fails_when_one_thing_is_corrupted(change, only, captured):
    model = nn.BatchNorm1d(3)
    with pytest.raises(AssertionError) as caught:
        assert_matches_eager((lambda x: model(x)) if captured else model, (data(),), backend=corrupt(change))
    listed = [line for line in str(caught.value).splitlines() if line[0].isdigit()]
    assert listed and all(only in line for line in listed)


def test_fails_on_a_wrong_gradient_that_a_plain_sum_would_hide():
    with pytest.raises(AssertionError, match=r"gradient of args\[0\]"):
        assert_matches_eager(lambda x: x.softmax(-1), (data(),), backend=corrupt(same_value_twice_the_gradient))


def test_fails_on_a_mutated_input_and_on_another_structure():
    with pytest.raises(AssertionError, match=r"args\[0\] \(after the call\) values differ"):
        assert_matches_eager(torch.sin, (torch.ones(2),), backend=corrupt(lambda out, args: (args[0].add_(1), out)[1]))
    with pytest.raises(AssertionError, match="output is a list, expected a tuple"):
        matches(lambda x: [x + 1] if torch.compiler.is_compiling() else (x + 1,), (data(),))


def test_tolerances():
    slightly_off = corrupt(lambda outputs, args: [out + 1e-3 for out in outputs])
    assert_matches_eager(torch.sin, (data(),), backend=slightly_off, atol=1e-2)
    with pytest.raises(AssertionError):
        assert_matches_eager(torch.sin, (data(),), backend=slightly_off, rtol=1e-9)


def raises(x):
    raise ValueError(x.sum().item())


@pytest.mark.parametrize("fn", [raises, lambda x: x @ x, lambda x: x[9]])
def test_both_sides_raising_is_no_evidence(fn):
    with pytest.raises(ParityError, match=r"both sides raised in the call.*\n.*raises="):
        matches(fn, (data(),))
    matches(fn, (data(),), raises=(ValueError, RuntimeError, IndexError))


def test_one_side_raising_or_another_error_is_not():
    def failing(graph, inputs):
        raise OSError("no compiler")

    with pytest.raises(AssertionError, match=r"compiled raised BackendCompilerFailed.*eager returned"):
        assert_matches_eager(torch.sin, (data(),), backend=failing)
    with pytest.raises(AssertionError, match=r"compiled raised BackendCompilerFailed.*eager raised _?LinAlgError"):
        assert_matches_eager(torch.linalg.cholesky, (-torch.eye(2),), backend=failing)
    with pytest.raises(AssertionError, match="compiled returned, but eager raised"):
        matches(lambda x: x + 1 if torch.compiler.is_compiling() else raises(x), (data(),))


@pytest.mark.parametrize(
    "fn, options",
    [(lambda x: x, {}), (torch.sin, {"disable": True}), (lambda: None, {}), (raises, {"disable": True})],
)
def test_fails_if_nothing_was_compiled(fn, options):
    with pytest.raises(AssertionError, match="Nothing was compiled"):
        matches(fn, (data(),), **options)


def test_raises_has_to_happen():
    with pytest.raises(AssertionError, match="Expected both sides to raise KeyError, but eager returned"):
        matches(torch.sin, (data(),), raises=KeyError)
    with pytest.raises(AssertionError, match="to raise KeyError, but eager raised ValueError"):
        matches(raises, (data(),), raises=KeyError)
    with pytest.raises(AssertionError, match="compiled returned, but eager raised"):
        matches(lambda x: x + 1 if torch.compiler.is_compiling() else raises(x), (data(),), raises=ValueError)


class Misspelt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scael


def test_both_backward_passes_raising():
    with pytest.raises(ParityError, match=r"backward pass.*scael"):
        matches(lambda x: Misspelt.apply(x + 1), (data(),))
    matches(lambda x: Misspelt.apply(x + 1), (data(),), raises=AttributeError)


@torch.compiler.disable
def made_eagerly():
    return object()


@pytest.mark.parametrize(
    "fn, text",
    [
        (lambda x: (x + 1, made_eagerly()), r"output\[1\] is a object, which cannot be compared"),
        (lambda x: (x + 1, (x + 1).to("meta")), "has no values"),
    ],
)
def test_opaque_part_beside_numbers_is_a_warning(fn, text):
    with pytest.warns(InconclusiveWarning, match=text) as caught:
        matches(fn, (torch.ones(2),))
    assert caught[0].filename == __file__
    matches(fn, (torch.ones(2),), ignore="output[1]")


def forgets_to_return(x):
    x.relu()


@pytest.mark.parametrize(
    "fn, text",
    [
        (lambda x: (-x.abs()).log(), "output is all NaN or infinite"),
        (lambda x: (x.abs() + 1e3).exp().sum().item(), "output is all NaN or infinite"),
        (lambda x: {"loss": x * torch.nan, "steps": 3}, "all NaN or infinite"),
        pytest.param(lambda x: GLOBAL_MODEL(x) * torch.nan, "all NaN or infinite", marks=only_on_cpu),
        pytest.param(
            lambda x: GLOBAL_MODEL(x * torch.nan) is None or None, "running_mean is all NaN", marks=only_on_cpu
        ),
        (lambda x: {"loss": x.sum() * torch.nan, "lr": 0.1, "input": x, "best": x.argmax()}, "all NaN or infinite"),
        (lambda x: ((x + 1)[:0], len(x)), "returned no number"),
        (forgets_to_return, "returned no number and wrote to no tensor"),
        (lambda x: (x + 1)[:0], "returned no number"),
        (lambda x: (x + 1).detach().to("meta"), "(?s)returned no number.*has no values"),
        (lambda x: (x + 1).requires_grad and made_eagerly(), "(?s)returned no number.*cannot be compared"),
    ],
)
def test_no_finite_number_is_no_pass(fn, text):
    with pytest.raises(ParityError, match=text):
        matches(fn, (data(),))


@pytest.mark.parametrize("fn", [lambda x: x.add_(1) is None or None, lambda x: int(x.argmax()), lambda x: x > 0])
def test_write_or_whole_number_is_evidence(fn):
    matches(fn, (torch.ones(2),))


def test_further_call_may_be_about_nan_or_an_empty_batch_but_not_by_accident():
    x = torch.ones(2)
    matches(torch.log, (x,), also=[(x * torch.nan,), (x[:0],)])
    with pytest.raises(ParityError, match=r"also\[0\]: output is all NaN"):
        matches(torch.log, (x,), also=[(-x,)])
    with pytest.raises(ParityError, match="output is all NaN"):
        matches(torch.log, (x * torch.nan,))


def checked_product(x):
    if x.ndim != 2:
        raise RuntimeError(f"{x.ndim} dimensions")
    return x @ x


@pytest.mark.parametrize("slip", [(torch.ones(2, 3),), (), {"mask": None}])
def test_raises_does_not_excuse_another_error(slip):
    meant = [(torch.ones(2),), (torch.ones(2, 2, 2),)]
    matches(checked_product, (torch.ones(2, 2),), also=meant, raises=RuntimeError)
    with pytest.raises(ParityError, match=r"(?s)also\[2\]: both sides raised.*not the error that raises="):
        matches(checked_product, (torch.ones(2, 2),), also=[*meant, slip], raises=RuntimeError)


@pytest.mark.parametrize(
    "also, raises",
    [([(torch.ones(4, 5),), (torch.ones(4, 3, dtype=torch.int64),)], RuntimeError), ([{"inptu": None}], TypeError)],
)
def test_raises_does_not_excuse_a_slip_inside_torch(also, raises):
    also = [tuple(x.to(data().device) for x in call) if isinstance(call, tuple) else call for call in also]
    with pytest.raises(ParityError, match="not the error that raises="):
        matches(nn.Linear(3, 3), (data(),), also=also, raises=raises)


@only_on_cpu
def test_backward_pass_runs_outside_autocast():
    class Island(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    model, x = Island(48, 8), torch.randn(16, 48)
    with torch.autocast("cpu", torch.bfloat16):
        with pytest.raises(ParityError, match=r"(?s)gradient of model.weight.*backward_pass_autocast"):
            matches(model, (x,))
        with torch._functorch.config.patch(backward_pass_autocast="off"):
            matches(model, (x,))
        matches(nn.Linear(48, 8), (x,))
        assert torch.is_autocast_enabled("cpu")


def test_also_varies_keyword_arguments():
    def wrong_for_three(graph, inputs):
        return lambda *args: [out + (len(out) == 3) for out in graph(*args)]

    def fn(x, *, mask, scale=1):
        return x * mask * scale

    first, also = {"mask": torch.ones(2), "scale": 2}, [{"mask": torch.ones(3)}, (torch.ones(2),)]
    matches(fn, (torch.ones(1),), first, also=also)
    with pytest.raises(ParityError, match=r"1 place\(s\):\n1\. also\[0\]: output values differ: 2 against 1"):
        assert_matches_eager(fn, (torch.ones(1),), first, also=also, backend=wrong_for_three)
    with pytest.raises(TypeError, match="but is a dict"):
        matches(fn, (torch.ones(1),), first, also=first)


def test_error_of_the_backend_is_shown_whole():
    def refuse(graph, inputs):
        raise NotImplementedError("x" * 400 + " no kernel")

    backward_only = aot_autograd(fw_compiler=torch._dynamo.backends.debugging.boxed_nop, bw_compiler=refuse)
    for backend in (refuse, backward_only):
        with pytest.raises(AssertionError, match=r"^[^\n]*\n1\. exception.*x no kernel"):
            assert_matches_eager(nn.ReLU(), (data(),), backend=backend)


def test_fails_when_a_graph_fell_back_to_eager():
    def no_matmul(graph, inputs):
        if "matmul" in graph.code:
            raise NotImplementedError("no matmul")
        return graph

    def fn(x):
        x = x + 1
        torch._dynamo.graph_break()
        return torch.matmul(x, x)

    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(AssertionError, match=r"(?s)fell back.*no matmul"),
    ):
        assert_matches_eager(fn, (torch.ones(2, 2),), backend=no_matmul)
    with pytest.raises(AssertionError, match=r"(?s)fell back.*recompile limit"):
        sizes = [(torch.ones(n),) for n in range(3, 12)]
        assert_matches_eager(torch.sin, (torch.ones(2),), also=sizes, backend="eager", dynamic=False)


def test_also_runs_on_the_same_compiled_callable():
    def replaying(graph, inputs):
        seen = {}
        return lambda *args: [out.clone() for out in seen.setdefault("first", graph(*args))]

    x, y = torch.ones(2), torch.zeros(2)
    assert_matches_eager(torch.sin, (x,), backend=replaying, vary=())
    with pytest.raises(AssertionError, match=r"1 place\(s\):\n1\. also\[1\]: output values differ"):
        assert_matches_eager(torch.sin, (x,), also=[(x,), (y,)], backend=replaying)
    matches(nn.BatchNorm1d(3), (data(),), also=iter([(data(),), (torch.randn(7, 3),)]))


adds_one = corrupt(lambda outputs, args: [out + 1 for out in outputs])


def compiled_whole(backend):
    return torch.compile(nn.Linear(3, 3), backend=backend)


def compiled_in_place(backend):
    model = Net()
    model.compile(backend=backend)
    return model


def compiled_region(backend):
    return nn.Sequential(nn.ReLU(), compiled_whole(backend))


def compiled_helper(backend):
    helper = torch.compile(lambda x: x.t(), backend=backend)
    return lambda x: helper(x)


@pytest.mark.parametrize("make", [compiled_whole, compiled_in_place, compiled_region, compiled_helper])
@with_inductor
def test_what_is_compiled_already_keeps_its_backend_unless_given_another(make):
    assert_matches_eager(make("aot_eager"), (data(),))
    with pytest.raises(AssertionError, match="values differ"):
        assert_matches_eager(make(adds_one), (data(),))
    assert_matches_eager(make(adds_one), (data(),), backend="eager")


@with_inductor
def test_given_options_are_added_to_a_callables_own():
    with pytest.raises(AssertionError, match="values differ"):
        assert_matches_eager(compiled_region(adds_one), (data(),), dynamic=True)
    with pytest.raises(AssertionError, match="values differ"):
        assert_matches_eager(compiled_whole(adds_one), (data(),), dynamic=True)
    with pytest.raises(AssertionError, match="compiled raised Unsupported"):
        matches(torch.compile(lambda x: (print(end=""), x + 1), fullgraph=True), (data(),))


def test_bad_input():
    for options, text in [({"also": (data(),)}, "also must list tuples"), ({"raises": "x"}, "exception type")]:
        with pytest.raises(TypeError, match=text):
            matches(torch.sin, (data(),), **options)
    with pytest.raises(TypeError, match=r"args must be a tuple, got Tensor.*\(x,\)"):
        matches(torch.sin, data())
    with pytest.raises(ValueError, match="atol must be"):
        matches(torch.sin, (data(),), atol=-1)
    model = nn.ReLU()
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match="model cannot be copied"):
        matches(model, (data(),))


def leaking_backend(graph, inputs):
    torch.set_float32_matmul_precision("medium")
    torch._dynamo.config.recompile_limit = 99
    return graph


class Leaking(nn.Module):
    def forward(self, x):
        return x * 2


@pytest.mark.parametrize(
    "check",
    [
        lambda: assert_matches_eager(Leaking(), (data(),), backend=leaking_backend),
        lambda: ct.assert_export_matches_eager(Leaking(), (data(),), through=lambda p: leaking_backend(p, ())),
        lambda: ct.audit_guard_filter(
            Leaking(), [lambda f: f(data())], ct.make_npu_guard_filter(), backend=leaking_backend
        ),
    ],
)
def test_what_a_backend_leaves_is_undone_and_is_a_leak_of_the_test(check):
    with ct.isolated(on_leak="ignore", allowed_leaks="*.recompile_limit") as scope:
        check()
        assert torch.get_float32_matmul_precision() == "highest"
    assert [leak.name for leak in scope.leaks] == ["float32 precision"]


def test_leak_of_a_backend_fails_its_test():
    class Test(CompilerTestCase):
        on_leak, keep_state = "fail", "float32 precision"

        def test_backend(self):
            self.assertMatchesEager(Leaking(), (data(),), backend=leaking_backend)

    (problem,) = problems(run_classes(Test))
    assert "test_backend leaked state:\n  torch._dynamo.config.recompile_limit: 8 -> 99\nUndo" in problem


def test_what_the_code_itself_changes_is_no_leak():
    def fn(x):
        torch.set_grad_enabled(False)
        return x * 2

    with ct.isolated(on_leak="fail"):
        matches(fn, (data(),))
        assert torch.is_grad_enabled()


@with_inductor
def test_inductor_leaves_nothing():
    with ct.isolated(on_leak="fail"):
        assert_matches_eager(nn.Linear(3, 3), (data(),))


@pytest.mark.parametrize(
    "fn, part",
    [
        (lambda x: (x + 1, (-x).log()), "output[1]"),
        (lambda x: {"a": x + 1, "b": x / 0}, "output['b']"),
        (lambda x: torch.where(x > 0, x, (-x).sqrt()), "gradients"),
    ],
)
def test_part_with_no_finite_number(fn, part):
    args = (torch.ones(2, requires_grad=part == "gradients"),)
    with pytest.raises(ParityError, match=re.escape(f"ignore={[part]!r}")):
        matches(fn, args)
    matches(fn, args, ignore=part)


def breaking(x):
    return x * 2 if x.sum() > 0 else x


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x.tanh() if x.isnan().any() else x.sin()
    return breaking(x)


class Breaking(nn.Module):
    def forward(self, x):
        return breaking(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: breaks_in_a_loop,
        lambda: torch.no_grad()(breaks_in_a_loop),
        lambda: nn.Sequential(nn.Tanh(), Breaking()),
    ],
)
def test_function_that_dynamo_skips(make):
    with pytest.raises(ParityError, match=r"(?s)skipped the whole of it.*ignore=\['fallbacks'\]"):
        matches(make(), (data(),))
    matches(make(), (data(),), ignore="fallbacks")
    matches(lambda x: breaking(x.sin()) + 1, (data(),))


@pytest.mark.parametrize("name, is_excused", [("_cache", True), ("seen", False), ("_buffer", False), ("x", False)])
def test_only_a_private_cache_may_be_skipped_when_compiling(name, is_excused):
    class Model(nn.Module):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                (x if name == "x" else getattr(self, name)).add_(1)
            return torch.ones(2).sin() * self.scale

    model = Model()
    model._cache, model.seen, model.scale = torch.zeros(2), torch.zeros(2), torch.ones(2)
    model.register_buffer("_buffer", torch.zeros(2))
    with contextlib.nullcontext() if is_excused else pytest.raises(ParityError, match="after the call"):
        matches(model, (torch.ones(2),))


@only_on_cpu
def test_random_code_has_to_compile_as_it_ships(monkeypatch):
    from torch._inductor import inductor_prims, lowering

    monkeypatch.setitem(lowering.lowerings, inductor_prims.random, lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ParityError, match=r"(?s)only with Inductor's fallback_random.*ZeroDivisionError"):
        assert_matches_eager(lambda x: nn.functional.dropout(x), (data(),))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out: out * 1.002,
        lambda out: out.index_fill(0, torch.tensor([0]), out[0].item() * 1.004),
        lambda out: -out,
    ],
    ids=["scaled", "one element", "negated"],
)
def test_plain_fault_gets_no_advice_to_excuse_it(spoil):
    backend = corrupt(lambda outputs, args: [spoil(outputs[0]), outputs[1]])
    with pytest.raises(ParityError) as caught:
        assert_matches_eager(lambda x: (x.exp(), x + 1), (torch.randn(64),), backend=backend)
    assert not re.search("ignore=|computes_in", str(caught.value))


def branching(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


def test_cond_runs_in_eager_with_gradients():
    def doubling(graph, example_inputs):
        return lambda *args: [2 * output for output in graph(*args)]

    x = torch.ones(4, requires_grad=True)
    assert_matches_eager(branching, (x,), also=[(-x.detach().requires_grad_(),)], backend="aot_eager")
    with pytest.raises(ParityError, match="values differ"):
        assert_matches_eager(branching, (x,), backend=doubling)
