"""Access to torch internals that more than one feature needs."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ._base.blocks import F
from ._base.patching import Patch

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


def passing_through(observer: Callable[..., Any]) -> Callable[[Any], Any]:
    """A patch that calls ``observer`` with the original and its arguments."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            return observer(original, *args, **kwargs)

        return observed

    return wrap


def observing(feature: str, observers: Mapping[str, Callable[..., Any]]) -> Iterator[Patch]:
    require(feature, *observers)
    for path, observer in observers.items():
        owner, _, name = path.rpartition(".")
        yield resolve(owner), name, passing_through(observer)


_signature = functools.lru_cache(maxsize=16)(inspect.signature)


def bind(fn: Any, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Arguments by name, as their order differs between releases."""
    return _signature(fn).bind(*args, **kwargs)


def add_guard(guards: Any, check: Callable[[Any], bool], reason: str) -> None:
    """Give a cache entry a last guard, which is called with the frame's variables."""
    try:
        guards.root.add_epilogue_lambda_guard(check, [reason], None)
    except TypeError:  # this release takes no user stack
        guards.root.add_epilogue_lambda_guard(check, [reason])


def is_library_file(filename: str) -> bool:
    """Whether a file is torch's or ours, and so not where a user should be sent to look."""
    return filename.startswith(_LIBRARY_DIRS)


def user_frame() -> types.FrameType | None:
    """The innermost caller that is the user's code."""
    frame: types.FrameType | None = sys._getframe()
    while frame and (is_library_file(frame.f_code.co_filename) or frame.f_globals is vars(contextlib)):
        frame = frame.f_back
    return frame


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


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """For a look at tensors while a test's function or dispatch modes may be on."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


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
