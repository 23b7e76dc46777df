import gc
import random
import threading
from unittest import mock

import pytest
import torch

from compiler_testing import isolated
from compiler_testing.isolation.catalogue import ALL_ROWS
from compiler_testing.isolation.row import Policy
from tests.helpers import cached, script
from tests.isolation import leaks
from tests.isolation.leaks import CASES, TIDY_CONTEXTS, enter, helper

# Rows that need a device or a process of their own, and are tested elsewhere or not at all.
ELSEWHERE = {
    "current device",
    "current stream",
    "name of the PrivateUse1 backend",
    "number of inter-op threads",
    "device of the default tensor type",
    "flash attention implementation",
    "fp16 reduction on CPU",
    "JIT fusion on GPU",
    "torch.backends.mkldnn.allow_tf32",
    "torch.backends.cuda.preferred_blas_library",
    "torch.backends.cuda.preferred_linalg_library",
    "torch.backends.cuda.preferred_rocm_fa_library",
    "tensor sharing strategy",
    "Triton's knobs",
    "registered Inductor choices",
    "NPU options",
    "NPU deterministic level",
    "NPU sync debug mode",
}
# These write other rows too.
ALSO_REPORTED = {
    "compiled autograd": ["autograd multithreading"],
}


def is_report_of(case, leak):
    return leak.name.startswith(case.reported) if case.reported else leak.name == case.row


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.row)
def test_leak_is_restored_and_named(case):
    before = case.see()
    with isolated(on_leak="ignore") as scope:
        case.leak()
        assert case.see() != before, "without isolation the change would stay"
    assert case.see() == before
    assert sum(is_report_of(case, leak) for leak in scope.leaks) == 1
    assert [leak.name for leak in scope.leaks if not is_report_of(case, leak)] == ALSO_REPORTED.get(case.row, [])
    assert all(leak.restored and leak.before != leak.after for leak in scope.leaks)


def test_every_reported_row_has_a_case():
    rows = {row.name for row in ALL_ROWS if row.policy is Policy.REPORT and row.works}
    assert rows - {case.row for case in CASES} - ELSEWHERE == set()


@pytest.mark.parametrize("seed", range(25))
def test_random_leaks_in_nested_scopes(seed):
    rng = random.Random(seed)
    # Rows that write or forbid one another are drawn as one group, so that each leak has one cause.
    entangled = ("inference", "grad mode", "multithreading", "compiled autograd", "saved-tensor", "functorch")
    groups = {}
    for case in CASES:
        key = "autograd" if any(word in case.row for word in entangled) else case.reported or case.row
        key = "choices" if "choices" in case.row else key
        groups.setdefault("modes" if "dispatch modes" in case.row else key, []).append(case)
    del groups["modes"][-1]  # nothing can be observed under a pre-dispatch functional mode
    pool = [rng.choice(group) for group in groups.values()]
    rng.shuffle(pool)

    def nest(depth):
        mine, before = [], [case.see() for case in CASES]
        with isolated(on_leak="ignore") as scope:
            for _ in range(rng.randint(1, 8)):
                if depth < 3 and rng.random() < 0.25:
                    nest(depth + 1)
                elif pool:
                    mine.append(pool.pop())
                    mine[-1].leak()
        assert [case.see() for case in CASES] == before
        for case in mine:
            assert sum(is_report_of(case, leak) for leak in scope.leaks) == 1, case.row
        assert len(scope.leaks) == len(mine) + sum(case.row in ALSO_REPORTED for case in mine)

    nest(0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TIDY_CONTEXTS)
def test_tidy_context_manager_is_no_leak(name):
    before = [case.see() for case in CASES]
    with isolated() as scope, TIDY_CONTEXTS[name]():
        pass
    assert scope.leaks == []
    assert [case.see() for case in CASES] == before


def test_saving_and_writing_back_is_no_leak():
    before = leaks.precision()
    with isolated() as scope:
        precision = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        torch.set_default_device("meta")
        torch.use_deterministic_algorithms(True)
        torch._logging.set_logs(recompiles=True)
        torch._dynamo.disallow_in_graph(torch.sub)
        torch.set_printoptions(precision=2)
        with mock.patch("torch._dynamo.config.recompile_limit", 3):
            torch.set_float32_matmul_precision(precision)
        torch.set_default_device(None)
        torch.use_deterministic_algorithms(False)
        torch._logging.set_logs()
        torch._dynamo.allow_in_graph(torch.sub)
        torch.set_printoptions(profile="default")
    assert scope.leaks == []
    assert torch._C._len_torch_function_stack() == 0
    assert leaks.precision() == before


