import functools
import importlib.util
import sys
import types
from unittest import mock

import expecttest
import pytest
import torch
from torch import nn

from compiler_testing import isolated
from compiler_testing._base.gate import resolve
from tests.helpers import script

WITH_SPEC = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("stub", None, is_package=True))


def names(scope):
    return [leak.name for leak in scope.leaks]


@pytest.mark.parametrize(
    "owner, name, label",
    [
        (torch, "compile", "torch"),
        (torch, "__version__", "torch"),
        (torch, "brand_new", "torch"),
        (torch.cuda, "is_available", "torch.cuda"),
        (torch.Tensor, "__add__", "torch.Tensor"),
        (torch.Tensor, "cuda", "torch.Tensor"),
        (nn.Conv1d, "forward", "torch.nn.Conv1d"),
        (nn.Module, "_call_impl", "torch.nn.Module"),
        (nn.init, "uniform_", "torch.nn.init"),
        (torch.optim.AdamW, "step", "torch.optim.AdamW"),
        (torch.fx.Tracer, "trace", "torch.fx.Tracer"),
        (torch.fx.proxy.TracerBase, "to_bool", "torch.fx.proxy.TracerBase"),
    ],
)
@pytest.mark.parametrize("value", [lambda *args: None, mock.MagicMock(), "text"])
def test_patch_is_undone_and_named(owner, name, label, value):
    before = dict(vars(owner))
    with isolated(on_leak="ignore") as scope:
        setattr(owner, name, value)
    assert names(scope) == [f"{label}.{name}"]
    assert dict(vars(owner)) == before


def test_deleted_swapped_and_decorated():
    gelu, forward = nn.functional.gelu, nn.Linear.forward
    with isolated(on_leak="ignore") as scope:
        del nn.functional.selu
        nn.functional.gelu = nn.functional.relu
        nn.Linear.forward = torch.no_grad()(forward)
    assert sorted(names(scope)) == ["torch.nn.Linear.forward", "torch.nn.functional.gelu", "torch.nn.functional.selu"]
    assert (nn.functional.gelu, nn.Linear.forward, hasattr(nn.functional, "selu")) == (gelu, forward, True)


def test_disabling_dynamo_for_a_function_is_a_patch():
    with isolated(on_leak="ignore") as scope:
        nn.functional.silu = torch.compiler.disable(nn.functional.silu)
    assert names(scope) == ["torch.nn.functional.silu"]


def test_function_that_an_installed_package_adds_stays():
    with isolated() as scope:
        nn.Module.nth_line = expecttest.nth_line
    assert (scope.leaks, nn.Module.nth_line) == ([], expecttest.nth_line)
    del nn.Module.nth_line


@pytest.mark.parametrize("name, module", [("append", "torch.cuda"), ("extend", "torch._C"), ("insert", None)])
def test_only_a_function_that_torch_defines_in_its_module_stays(name, module):
    function = getattr([], name)  # stands for _get_device_properties, which CUDA's start adds from C++
    function.__module__ = module
    with isolated(on_leak="ignore") as scope:
        setattr(torch.cuda, name, function)
    is_kept = vars(torch.cuda).pop(name, None) is function
    assert (is_kept, names(scope)) == ((True, []) if module == "torch.cuda" else (False, [f"torch.cuda.{name}"]))


def test_saving_and_putting_back_is_no_leak():
    before = dict(vars(nn.Linear)), dict(vars(torch.autograd.Function))
    with isolated() as scope:
        for owner, name in [
            (nn.Linear, "to"),
            (torch.autograd.Function, "apply"),
            (torch.autograd.Function, "forward"),
        ]:
            saved = getattr(owner, name)
            setattr(owner, name, None)
            setattr(owner, name, saved)
    assert scope.leaks == []
    assert (dict(vars(nn.Linear)), dict(vars(torch.autograd.Function))) == before


def test_patch_of_the_surroundings_stays():
    with mock.patch("torch.nn.functional.mish") as patched:
        with isolated(on_leak="ignore"):
            nn.functional.mish = None
        assert nn.functional.mish is patched


@pytest.mark.spawns
def test_what_torch_and_first_imports_patch_stays_in_silence(tmp_path):
    (tmp_path / "patcher.py").write_text("import torch\ntorch.Tensor.twice = lambda self: self * 2\n")
    source = """
        import copy, pickle, torch
        from compiler_testing import isolated
        for _ in range(2):
            with isolated(on_leak="fail"):
                import patcher, torch.onnx, torch.ao.quantization, torch.distributed.tensor
                model = torch.nn.Linear(2, 2)
                optimizer = torch.optim.AdamW(model.parameters())
                torch.compile(model, backend="aot_eager")(torch.ones(2).twice()).sum().backward()
                optimizer.step()
                torch.export.export(pickle.loads(pickle.dumps(model)), (torch.ones(2),))
                torch.fx.symbolic_trace(copy.deepcopy(model))
            assert torch.optim.AdamW.step.hooked and "patched_init" in torch.nn.Module.__init__.__qualname__
        with isolated(on_leak="fail", allowed_leaks="name of the PrivateUse1 backend"):
            torch.utils.rename_privateuse1_backend("npu")
            torch._register_device_module("npu", type(torch)("npu"))
            torch.utils.generate_methods_for_privateuse1_backend()
        print(torch.Tensor.npu.__name__, torch.npu)
    """
    assert "<module 'npu'>" in script(tmp_path, source)


