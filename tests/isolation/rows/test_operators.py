"""What an operator does: its kernels, lowerings and decompositions, and DTensor's cache of its shardings."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch._inductor import decomposition, lowering
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from compiler_testing import isolated
from tests.helpers import names
from tests.isolation.leaks import start_fake_group

pytestmark = pytest.mark.filterwarnings("ignore:.*Warning only once")
aten = torch.ops.aten
SHARED = torch.library.Library("shared_by_tests", "DEF")
SHARED.define("scale(Tensor x) -> Tensor")
SHARED.impl("scale", lambda x: x * 2, "CompositeExplicitAutograd")


def scale():
    return torch.ops.shared_by_tests.scale(torch.ones(1)).item()


def triple(x):
    return x * 3


@pytest.mark.parametrize(
    "add",
    [
        lambda: SHARED.impl("scale", triple, "CPU"),
        lambda: torch.library.impl("shared_by_tests::scale", "cpu", triple),
        lambda: torch.library.register_kernel("shared_by_tests::scale", "cpu", triple),
    ],
)
def test_kernel_is_removed_and_named(add):
    for _ in range(2):
        with isolated("ignore") as scope:
            add()
            assert scale() == 3
        assert (scale(), names(scope)) == (2, ["kernel of shared_by_tests::scale for CPU"])


def test_kernel_ends_with_its_library():
    with isolated() as scope:
        library = torch.library.Library("shared_by_tests", "IMPL")
        library.impl("scale", triple, "CPU")
        assert scale() == 3
        del library
        assert scale() == 2
    assert scope.leaks == []


def test_kernel_that_a_library_adds_stays(library):
    lib = library("""
        import torch
        kernels = torch.library.Library("shared_by_tests", "IMPL")
        def start():
            kernels.impl("scale", lambda x: x * 5, "CPU")
    """)
    with isolated() as scope:
        lib.start()
    assert (scale(), scope.leaks) == (5, [])
    lib.kernels._destroy()


def test_decomposition_reaches_its_own_test_and_no_other():
    with isolated():
        assert aten.erf.default not in decomposition.select_decomp_table()  # which keeps a copy
    with isolated("ignore") as scope:
        decomposition.register_decomposition(aten.erf.default)(triple)
        assert aten.erf.default in decomposition.select_decomp_table()
    assert names(scope) == ["decomposition of aten.erf.default"]
    assert aten.erf.default not in decomposition.select_decomp_table()


def test_lowering_that_a_library_adds_stays_until_it_is_removed(library):
    lib = library("""
        import torch
        from torch._inductor.lowering import register_lowering
        def start():
            register_lowering(torch.ops.shared_by_tests.scale.default)(lambda x: x)
    """)
    operator = torch.ops.shared_by_tests.scale.default
    with isolated() as adding:
        lib.start()
    assert operator in lowering.lowerings
    with isolated() as removing:
        del lowering.lowerings[operator]
    assert operator not in lowering.lowerings
    assert adding.leaks + removing.leaks == []


def has_own_mesh(other_groups):
    start_fake_group(4)
    try:
        for _ in range(other_groups):
            dist.new_group([0, 2])
        mesh = DeviceMesh.from_group(dist.new_group([0, 1]), "cpu")
        return (DTensor.from_local(torch.ones(3), mesh, [Shard(0)]) * 2).device_mesh is mesh
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("block, expected", [(isolated, True), (contextlib.nullcontext, False)])
def test_dtensor_is_on_the_mesh_of_its_test(block, expected):
    with block():
        assert has_own_mesh(2)
    with block():
        assert has_own_mesh(0) is expected
