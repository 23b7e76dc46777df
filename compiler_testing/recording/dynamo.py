"""The private torch API behind recording: wrappers that pass every call on unchanged."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Protocol

import torch

from .._compat import exists, is_library_file, require, resolve
from .._patching import Patch
from .events import Compile, Fallback, GraphBreak, Recompile

_CONVERT = "torch._dynamo.convert_frame"
_TRACER = "torch._dynamo.symbolic_convert"
_OUTPUT = "torch._dynamo.output_graph.OutputGraph"
_NOTHING_TO_COMPILE = re.compile("no content in function call|No ops traced")
_LIMIT = re.compile(r"recompile limit exceeded|recompile_limit reached")
_LIMIT_FIX = "remove the cause of the recompiles, or raise torch._dynamo.config.recompile_limit"
_OTHER_OBJECT = "the cached code is tied to the identity of another object"

Place = tuple[str, str, int]  # function, file, line


class Sink(Protocol):
    def attempt(self, event: Compile) -> None: ...
    def compile(self, event: Compile) -> None: ...
    def graph_break(self, location: tuple[str, int], event: GraphBreak) -> None: ...
    def fallback(self, event: Fallback) -> None: ...
    def graph(self, module: Any) -> None: ...


def _caller() -> Place | None:
    frames = traceback.walk_stack(sys._getframe())
    found = next(((f.f_code, line) for f, line in frames if not is_library_file(f.f_code.co_filename)), None)
    return found and (found[0].co_name, found[0].co_filename, found[1])


def _place(code: CodeType, frame: Any) -> Place:
    """Where a frame is in the user's code. For one of torch's own, that is the call that led to it."""
    if is_library_file(code.co_filename) and (caller := _caller()):
        wrapped = frame.f_locals.get("fn") if frame is not None and code.co_name == "inner" else None
        name = code.co_name if wrapped is None else getattr(wrapped, "__name__", type(wrapped).__name__)
        return name, caller[1], caller[2]
    return code.co_name, code.co_filename, code.co_firstlineno


def _explain(message: str) -> tuple[str, str | None]:
    """Cut one of Dynamo's long messages down to a one-line reason and its first hint."""
    head, found, rest = message.partition("\n  Explanation: ")
    if not found:
        return " ".join(message.strip().split("\n\n")[0].split()), None
    explanation = re.split(r"\n\s*(?:Hint|Developer debug context):", rest)[0]
    reason = f"{head.strip().splitlines()[-1]}: {explanation}"
    context = re.search(r"Developer debug context: (.+)", rest)
    hint = re.search(r"Hint: (.+)", rest)
    return " ".join(reason.split()) + (f" [{context[1].strip()}]" if context else ""), hint[1] if hint else None


def _guard_failure(reason: str) -> str:
    """Drop the compile id, the source comment and the stack that follow the failed guard."""
    line = re.sub(r"^!?[\d/_-]+: ", "", reason.strip().splitlines()[0])
    return re.split(r"\s+# ", line)[0].strip()


