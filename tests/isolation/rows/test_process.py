"""The environment, the working directory, process groups, and what Inductor and Triton keep on the side."""

import functools
import importlib.util
import os
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch._inductor.virtualized import V

from compiler_testing import isolated
from compiler_testing._base.gate import exists, resolve
from tests.helpers import messages, script
from tests.isolation.leaks import Choices, start_fake_group


def test_values_of_other_variables_never_show(caplog, monkeypatch):
    monkeypatch.setenv("SERVICE_LOGIN", "old-secret")
    with pytest.raises(AssertionError, match=r"(?s)allowed_leaks.*keep_state") as caught, isolated("fail") as scope:
        os.environ.update(SERVICE_LOGIN="new-secret", TORCH_HUB_TOKEN="new-secret", TORCH_HOME="/shown")
        os.environ.update(TRITON_PROXY="http://me:secret@host", TORCH_DB_PWD="secret", TORCHX_LOGIN="secret")
    for text in (str(caught.value), "\n".join(messages(caplog)), repr(scope.leaks)):
        assert "secret" not in text and "<hidden>" in text and "/shown" in text
    assert os.environ["SERVICE_LOGIN"] == "old-secret"


def test_library_that_sets_a_variable_or_starts_a_group_once_on_first_use():
    for name, set_up, is_there in [
        ("os.environ['MYLIB_READY']", lambda: os.environ.update(MYLIB_READY="1"), lambda: "MYLIB_READY" in os.environ),
        ("default process group", start_fake_group, dist.is_initialized),
        ("Inductor's choices handler", lambda: V.set_choices_handler(Choices()), lambda: type(V.choices) is Choices),
    ]:
        for kept, stays in [((), False), (name, True)]:
            with isolated(on_leak="ignore", keep_state=kept) as scope:
                functools.cache(set_up)()
            assert (is_there(), [leak.name for leak in scope.leaks]) == (stays, [] if stays else [name])


def test_working_directory_that_is_gone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with isolated(on_leak="ignore") as scope, tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
    assert (os.getcwd(), [leak.after for leak in scope.leaks]) == (str(tmp_path), ["<deleted>"])
    with isolated(on_leak="ignore") as scope:
        os.chdir(tmp_path.parent)
        tmp_path.rmdir()
    assert [leak.restored for leak in scope.leaks] == [False]


@pytest.mark.spawns
def test_real_group_is_destroyed_only_if_it_has_one_rank(tmp_path):
    source = """
        import sys, torch.distributed as dist
        from compiler_testing import isolated

        rank = int(sys.argv[1]) if sys.argv[1:] else 0
        if not rank:
            import subprocess
            with isolated(on_leak="ignore") as scope:
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            print(scope.leaks[0].restored, dist.is_initialized())
            other = subprocess.Popen([sys.executable, __file__, "1"])
        with isolated(on_leak="ignore") as scope:
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
        dist.barrier()
        if not rank:
            print(scope.leaks[0].after, scope.leaks[0].restored, other.wait())
    """
    output = script(tmp_path, source, GLOO_SOCKET_IFNAME="lo", fork=True)
    assert "True False\n" in output and "rank 0 of 2 on gloo False 0\n" in output


@pytest.mark.skipif(not exists("torch._inductor.config.inductor_choices_class"), reason="this torch has no such key")
def test_choices_handler_made_from_a_tidy_config_patch_goes_in_silence():
    with isolated() as scope, torch._inductor.config.patch(inductor_choices_class=Choices):
        assert type(V.choices) is Choices
    assert (scope.leaks, type(V.choices) is Choices) == ([], False)


def test_mode_for_the_cpu_is_named():
    with isolated(on_leak="ignore") as scope:
        torch.set_default_device(torch.get_default_device())
    assert [(leak.name, "set_default_device(None)" in leak.after) for leak in scope.leaks] == [("default device", True)]
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.spawns
def test_config_keys_added_late_and_modules_imported_twice(tmp_path):
    (tmp_path / "settings.py").write_text(
        "import sys\nfrom torch.utils._config_module import install_config_module\n"
        "level = 1\ninstall_config_module(sys.modules[__name__])\n"
    )
    source = """
        import copy, sys, torch._dynamo
        import settings as first
        del sys.modules["settings"]
        import settings as second
        from compiler_testing import isolated

        with isolated(on_leak="fail"):
            entry = second._config["late"] = copy.copy(second._config["level"])
            if hasattr(entry.user_override, "get"):
                entry.user_override = type(entry.user_override)("late", default=entry.user_override.get())
        with isolated(on_leak="ignore") as scope:
            first.level = second.level = second.late = 2
        print(first.level, second.level, second.late, len(scope.leaks))
    """
    assert "1 1 1 3" in script(tmp_path, source)


@pytest.mark.parametrize(
    "path", ["triton_kernel_wrap.kernel_side_table", "cutedsl_kernel_wrap.cutedsl_kernel_side_table"]
)
def test_kernel_table_is_as_the_surroundings_left_it(path):
    if not exists(f"torch._higher_order_ops.{path}"):
        pytest.skip("this torch has no such table")
    kernel_side_table = resolve(f"torch._higher_order_ops.{path}")
    shared = kernel_side_table.add_kernel(kernel := object())
    indexes = []
    for _ in range(2):
        with isolated() as scope:
            torch.compile(torch.sin, backend="eager")(torch.ones(1))
            assert kernel_side_table.get_kernel(shared) is kernel
            indexes.append(kernel_side_table.add_kernel(object()))
            torch._dynamo.reset()
    assert (indexes, scope.leaks, kernel_side_table.get_kernel(shared)) == ([shared + 1] * 2, [], kernel)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_tritons_knobs():
    from triton import knobs

    with isolated(on_leak="ignore") as scope:
        knobs.runtime.interpret = True
    assert not knobs.runtime.interpret
    assert sorted(leak.name for leak in scope.leaks) == [
        "os.environ['TRITON_INTERPRET']",
        "triton.knobs.runtime.interpret",
    ]


@pytest.mark.skipif(not exists("torch._inductor.choices.register_inductor_choices"), reason="this torch has none")
@pytest.mark.parametrize("has_others", [False, True])
def test_choices_that_are_unregistered_again_are_no_leak(has_others):
    choices = torch._inductor.choices
    if has_others:
        choices.register_inductor_choices("a library's", Choices)
    with isolated() as scope:
        choices.register_inductor_choices("mine", Choices)
        choices.unregister_inductor_choices("mine")
    assert scope.leaks == []
