"""Access to torch internals that more than one feature needs."""

from __future__ import annotations

import importlib
import os
import pkgutil
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._decorating import F
from ._patching import Patch

_LIBRARY_DIRS = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))


def load_dynamo() -> Any:
    """Import Dynamo. Done on first use, as it takes seconds and writes to the environment."""
    return importlib.import_module("torch._dynamo")


def resolve(path: str) -> Any:
    """The object at a dotted path under ``torch``; AttributeError or ImportError if there is none."""
    found: Any = torch
    try:
        for name in path.split(".")[1:]:
            found = getattr(found, name)
    except AttributeError:
        return pkgutil.resolve_name(path)  # a submodule that nothing has imported yet
    return found


def exists(path: str) -> bool:
    try:
        resolve(path)
    except (AttributeError, ImportError):
        return False
    return True


def require(feature: str, *paths: str) -> None:
    """Refuse to go on where a feature would otherwise do nothing."""
    load_dynamo()
    if missing := [path for path in paths if not exists(path)]:
        raise RuntimeError(
            f"{feature} cannot work on torch {torch.__version__}, which has no {', '.join(missing)}. "
            "Install a torch release that compiler_testing's README lists as tested."
        )


def patch_or_warn(path: str, wrap: Callable[[Any], Any], loss: str) -> Iterator[Patch]:
    """The patch of a private name, or a warning about what is lost without it."""
    owner, _, name = path.rpartition(".")
    if exists(path):
        yield resolve(owner), name, wrap
    else:
        warnings.warn(f"torch {torch.__version__} has no {path}, so {loss}.", RuntimeWarning, stacklevel=2)


def is_library_file(filename: str) -> bool:
    """Whether a file is torch's or ours, and so not where a user should be sent to look."""
    return filename.startswith(_LIBRARY_DIRS)


def uncompiled(fn: Any) -> Any:
    """The function or module behind a ``torch.compile`` wrapper."""
    frames = load_dynamo().eval_frame
    if isinstance(fn, frames.OptimizedModule):
        return fn._orig_mod
    if isinstance(fn, types.MethodType):
        return types.MethodType(uncompiled(fn.__func__), fn.__self__)
    return fn if getattr(fn, "_torchdynamo_disable", False) else frames.innermost_fn(fn)


def is_tracing_error(error: BaseException) -> bool:
    """Whether Dynamo raised this to stand for an exception that it met in the user's code."""
    exc = load_dynamo().exc
    return isinstance(error, exc.TorchRuntimeError | exc.Unsupported)


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, load_dynamo().exc.TorchDynamoException)


def patch_config(changes: dict[str, Any]) -> list[Any]:
    """Context managers that set config keys given by their full dotted names."""
    split = ((*path.rpartition("."), value) for path, value in changes.items())
    return [resolve(module).patch(key, value) for module, _, key, value in split]


def unseen_by_dynamo(fn: F) -> F:
    """Keep Dynamo from compiling a function, or what it calls, when it runs in the eager part of compiled code.

    Unlike ``torch.compiler.disable``, this adds no frame and does not import Dynamo.
    """
    set_strategy(fn.__code__, "SKIP")
    return fn


def set_strategy(code: types.CodeType, action: str) -> None:
    frames: Any = torch._C._dynamo.eval_frame
    chosen = getattr(frames._FrameAction, action)
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(chosen, chosen))
