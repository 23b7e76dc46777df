"""The gate to torch's private API.

Each use of a private name belongs to a ``Feature``, which lists the names that it needs. They are looked up when the
feature is first used, never on import. If a name is gone, the feature warns once and stays off, or raises if a user has
asked for the feature explicitly.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .blocks import F
from .patching import Patch, Wrap

#: Every feature that has been declared, so that the tests can take each of its names away.
FEATURES: list[Feature] = []
#: By device: the module that captures its graphs, and the function there that drops them.
GRAPH_TREES = {
    "cuda": ("torch._inductor.cudagraph_trees", "reset_cudagraph_trees"),
    "npu": ("torch_npu.npu._graph_tree", "reset_npugraph_trees"),
}
#: Matches Dynamo's error when it gives up recompiling a frame.
LIMIT_REACHED = re.compile(r"recompile limit exceeded|recompile_limit reached")
#: Dynamo's metrics that isolation has cleared. Compiled code can outlast its test, and only these explain its breaks.
CLEARED_METRICS: collections.deque[Any] = collections.deque(maxlen=128)

_ADVICE = "Install a torch release that compiler_testing's README lists as tested."
_ROOT_TEST_CLASS = "torch.testing._internal.common_utils", "TestCase"

resolve = pkgutil.resolve_name


def exists(path: str) -> bool:
    """Whether the installed torch has something at a dotted path."""
    try:
        resolve(path)
    except (AttributeError, ImportError):
        return False
    return True


def lazy(path: str) -> Callable[[], Any]:
    """Return a getter for the object at a dotted path. The path is resolved once, so later mocks are not seen."""
    return functools.cache(functools.partial(resolve, path))


@dataclasses.dataclass(eq=False)
class Feature:
    """One thing that we do through torch's private API."""

    #: What is lost if the feature is off, as the start of a sentence that goes on "on torch 2.13".
    loss: str
    #: The dotted paths of the names that the feature uses.
    needs: Sequence[str] = ()
    #: By path, the functions that the feature replaces, each with a function from the original to the replacement.
    wraps: Mapping[str, Wrap] = dataclasses.field(default_factory=dict)
    #: For something that not every release has. If none of these paths exists, nothing is lost and nothing is said.
    only_with: Sequence[str] = ()
    has_warned: bool = False

    def __post_init__(self) -> None:
        self.needs = (*self.needs, *self.wraps)
        if self.needs:
            FEATURES.append(self)

    def _missing(self) -> str:
        return ", ".join(path for path in self.needs if not exists(path))

    def _message(self, cause: str) -> str:
        return f"{self.loss} on torch {torch.__version__}, which {cause}. {_ADVICE}"

    def warn(self, cause: str) -> None:
        """Warn of the feature's loss, once."""
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(self._message(cause), RuntimeWarning, stacklevel=2)

    @functools.cached_property
    def works(self) -> bool:
        if self.only_with and not any(map(exists, self.only_with)):
            return False
        if missing := self._missing():
            self.warn(f"has no {missing}")
        return not missing

    def require(self) -> None:
        """Raise if the feature cannot work. Call this where a user has asked for the feature explicitly."""
        load_dynamo()
        if missing := self._missing():
            raise RuntimeError(self._message(f"has no {missing}"))

    @functools.cached_property
    def patches(self) -> list[Patch]:
        """The feature's patches, or an empty list if it cannot work."""
        return patches_at(self.wraps) if self.works else []


def patches_at(wraps: Mapping[str, Wrap]) -> list[Patch]:
    """Turn dotted paths into the owners and names that a patch needs."""
    patches = []
    for path, wrap in wraps.items():
        owner, _, name = path.rpartition(".")
        patches.append((resolve(owner), name, wrap))
    return patches


def with_fallback(path: str, fallback: Any, loss: str) -> Callable[[], Any]:
    """Like ``lazy``, for a name that has a poorer substitute."""
    feature = Feature(loss, [path])

    @functools.cache
    def look_up() -> Any:
        return resolve(path) if feature.works else fallback

    return look_up


def load_dynamo() -> Any:
    """Import Dynamo. This waits for first use, as the import takes seconds and writes to the environment."""
    hide_from_dynamo()
    return importlib.import_module("torch._dynamo")


_signature = functools.lru_cache(maxsize=16)(inspect.signature)


def bind(fn: Any, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
    """Bind the arguments of a call to their names, as their order differs between releases."""
    return _signature(fn).bind(*args, **kwargs)


_plugin_name = with_fallback(
    "torch._C._get_privateuse1_backend_name", lambda: "privateuseone", "A plug-in device such as an NPU is not isolated"
)


def plugin_name() -> str:
    """Return the name that the PrivateUse1 device has been given, such as "npu"."""
    return str(_plugin_name()())


_IGNORING_MODES = Feature(
    "A test's modes also see the tensors that isolation reads",
    ["torch._C.DisableTorchFunction", "torch._C._DisableTorchDispatch", "torch._C._DisableFuncTorch"],
)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Disable a test's function modes, dispatch modes and transforms for a block that reads tensors."""
    if not _IGNORING_MODES.works:
        yield
        return
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


_FRAMES = "torch._C._dynamo.eval_frame"
_STRATEGIES = Feature(
    "Dynamo may compile the library's own functions, and a test may use up the recompile limit of a fixture's code",
    [f"{_FRAMES}._FrameAction", f"{_FRAMES}._FrameExecStrategy", f"{_FRAMES}.set_code_exec_strategy"],
)
_to_hide: list[types.CodeType] = []


def set_strategy(code: types.CodeType, action: str) -> None:
    """Set Dynamo's strategy for a code object and its callees to "SKIP" or "DEFAULT"."""
    if _STRATEGIES.works:
        frames = resolve(_FRAMES)
        chosen = getattr(frames._FrameAction, action)
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(chosen, chosen))


def unseen_by_dynamo(fn: F) -> F:
    """Keep Dynamo from compiling a function, or what it calls, from the next ``hide_from_dynamo`` on.

    Unlike ``torch.compiler.disable``, this adds no frame and does not import Dynamo.
    """
    _to_hide.append(fn.__code__)
    return fn


def hide_from_dynamo() -> None:
    """Apply the pending ``unseen_by_dynamo`` marks. The decorator runs on import, too early to apply them itself."""
    while _to_hide:
        set_strategy(_to_hide.pop(), "SKIP")


@contextlib.contextmanager
def patched_config(changes: Mapping[str, Any]) -> Iterator[None]:
    """Set config keys, given by their full names, for a block.

    A key that the installed torch lacks is skipped, with a warning.
    """
    with contextlib.ExitStack() as stack:
        for path, value in changes.items():
            module, _, key = path.rpartition(".")
            if _config_key(path).works:
                stack.enter_context(resolve(module).patch(key, value))
        yield


@functools.cache
def _config_key(path: str) -> Feature:
    return Feature("compiler_testing cannot set a config key", [path])


@functools.lru_cache(maxsize=4)
def _root_among(bases: tuple[type, ...]) -> Any:
    return next((base for base in bases if (base.__module__, base.__name__) == _ROOT_TEST_CLASS), None)


def torchs_root(cls: type) -> Any:
    """Return torch's root test class if it is among a class's bases, without importing it."""
    return _root_among(cls.__mro__)
