"""Kernels that tests add to operators which they have not defined.

torch can remove only a whole ``Library``. So each such kernel gets a library of its own, which ends with the test or
with the library that the kernel was meant for, whichever comes first. The operator then has its earlier kernel again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..row import Row

_kernels: dict[_Kernel, str] = {}


class _Kernel:
    def __init__(self, meant_for: Any) -> None:
        self.library: Any = torch.library.Library(meant_for.ns, "IMPL", meant_for.dispatch_key)

    def destroy(self) -> None:
        _kernels.pop(self, None)
        self.library._destroy()
        self.library._op_impls.clear()  # or its finalizer would later take another kernel out of torch's tables


def add(library: Any, operator: str, register: Callable[[Any], Any]) -> Any:
    """Add a kernel on behalf of a library. ``register`` is called with the kernel's own library."""
    kernel = _Kernel(library)
    result = register(kernel.library)
    library._registration_handles.append(kernel)
    (key,) = kernel.library._op_impls
    _kernels[kernel] = f"kernel of {operator} for {key.rpartition('/')[2] or 'any device'}"
    return result


def _drop_others(wanted: dict[_Kernel, str]) -> None:
    for kernel in [kernel for kernel in _kernels if kernel not in wanted]:
        kernel.destroy()


KERNELS = Row(
    "added kernels",
    _kernels.copy,
    _drop_others,
    view=lambda kernels: dict.fromkeys(kernels.values(), True),
    excuse=lambda before, after: after.keys() <= before.keys(),
    keyed=True,
    declaration=True,
    needs=["torch.library.Library._destroy"],
    entry_names="kernel of *",
    api="torch.library.Library.impl",
)