def test_precision_is_restored_when_the_two_apis_conflict_at_entry():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    before = leaks.precision()
    with isolated(on_leak="ignore") as scope:
        torch.set_float32_matmul_precision("high")
    assert leaks.precision() == before
    assert [leak.name for leak in scope.leaks] == ["float32 precision"]


def test_precision_follows_its_parent_again_after_a_test_has_pinned_it():
    def inherited():
        with isolated(on_leak="ignore"):
            torch.backends.fp32_precision = "ieee"
            return torch.backends.cudnn.conv.fp32_precision

    if not hasattr(torch.backends, "_set_fp32_precision_state"):
        pytest.skip("this torch cannot unpin it")
    alone = inherited()
    with isolated(on_leak="ignore"):
        torch._C._set_cudnn_allow_tf32(False)
    assert inherited() == alone


def test_modes_of_the_surroundings_survive():
    with torch.inference_mode(), torch.device("meta"), leaks.Passing(), leaks.FakeTensorMode() as fake:
        with isolated(on_leak="ignore"):
            enter(torch.inference_mode(False))
            torch.set_default_device("cpu")
            enter(leaks.FakeTensorMode())
            enter(leaks.Passing())
        assert torch.is_inference_mode_enabled()
        assert torch._C._len_torch_dispatch_stack() == 2
        assert (torch.empty(1).fake_mode, torch.empty(1).device.type) == (fake, "meta")
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@pytest.mark.parametrize("make", [torch.inference_mode, torch.nn.utils.parametrize.cached])
def test_collecting_a_leaked_context_manager_does_not_undo_the_restore(make):
    def leak():
        torch.set_grad_enabled(False)
        manager = make()
        manager.__enter__()
        return manager

    with isolated(on_leak="ignore"):
        manager = leak()
    del manager
    gc.collect()
    assert (torch.is_grad_enabled(), torch.nn.utils.parametrize._cache_enabled) == (True, 0)


def test_config_container_is_restored_in_place():
    functions = torch._dynamo.config.reorderable_logging_functions
    functions.add(repr)
    replacement = {len}
    with isolated(on_leak="ignore"):
        functions.add(print)
        torch._dynamo.config.reorderable_logging_functions = replacement
    assert torch._dynamo.config.reorderable_logging_functions is functions
    assert (functions, replacement) == ({repr}, {len})


def test_change_to_a_config_container_that_replaced_an_equal_one():
    config = torch._dynamo.config
    config.reorderable_logging_functions = {repr}
    with isolated(on_leak="ignore"):
        config.reorderable_logging_functions = {repr}
        with isolated(on_leak="ignore") as scope:
            config.reorderable_logging_functions.add(print)
        assert (config.reorderable_logging_functions, len(scope.leaks)) == ({repr}, 1)


def test_config_key_that_was_deleted_comes_back():
    for key in ("verbose", "verbose", "suppress_errors"):
        with isolated() as scope:
            delattr(torch._dynamo.config, key)
            assert not hasattr(torch._dynamo.config, key)
        assert (torch._dynamo.config.verbose, torch._dynamo.config.suppress_errors, scope.leaks) == (False, False, [])


@pytest.mark.filterwarnings("error")
def test_config_value_that_cannot_be_copied_is_no_leak():
    class Pass:
        lock = None

    custom = Pass()
    custom.lock = threading.Lock()
    torch._inductor.config.post_grad_custom_post_pass = custom
    with isolated() as scope:
        assert torch._dynamo.config.traceable_tensor_subclasses == set()  # reading makes an override
    assert scope.leaks == []
    assert torch._inductor.config.post_grad_custom_post_pass is custom


def test_restored_config_changes_the_cache_key_back():
    before = torch._inductor.config.get_hash()
    with isolated(on_leak="ignore"):
        torch._inductor.config.max_fusion_size = 3
        assert torch._inductor.config.get_hash() != before
    assert torch._inductor.config.get_hash() == before


def test_compiler_caches_start_and_end_empty():
    def fill():
        torch.compile(helper)(torch.ones(3))
        return see()

    def see():
        fake_cache = torch._subclasses.FakeTensorMode.cache_info().size
        return [
            cached(helper),
            len(torch._dynamo.utils.counters),
            fake_cache,
            torch._inductor.metrics.generated_kernel_count,
        ]

    assert all(fill())
    with isolated():
        assert not any(see())
        assert all(fill())
    assert not any(see())


