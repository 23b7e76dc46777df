"""Seeing a test's outermost calls into some packages, with a profile function. Nothing of theirs is patched."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ..._base.gate import hide_from_dynamo, unseen_by_dynamo
from ..._base.origin import Origin, author
from ..._base.patching import RECORDINGS
from ..comparison.copying import Call

_MODULE_CALL = torch.nn.Module.__call__.__code__
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_COMPILERS = ("torch._dynamo.", "torch._inductor.", "torch.export.", "torch.jit.", "torch.fx.", "torch.onnx.")

#: What a frame is to the survey: nothing, the start of a stretch with no call to note, or perhaps a call to note.
_OTHER, _OPAQUE, _CANDIDATE = range(3)


class Target(NamedTuple):
    """A module, a function or a bound method, with the name that its row has."""

    name: str
    fn: Any
    call: Call


#: Is given a call as it starts. It returns None, or a function that takes the result and the inner modules' names.
OnCall = Callable[[Target], Callable[[Any, set[str]], None] | None]


def name_of(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def is_in(packages: Sequence[str], module: object) -> bool:
    """Whether the module of this name is a part of a package, and none of its tests."""
    is_inside = any(f"{module}.".startswith(f"{package}.") for package in packages)
    return is_inside and author(vars(sys.modules.get(str(module), sys))) is not Origin.TESTS


def _arguments(frame: FrameType) -> Call:
    """Read the arguments of a frame that has just started."""
    code, (names, more, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    args = (*(values[name] for name in names[: code.co_argcount]), *values.get(more or "", ()))
    return Call(args, {name: values[name] for name in names[code.co_argcount :]} | values.get(keywords or "", {}))


def _runs(attribute: Any, code: CodeType) -> bool:
    function = getattr(attribute, "__func__", attribute)
    return inspect.isfunction(function) and getattr(inspect.unwrap(function), "__code__", None) is code


class _OnExit:
    """Stands in a frame's ``f_trace``, to call a function once that frame is gone. A debugger's tracing goes on."""

    def __init__(self, frame: FrameType, then: Callable[[], None]) -> None:
        self._trace, self._then = frame.f_trace, then

    @unseen_by_dynamo
    def __call__(self, *event: Any) -> _OnExit:
        self._trace = self._trace and (self._trace(*event) or self._trace)
        return self

    @unseen_by_dynamo
    def __del__(self) -> None:
        self._then()


class CallWatcher:
    """Hands on each call that is made into the packages from outside them."""

    def __init__(self, packages: Sequence[str], on_call: OnCall) -> None:
        self._packages, self._on_call = packages, on_call
        self._kinds: dict[CodeType, int] = {_MODULE_CALL: _CANDIDATE}
        self._is_on = False
        # CPython may go on to call a profile function that a finalizer has just replaced, so neither is ever freed.
        self._profile_outside, self._profile_inside = self._outside, self._inside
        self._noted: tuple[FrameType, Callable[[Any, set[str]], None], set[str]] | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        hide_from_dynamo()
        self._is_on = True
        self._resume()
        try:
            yield
        finally:
            self._is_on, self._noted = False, None
            if sys.getprofile() in (self._outside, self._inside):
                sys.setprofile(None)

    def _resume(self) -> None:
        if self._is_on and sys.getprofile() is None and not RECORDINGS:  # a recording may need the profile function
            sys.setprofile(self._profile_outside)

    def _pause_for(self, frame: FrameType) -> None:
        """Let a frame run at full speed. With no profile function there is no event at its end, so that is watched."""
        sys.setprofile(None)
        self._noted, frame.f_trace = None, _OnExit(frame, self._resume)

    def _kind_of(self, frame: FrameType) -> int:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        if code.co_flags & _RESUMABLE or module == __name__:
            return _OTHER
        if f"{module}.".startswith(("compiler_testing.checks.", *_COMPILERS)) or code.co_name == "<module>":
            return _OPAQUE
        is_wrapper = code.co_flags & inspect.CO_NESTED  # as of a decorator, whose function comes next
        return _CANDIDATE if is_in(self._packages, module) and not is_wrapper else _OTHER

    def _target(self, frame: FrameType) -> Target | None:
        """Find the module, or the public function or method, that a frame is the call of."""
        code, call = frame.f_code, _arguments(frame)
        owner, rest, name = next(iter(call.args), None), call._replace(args=call.args[1:]), code.co_name
        cls = owner if isinstance(owner, type) else type(owner)
        is_method = any(_runs(vars(base).get(name), code) for base in cls.__mro__)
        if isinstance(owner, torch.nn.Module) and (code is _MODULE_CALL or (is_method and name == "forward")):
            return Target(name_of(cls), owner, rest)
        if name.startswith("_") and name != "__call__":
            return None
        if is_method:
            is_module = isinstance(owner, torch.nn.Module) and name == "__call__"
            fn = owner if is_module else getattr(owner, name)
            return Target(name_of(cls) + ("" if is_module else f".{name}"), fn, rest)
        for holder in [frame.f_globals, *(vars(v) for v in list(frame.f_globals.values()) if isinstance(v, type))]:
            if _runs(holder.get(name), code):
                function = getattr(holder[name], "__func__", holder[name])  # or a static method
                return Target(name_of(function), function, call)
        return None

    def _is_surveyed(self, target: Target) -> bool:
        definition = getattr(target.fn, "__self__", target.fn)
        if not (isinstance(definition, type) or inspect.isfunction(definition)):
            definition = type(definition)
        return is_in(self._packages, definition.__module__) and not definition.__name__.startswith("_")

    def _start(self, frame: FrameType) -> None:
        if frame.f_code is _MODULE_CALL and not is_in(self._packages, type(frame.f_locals["self"]).__module__):
            return  # it may hold modules that are of the package
        target = self._target(frame)
        on_return = self._on_call(target) if target and self._is_surveyed(target) else None
        if on_return is None:
            return self._pause_for(frame)
        self._noted = frame, on_return, set()
        return sys.setprofile(self._profile_inside)

    @unseen_by_dynamo
    def _outside(self, frame: FrameType, event: str, _: object) -> None:
        if event != "call":
            return
        kind = self._kinds.get(frame.f_code)
        if kind is None:
            kind = self._kinds[frame.f_code] = self._kind_of(frame)
        if kind == _OPAQUE:
            self._pause_for(frame)
        elif kind == _CANDIDATE:
            try:
                self._start(frame)
            except Exception:  # an argument's own code has raised, which must not reach the test
                self._pause_for(frame)

    @unseen_by_dynamo
    def _inside(self, frame: FrameType, event: str, result: object) -> None:
        if self._noted is None:
            return
        outermost, on_return, inner = self._noted
        if event == "call" and frame.f_code is _MODULE_CALL:
            if is_in(self._packages, (cls := type(frame.f_locals["self"])).__module__):
                inner.add(name_of(cls))
        elif event == "call" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            # The package may compile by itself, which a profile function would slow down. So its result is not seen.
            self._pause_for(outermost)
            with contextlib.suppress(Exception):
                on_return(None, inner)
        elif event == "return" and frame is outermost:
            self._noted = None
            sys.setprofile(self._profile_outside)
            with contextlib.suppress(Exception):
                on_return(result, inner)
