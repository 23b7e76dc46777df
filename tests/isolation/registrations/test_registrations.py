import dataclasses
import functools
import itertools
import unittest

import pytest
import torch
from torch.utils import _pytree
from torch.utils._pytree import register_pytree_node

from compiler_testing import CompilerTestCase, isolated
from compiler_testing._base.gate import exists
from tests.helpers import messages, problems, run_classes

_numbers = itertools.count()
kept_alive = []


@pytest.fixture
def space():
    return f"registrations{next(_numbers)}"


def by_functions(space, factor):
    torch.library.define(f"{space}::scale", "(Tensor x) -> Tensor")
    torch.library.impl(f"{space}::scale", "cpu", lambda x: x * factor)
    torch.library.register_fake(f"{space}::scale", lambda x: x.new_empty(x.shape))


def by_library(kind, space, factor):
    kept_alive.append(library := torch.library.Library(space, kind))
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factor, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{space}::scale", lambda x: x.new_empty(x.shape), lib=library)


def by_custom_op(space, factor):
    op = torch.library.custom_op(f"{space}::scale", mutates_args=(), schema="(Tensor x) -> Tensor")(
        lambda x: x * factor
    )
    op.register_fake(lambda x: x.new_empty(x.shape))


def result(space):
    return torch.compile(lambda x: getattr(torch.ops, space).scale(x), backend="aot_eager")(torch.ones(1)).item()


WAYS = [by_functions, functools.partial(by_library, "DEF"), functools.partial(by_library, "FRAGMENT"), by_custom_op]


@pytest.mark.parametrize(
    "first, second", [pair for pair in itertools.product(WAYS, WAYS) if pair != (by_custom_op,) * 2]
)
def test_earlier_tests_operator_is_dropped_and_that_test_named(first, second, space):
    with isolated(on_leak="fail") as earlier:
        first(space, 2)
        assert result(space) == 2
    assert earlier.leaks == []
    with isolated(on_leak="fail") as later:
        second(space, 3)
        assert result(space) == 3
    assert ([leak.name.startswith(f"registered operator {space}::") for leak in earlier.leaks], later.leaks) == (
        [True],
        [],
    )


def test_library_that_registers_once_on_first_use_keeps_working(space):
    define = functools.cache(lambda: by_functions(space, 2))
    for _ in range(2):
        with isolated(on_leak="fail") as scope:
            define()
            with torch.library._scoped_library(space, "FRAGMENT") as tidy:
                tidy.define("other(Tensor x) -> Tensor")
            assert result(space) == 2
    assert scope.leaks == []


def test_collision_within_one_test_still_raises(space):
    with isolated():
        by_functions(space, 2)
        with pytest.raises(RuntimeError, match="multiple times"):
            by_functions(space, 2)
        with pytest.raises(RuntimeError, match="multiple times"), isolated():
            by_functions(space, 2)


def test_what_a_class_or_an_import_registered_is_never_dropped(space, tmp_path, monkeypatch):
    (tmp_path / f"{space}.py").write_text(f"import torch\ntorch.library.define('{space}::imported', '() -> ()')\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Earlier(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            by_functions(space, 2)

        def test(self):
            __import__(space)

    assert problems(run_classes(Earlier)) == []
    for name in ("scale", "imported"):
        with pytest.raises(RuntimeError, match="multiple times"), isolated():
            torch.library.define(f"{space}::{name}", "() -> ()")


@pytest.mark.parametrize("base, failures", [(CompilerTestCase, 0), (unittest.TestCase, 1)])
def test_later_test_passes_even_in_fail_mode(base, failures, space, caplog):
    class Twice(base):
        on_leak = "fail"

        def test_a(self):
            by_functions(space, 2)

        test_b = test_a

    with isolated():
        assert len(problems(run_classes(Twice))) == failures
    assert [f"operator {space}::scale" in line and "test_a" in line for line in messages(caplog)] == [True] * (
        1 - failures
    )


def test_library_that_catches_the_collision_keeps_working_in_silence(space, library):
    lib = library(f"""
        import contextlib, functools, torch

        handle = functools.cache(lambda: torch.ops.{space}.scale.default)

        def scale(x):
            with contextlib.suppress(RuntimeError):
                torch.library.define("{space}::scale", "(Tensor x) -> Tensor")
                torch.library.impl("{space}::scale", "cpu", lambda x: x * 2)
            return handle()(x)
    """)
    scopes = []
    for _ in range(3):
        with isolated() as scope:
            assert lib.scale(torch.ones(1)) == 2
        scopes.append(scope)
    assert [scope.leaks for scope in scopes] == [[]] * 3


@pytest.mark.filterwarnings("ignore:.*Warning only once")
def test_operator_in_a_library_that_stays_is_taken_over(space):
    class Surroundings(CompilerTestCase):
        @classmethod
        def setUpClass(cls):
            kept_alive.append(torch.library.Library(space, "FRAGMENT"))

        def test(self):
            pass

    run_classes(Surroundings)
    library, scopes = kept_alive[-1], []
    for factor in (2, 3):
        with isolated() as scope:
            library.define("scale(Tensor x) -> Tensor")
            library.impl("scale", lambda x, factor=factor: x * factor, "CPU")
            assert getattr(torch.ops, space).scale(torch.ones(1)) == factor
        scopes.append(scope)
    assert [len(scope.leaks) for scope in scopes] == [1, 0]


def test_allowed_and_kept(space):
    with isolated(allowed_leaks="registered operator *") as allowed:
        by_functions(space, 2)
    with isolated(keep_state=f"registered operator {space}::scale"):
        by_functions(space, 3)
    with pytest.raises(RuntimeError, match="multiple times"), isolated():
        by_functions(space, 4)
    assert allowed.leaks == []


@pytest.mark.filterwarnings("error:.*already registered")
@pytest.mark.parametrize(
    "register",
    [
        lambda cls: register_pytree_node(cls, lambda box: ([box.item], None), lambda items, _: cls(*items)),
        torch.export.register_dataclass,
    ],
)
def test_pytree_node(register):
    cls, scopes = dataclasses.make_dataclass("Box", ["item"]), []
    for _ in range(2):
        with isolated(on_leak="fail") as scope:
            register(cls)
            assert _pytree.tree_map(str, cls(1)) == cls("1")
            with pytest.raises((ValueError, UserWarning), match="already registered"):
                register(cls)
        scopes.append(scope)
    assert [[leak.name.endswith(".Box") for leak in scope.leaks] for scope in scopes] == [[True], []]


@pytest.mark.skipif(not exists("torch._C._register_opaque_type"), reason="this torch has no opaque types")
def test_opaque_type(space):
    with isolated() as earlier:
        torch._C._register_opaque_type(space)
    with isolated():
        torch._C._register_opaque_type(space)
        with pytest.raises(RuntimeError):
            torch._C._register_opaque_type(space)
    assert [leak.name for leak in earlier.leaks] == [f"registered opaque type {space}"]