class _Observer:
    """Turns Dynamo's calls into events. Dynamo compiles under a lock, so one thread is here at a time."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.reasons: list[str] = []
        self.place: Place = ("", "", 0)
        self.last_unsupported: tuple[str, Any] | None = None
        # Older releases log breaks in a function, and leave out those that end a frame's tracing.
        self.logs_every_break = exists(f"{_TRACER}.InstructionTranslatorBase.log_graph_break")

    def compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = _signature(original).bind(*args, **kwargs).arguments
        outer = self.reasons, self.place  # a backend may itself compile
        reasons = self.reasons = []
        place = self.place = _place(given["code"], given.get("frame"))
        self.sink.attempt(Compile(*place))
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            error._guard_failures = reasons  # type: ignore[attr-defined]
            raise
        finally:
            self.reasons, self.place = outer
        if result.guarded_code is not None:
            cached = given["cache_size"].num_cache_entries
            self.sink.compile(Recompile(*place, reasons or [_OTHER_OBJECT]) if cached else Compile(*place))
        return result

    def guard_failures(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        self.reasons += map(_guard_failure, reasons)
        return reasons

    def trace(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except resolve("torch._dynamo.exc.SkipFrame") as skip:
            if not _NOTHING_TO_COMPILE.search(str(skip)):
                self.sink.fallback(Fallback(*self.place, *_explain(str(skip) or str(skip.__cause__))))
            raise

    def give_up(self, original: Any, error: Exception, code: CodeType, *args: Any) -> Any:
        """Dynamo formats an error just when it swallows one and runs the frame eagerly."""
        place = _place(code, args[-1] if args else None)
        if _LIMIT.search(str(error)):
            failed = "".join(f"; last guard failure: {r}" for r in getattr(error, "_guard_failures", [])[:1])
            self.sink.fallback(Fallback(*place, f"hit the recompile limit{failed}", _LIMIT_FIX, True))
        else:
            self.sink.fallback(Fallback(*place, *_explain(str(error))))
            if not self.logs_every_break and isinstance(error, resolve("torch._dynamo.exc.Unsupported")):
                self._graph_break(str(error), getattr(error, "real_stack", None))
        return original(error, code, *args)

    def log_break(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = _signature(original).bind(*args, **kwargs).arguments
        error = given.get("exc")
        if not getattr(error, "logged", False):
            stack = given.get("user_stack") or getattr(error, "real_stack", None)
            self._graph_break(str(error or given.get("reason")), stack)
        return original(*args, **kwargs)

    def unsupported(self, original: Any, error: Any, *args: Any, **kwargs: Any) -> None:
        original(error, *args, **kwargs)
        self.last_unsupported = str(error), error.real_stack

    def restart(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Every break that Dynamo recovers from restarts the trace, just after its error was made."""
        if self.last_unsupported:
            self._graph_break(*self.last_unsupported)
            self.last_unsupported = None
        return original(*args, **kwargs)

    def _graph_break(self, message: str, stack: Any) -> None:
        stack = stack or torch._guards.TracingContext.extract_stack()
        places = [(frame.name, frame.filename, frame.lineno) for frame in stack] or [self.place]
        shown = next((place for place in places[::-1] if not is_library_file(place[1])), None)
        self.sink.graph_break(places[-1][1:], GraphBreak(*(shown or _caller() or places[-1]), *_explain(message)))

    def backend(self, original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        self.sink.graph(module)
        return original(output, module, *args, **kwargs)


_signature = functools.lru_cache(maxsize=8)(inspect.signature)


def _through(method: Callable[..., Any]) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            return method(original, *args, **kwargs)

        return observed

    return wrap


def observe(sink: Sink) -> Iterator[Patch]:
    require("record_compiles", _CONVERT)
    observer = _Observer(sink)
    logger = f"{_TRACER}.InstructionTranslatorBase" if observer.logs_every_break else _TRACER
    methods: dict[str, Callable[..., Any]] = {
        f"{_CONVERT}._compile": observer.compile,
        f"{_CONVERT}.get_and_maybe_log_recompilation_reasons": observer.guard_failures,
        f"{_CONVERT}.compile_frame": observer.trace,
        f"{_CONVERT}.format_error_msg": observer.give_up,
        f"{logger}.log_graph_break": observer.log_break,
        f"{_OUTPUT}.call_user_compiler": observer.backend,
    }
    if not observer.logs_every_break:
        methods[f"{_TRACER}.SpeculationEntry.fail_and_restart_analysis"] = observer.restart
        methods["torch._dynamo.exc.Unsupported.__init__"] = observer.unsupported
    require("record_compiles", *methods)
    for path, method in methods.items():
        owner, _, name = path.rpartition(".")
        yield resolve(owner), name, _through(method)