def test_library_that_patches_once_on_first_use():
    """With its flag beside the patch it patches again. With the flag elsewhere it needs keep_state."""

    def with_flag_on_the_class():
        if not hasattr(nn.Module, "_has_summary"):
            nn.Module._has_summary, nn.Module.summary = True, lambda self: "summary"

    with_own_flag = functools.cache(lambda: setattr(nn.Module, "summary", lambda self: "summary"))

    def works_twice(set_up, **options):
        found = []
        for _ in range(2):
            with isolated(on_leak="ignore", **options) as scope:
                set_up()
                works = hasattr(nn.ReLU(), "summary")
            found.append((works, names(scope)))
        return found

    named = ["torch.nn.Module.summary"]
    assert works_twice(with_flag_on_the_class) == [(True, named)] * 2
    assert works_twice(with_own_flag) == [(True, named), (False, [])]
    with_own_flag.cache_clear()
    assert works_twice(with_own_flag, keep_state=named) == [(True, [])] * 2


@pytest.mark.parametrize("name", ["json", "json.decoder", "not_installed"])
@pytest.mark.parametrize(
    "stub", [mock.MagicMock(), None, types.ModuleType("stub"), types.SimpleNamespace(), functools, WITH_SPEC]
)
def test_stub_in_sys_modules(name, stub):
    before = sys.modules.get(name, "absent")
    with isolated(on_leak="ignore") as scope:
        sys.modules[name] = stub
    assert (names(scope), sys.modules.get(name, "absent")) == ([f"sys.modules[{name!r}]"], before)


def test_stub_is_found_while_the_file_system_is_mocked():
    with mock.patch("os.stat") as stat, isolated(on_leak="ignore") as scope:
        sys.modules["not_installed"] = types.ModuleType("stub")
    assert (names(scope), stat.mock_calls) == (["sys.modules['not_installed']"], [])


@pytest.mark.spawns
def test_imports_that_are_no_leak_and_the_one_that_is(tmp_path):
    for name in ("early", "late", "dropped", "package/__init__", "package/part"):
        (tmp_path / "package").mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").write_text("class Thing: pass\n")
    (tmp_path / "shy.py").write_text("import sys\nsys.modules[__name__] = sys.modules['alias'] = object()\n")
    source = """
        import importlib, importlib.util, sys
        from unittest import mock
        from compiler_testing import isolated
        import early, package.part

        for _ in range(2):
            with isolated(on_leak="fail"):
                sys.modules.pop("late", None)
                import late, shy, alias
                with mock.patch.dict(sys.modules, not_installed=None):
                    import dropped
                spec = importlib.util.spec_from_file_location("by_hand", "late.py")
                sys.modules["by_hand"] = importlib.util.module_from_spec(spec)
                importlib.reload(early)
            assert "dropped" not in sys.modules

        part = package.part
        with isolated(on_leak="ignore") as scope:
            del sys.modules["early"], sys.modules["package.part"]
            importlib.import_module("early"), importlib.import_module("package.part")
        assert sys.modules["early"] is early and sys.modules["package.part"] is package.part is part
        print(sorted(leak.name for leak in scope.leaks))
    """
    assert """["sys.modules['early']", "sys.modules['package.part']"]""" in script(tmp_path, source)


def test_library_that_installs_a_stub_once_on_first_use():
    shim = functools.cache(lambda: sys.modules.update(old_name=functools))
    for options, stays in [({}, False), ({"keep_state": "sys.modules['old_name']"}, True)]:
        shim.cache_clear()
        with isolated(on_leak="ignore", **options) as scope:
            shim()
        assert ("old_name" in sys.modules, bool(scope.leaks)) == (stays, not stays)


@pytest.mark.parametrize(
    "path",
    [
        "torch.testing.assert_close",
        "torch._inductor.compile_fx.compile_fx",
        "torch._dynamo.output_graph.OutputGraph",
        "torch._inductor.graph.GraphLowering.run",
        "torch._inductor.graph.GraphLowering.boxed_run",  # which it inherits
    ],
)
def test_mock_left_anywhere_in_torch(path):
    before = resolve(path)
    with isolated("ignore") as scope:
        mock.patch(path).start()
        assert resolve(path) is not before
    assert (resolve(path), [leak.name for leak in scope.leaks]) == (before, [path])
    with isolated(allowed_leaks=path) as scope:
        setattr(resolve(path.rpartition(".")[0]), path.rpartition(".")[2], lambda: None)
    assert (resolve(path), scope.leaks) == (before, [])
    mock.patch.stopall()


def test_variable_of_torch_may_hold_a_function_of_the_tests():
    for _ in range(2):
        with isolated() as scope:
            torch.compile(torch.sin, backend=lambda graph, _: graph)(torch.ones(1))
        assert scope.leaks == []