def test_callbacks_and_compiled_autograd_of_the_surroundings_survive_resets():
    started = []
    torch._dynamo.on_compile_start(started.append)
    with torch._dynamo.compiled_autograd._enable(helper):
        with isolated() as scope:
            torch.compile(helper, backend="eager")(torch.ones(1))
            assert len(started) == 1
            assert torch._dynamo.compiled_autograd.compiled_autograd_enabled
            torch._dynamo.reset()
        assert torch._dynamo.compiled_autograd.compiled_autograd_enabled
    assert scope.leaks == []
    assert torch._dynamo.callback_handler.start_callbacks == [started.append]


def test_allowing_a_function_local_to_the_test_is_no_leak():
    def test():
        local = torch.compiler.allow_in_graph(lambda x: x + 1)
        torch.compile(lambda x: local(x), backend="eager")(torch.ones(1))
        return torch._dynamo.nonstrict_trace(helper)

    with isolated() as scope:
        wrapper = test()
    assert scope.leaks == []
    assert torch._dynamo.trace_rules.is_callable_allowed(wrapper)


def test_generators_are_restored_in_silence():
    import numpy

    def draw():
        return torch.rand(1).item(), random.random(), numpy.random.rand(), numpy.random.randn(), torch.initial_seed()

    draws = []
    for gaussians_before in (0, 0, 1, 0):  # an odd count leaves NumPy holding a spare one
        numpy.random.randn(gaussians_before)
        with isolated() as scope:
            draws.append(draw())
            torch.manual_seed(5)
            numpy.random.seed(5)
        assert scope.leaks == []
    assert draws[0] == draws[1] != draws[2] == draws[3] == draw() != draw()


@pytest.mark.spawns
def test_state_that_cannot_be_restored_is_reported_once_as_such(tmp_path):
    output = script(
        tmp_path,
        """
        import torch
        from compiler_testing import isolated

        with isolated() as outer, isolated() as inner:
            torch.set_num_interop_threads(torch.get_num_interop_threads() + 1)
        print([(leak.name, leak.restored) for leak in inner.leaks], outer.leaks)
        """,
    )
    assert "[('number of inter-op threads', False)] []" in output
    assert output.count("could not be restored") == 1


@pytest.mark.spawns
def test_missing_private_name_costs_one_probe_and_one_warning(tmp_path):
    output = script(
        tmp_path,
        """
        import warnings
        import torch, torch._dynamo
        from compiler_testing import isolated

        del torch._C._jit_set_profiling_mode, torch._C._get_graph_executor_optimize
        del torch._dynamo.convert_frame._bytecode_hooks
        vars(torch.compiler).pop("set_default_backend", None)  # the feature itself: no warning
        warnings.simplefilter("always")
        for _ in range(2):
            with isolated(on_leak="ignore"):
                torch.set_grad_enabled(False)
        assert torch.is_grad_enabled()
        """,
    )
    assert output.count("RuntimeWarning: compiler_testing cannot isolate") == 3
    assert all(name in output for name in ("JIT profiling mode", "graph executor optimize", "bytecode hooks"))


@pytest.mark.spawns
@pytest.mark.parametrize("attribute", ["env_value_default", "default", "alias", "hide", "user_override"])
def test_config_entry_that_loses_an_attribute_costs_only_its_row(tmp_path, attribute):
    source = f"""
        import sys, unittest, torch, torch._dynamo
        from torch.utils._config_module import _ConfigEntry
        from compiler_testing import CompilerTestCase

        def hiding(entry, name):
            if name == {attribute!r} and sys._getframe(1).f_globals["__name__"].startswith("compiler_testing"):
                raise AttributeError(name)
            return object.__getattribute__(entry, name)

        _ConfigEntry.__getattribute__ = hiding

        class T(CompilerTestCase):
            on_leak = "fail"

            def test_healthy(self):
                with torch._dynamo.config.patch(verbose=True):
                    torch.compile(torch.sin, backend="eager")(torch.ones(1))

            def test_leaks(self):
                torch._dynamo.config.recompile_limit = 3
                torch.set_warn_always(True)

        unittest.main()
    """
    output = script(tmp_path, source, status=1)
    assert "FAILED (failures=1)" in output
    assert "test_leaks leaked state:\n  warn always: False -> True" in output
    assert output.count("cannot isolate 'config modules'") == 1
