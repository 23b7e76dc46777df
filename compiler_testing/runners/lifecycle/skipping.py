"""``skip_unless_compiles``, which tries a backend on a device before their tests run."""

from __future__ import annotations

import functools
import inspect
import sys
import textwrap
import unittest
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..._base.blocks import F
from ..._base.gate import load_dynamo, patched_config
from ...checks.recording.messages import own_error
from ..warm_up import without_a_trace

_MAX_REASON = 300


def _double(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    return x + x, torch.compiler.is_compiling()


@functools.cache
def _obstacle(backend: Any, device: str) -> str | None:
    """Compile and run one addition. Return why that failed, or None. A wrong sum is for the tests to find."""
    try:
        with without_a_trace(), patched_config({"torch._dynamo.config.suppress_errors": False}):
            x = torch.ones(8, dtype=torch.float32, device=device)
            with torch.compiler.set_stance("default"):  # the cached answer must hold under any stance
                _, was_compiled = torch.compile(_double, backend=backend)(x)
    except Exception as error:
        return textwrap.shorten(own_error(error), _MAX_REASON)
    return None if was_compiled else "torch.compile is turned off"


def _why_not(backend: Any, device: str) -> str | None:
    load_dynamo()
    if isinstance(backend, str) and backend not in torch.compiler.list_backends(exclude_tags=()):
        return "no backend of that name is registered"  # not cached, as a later import may register it
    if isinstance(backend, Hashable):
        return _obstacle(backend, device)
    return _obstacle.__wrapped__(backend, device)


def _is_backend(backend: Any) -> bool:
    if isinstance(backend, str):
        return True
    if not callable(backend):
        return False
    try:
        inspect.signature(backend).bind_partial("graph", "inputs")
    except TypeError:
        return False
    return not (inspect.isclass(backend) and issubclass(backend, unittest.TestCase))


def skip_unless_compiles(
    backend: str | Callable[..., Any] = "inductor", device: str | torch.device = "cpu"
) -> Callable[[F], F]:
    """Skip a test or a class, with the reason, where a backend cannot compile anything for a device.

    Use it for machines that may lack a C++ compiler, Triton, the device or the backend's package. It compiles one
    addition when the decorator is first evaluated, inside :class:`isolated`, and remembers the answer.

    >>> class KernelTest(CompilerTestCase):
    ...     @skip_unless_compiles("inductor", device="cuda")
    ...     def test_kernel(self):
    ...         self.assertMatchesEager(torch.sin, (torch.ones(4, device="cuda"),))
    """
    if not _is_backend(backend):
        raise TypeError(
            f"backend must be a name, or a function of a graph and its inputs; got {backend!r}. "
            "To decorate a test, write @skip_unless_compiles(), with the parentheses."
        )
    if not isinstance(device, str | torch.device):
        raise TypeError(f"device must be a name such as 'cuda', or a torch.device; got {device!r}.")
    obstacle = _why_not(backend, str(device))
    reason = f"{getattr(backend, '__name__', backend)} cannot compile for {device}: {obstacle}"

    def decorate(test: Any = None) -> Any:  # with the default, pytest calls this if the parentheses are missing
        if not callable(test) or isinstance(test, unittest.TestCase):
            raise TypeError(f"skip_unless_compiles(), with the parentheses, decorates a test or a class; got {test!r}.")
        if obstacle is None:
            return test
        test = unittest.skip(reason)(test)
        if pytest := sys.modules.get("pytest"):  # pytest would run a function's fixtures, and a plain class's tests
            pytest.mark.skip(reason=reason)(test)  # it marks in place
        return test

    return decorate
