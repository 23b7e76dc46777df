import contextlib
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from compiler_testing import NpuGuardPolicy, make_npu_guard_filter
from tests.helpers import FILTERS_GLOBAL_STATE, Counting, needs_global_state_filter

pytestmark = pytest.mark.filterwarnings("ignore:disable_runtime_state cannot")

DROPPED = {
    "disable_dict_version": "DICT_VERSION DICT_KEYS DICT_KEYS_MATCH DICT_CONTAINS DICT_NOT_CONTAINS",
    "disable_optional_type": "TYPE_MATCH OPTIONAL_TENSOR",
    "disable_hasattr": "HASATTR NOT_PRESENT_IN_GENERIC_DICT",
    "disable_runtime_state": "GRAD_MODE TORCH_FUNCTION_STATE GLOBAL_STATE DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS "
    "AUTOCAST_STATE FSDP_TRAINING_STATE",
}
SWITCH_SETS = [*([name] for name in DROPPED), list(DROPPED)]
x = torch.ones(3)
SCALE = 2


@pytest.mark.parametrize("switches", [[], *SWITCH_SETS], ids="+".join)
def test_switches_drop_the_union_of_their_types(switches):
    types = [*" ".join(DROPPED.values()).split(), "TENSOR_MATCH", "CONSTANT_MATCH"]
    entries = [*(SimpleNamespace(guard_type=name) for name in types), object()]
    dropped = " ".join(DROPPED[name] for name in switches).split()
    keep = make_npu_guard_filter(**dict.fromkeys(switches, True))(entries)
    assert keep == [name not in dropped for name in types] + [True]


def compiles(fn, calls, policy=None):
    torch._dynamo.reset()
    backend = Counting()
    with policy or contextlib.nullcontext():
        compiled = torch.compile(fn, backend=backend)
        for call in calls:
            call(compiled)
    return backend.count


class Plain:
    scale = 2


class Other:
    scale = 2


def flagged():
    options = Plain()
    options.flag = True
    return options


def under(manager):
    def call(f):
        with manager():
            f(x)

    return call


def given(*values):
    return [lambda f, value=value: f(x, value) for value in values]


@pytest.mark.parametrize(
    "switch, fn, calls",
    [
        ("disable_dict_version", lambda x, d: x + ("bias" in d), given({}, {"bias": 1})),
        ("disable_optional_type", lambda x, o: x * o.scale, given(Plain(), Other())),
        ("disable_hasattr", lambda x, o: x + hasattr(o, "flag"), given(Plain(), flagged())),
        *(
            pytest.param(
                "disable_runtime_state", lambda x: x + 1, [lambda f: f(x), under(mode)], marks=needs_global_state_filter
            )
            for mode in (torch.no_grad, BaseTorchFunctionMode)
        ),
    ],
)
def test_each_switch_removes_a_recompile(switch, fn, calls):
    assert compiles(fn, calls) >= 2
    assert compiles(fn, calls, NpuGuardPolicy(**{switch: True})) == 1


def test_none_against_a_tensor_still_recompiles():
    policy = NpuGuardPolicy(disable_optional_type=True)
    assert compiles(lambda x, bias: x * 2 if bias is None else x + bias, given(None, x + 1), policy) == 2


@pytest.mark.parametrize("backend", ["eager", "inductor"])
@pytest.mark.parametrize("switches", SWITCH_SETS, ids="+".join)
def test_parity_with_eager_and_no_recompile_on_the_same_shape(switches, backend):
    def fn(x, weights, options, bias=None):
        y = x * weights["w"] * (options.scale if hasattr(options, "scale") else 1)
        return (y if bias is None else y + bias).relu()

    counting = Counting(backend)
    with NpuGuardPolicy(**dict.fromkeys(switches, True)):
        compiled = torch.compile(fn, backend=counting)
        for _ in range(3):
            args = torch.randn(4), {"w": torch.randn(4)}, Plain(), torch.randn(4)
            torch.testing.assert_close(compiled(*args), fn(*args))
    assert counting.count == 1


def test_filter_suits_the_option_of_torch_compile():
    backend = Counting()
    options = {"guard_filter_fn": make_npu_guard_filter(disable_optional_type=True)}
    compiled = torch.compile(lambda x, o: x * o.scale, backend=backend, options=options)
    compiled(x, Plain()), compiled(x, Other())
    assert backend.count == 1


def test_switch_that_cannot_work_warns(monkeypatch):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        NpuGuardPolicy(**dict.fromkeys(DROPPED, True))
    assert len(caught) == (not FILTERS_GLOBAL_STATE)
    monkeypatch.delattr(torch._dynamo.guards.GuardBuilder, "HASATTR")
    with pytest.warns(RuntimeWarning, match="disable_hasattr cannot do its job") as caught:
        make_npu_guard_filter(disable_hasattr=True)
    assert caught[0].filename == __file__


def set_scale(value):
    def call(f):
        globals()["SCALE"] = value
        f(x)

    return call


def by_identity(entries):
    return [entry.guard_type != "ID_MATCH" and "ID_MATCH" not in entry.derived_guard_types for entry in entries]


def by_name_and_value(entries):
    return [not (entry.name == "mode" and entry.has_value and entry.value == "a") for entry in entries]


def linear(**attributes):
    module = torch.nn.LeakyReLU(**attributes)
    return lambda f: f(x, module)


@pytest.mark.parametrize(
    "filter_fn, fn, calls",
    [
        (by_identity, lambda x, op: op(x), given(torch.sin, torch.cos)),
        (lambda entries: [not e.is_global for e in entries], lambda x: x * SCALE, [set_scale(3), set_scale(2)]),
        (by_name_and_value, lambda x, mode: x + len(mode), given("a", "b")),
        (torch.compiler.skip_guard_on_globals_unsafe, lambda x: x * SCALE, [set_scale(3), set_scale(2)]),
        *(
            (helper, lambda x, module: module(x), [linear(negative_slope=0.1), linear(negative_slope=0.2)])
            for helper in (
                torch.compiler.skip_guard_on_all_nn_modules_unsafe,
                torch.compiler.skip_guard_on_inbuilt_nn_modules_unsafe,
                torch.compiler.keep_tensor_guards_unsafe,
            )
        ),
    ],
)
def test_custom_filters(filter_fn, fn, calls):
    assert (compiles(fn, calls), compiles(fn, calls, NpuGuardPolicy(filter_fn=filter_fn))) == (2, 1)
