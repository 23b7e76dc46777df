"""The private torch API behind recording: wrappers that pass every call on unchanged."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ..._base.gate import LIMIT_REACHED, Feature, bind, exists, patches_at, resolve
from ..._base.origin import Origin, callers, is_library_file, origin, user_frame
from ..._base.patching import POLICIES, Patch, passing_through
from .entries import CACHE_ENTRIES, discards_of, entries_of, is_for_same_model, note_backend
from .events import Compile, Fallback, GraphBreak, Recompile
from .messages import LIMIT_FIX, explain, guard_failure, headline, own_error
from .sink import emit, emit_compile, emit_graph_break

_CONVERT = "torch._dynamo.convert_frame"
_TRACER = "torch._dynamo.symbolic_convert"
_LOG_METHOD = f"{_TRACER}.InstructionTranslatorBase.log_graph_break"
_OUTPUT = "torch._dynamo.output_graph.OutputGraph"
_NOTHING_TO_COMPILE = re.compile("no content in function call|No ops traced")
_OTHER_OBJECT = "the cached code is tied to the identity of another object"
_DISCARDED = "its code was discarded when a guard policy ended"

LOSS = "record_compiles cannot work"
_OBSERVING = Feature(
    LOSS,
    [
        *(f"{_CONVERT}.{name}" for name in ("_compile", "compile_frame", "format_error_msg")),
        f"{_CONVERT}.get_and_maybe_log_recompilation_reasons",
        f"{_OUTPUT}.call_user_compiler",
        *(f"torch._dynamo.exc.{name}" for name in ("SkipFrame", "Unsupported", "RestartAnalysis")),
        "torch._dynamo.config.assume_static_by_default",
        "torch._guards.TracingContext.extract_stack",
        *CACHE_ENTRIES,
    ],
)
_OBSERVING_OLD_BREAKS = Feature(
    LOSS, [f"{_TRACER}.log_graph_break", f"{_TRACER}.SpeculationEntry.fail_and_restart_analysis"]
)

Place = tuple[str, str, int]  # function, file, line


def _caller() -> Place | None:
    frame = user_frame()
    return (frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) if frame else None


def _place(code: CodeType, frame: Any) -> Place:
    """Say where a frame is in the user's code. For one of torch's own, that is the call that led to it."""
    if is_library_file(code.co_filename) and (caller := _caller()):
        wrapped = frame.f_locals.get("fn") if frame is not None and code.co_name == "inner" else None
        name = code.co_name if wrapped is None else getattr(wrapped, "__name__", type(wrapped).__name__)
        return name, caller[1], caller[2]
    return code.co_name, code.co_filename, code.co_firstlineno


def _is_foreign_generator(code: CodeType) -> bool:
    """Whether this is a generator of Python's or a package's.

    Dynamo compiles none, and meets them in any eager code.
    """
    return bool(code.co_flags & inspect.CO_GENERATOR) and origin(code.co_filename) is not Origin.USER


class _Observer:
    """Turns Dynamo's calls into events. Dynamo compiles under a lock, so one thread is here at a time."""

    def __init__(self) -> None:
        self.reasons: list[str] = []
        self.place: Place = ("", "", 0)
        self.last_unsupported: tuple[str, Any] | None = None
        # The oldest releases log breaks in a function, and leave out many. Until the method that replaced it
        # was given the error, it left out those that end a frame's tracing.
        self.logs_in_method = exists(_LOG_METHOD)
        self.logs_every_break = self.logs_in_method and "exc" in inspect.signature(resolve(_LOG_METHOD)).parameters

    def compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = bind(original, *args, **kwargs).arguments
        outer = self.reasons, self.place  # a backend may itself compile
        reasons = self.reasons = []
        place = self.place = _place(given["code"], given.get("frame"))
        emit("_attempts", Compile(*place))
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            error._guard_failures = reasons  # type: ignore[attr-defined]
            raise
        finally:
            self.reasons, self.place = outer
        if result.guarded_code is not None:
            self._compiled(given, result.guarded_code.guard_manager, place, reasons)
        return result

    def _compiled(self, given: dict[str, Any], guards: Any, place: Place, reasons: list[str]) -> None:
        code, backend = given["code"], given["compiler_fn"]
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        note_backend(guards, backend)

        def any_for_this_model(entries: list[Any]) -> bool:
            return any(is_for_same_model(entry, code, given["locals"], backend) for entry in entries)

        if given["cache_size"].num_cache_entries and any_for_this_model(entries_of(code)):
            is_dynamic = not torch._dynamo.config.assume_static_by_default
            return emit_compile(Recompile(*place, reasons or [_OTHER_OBJECT], is_dynamic))
        discards = [discard for discard in discards_of(code) if any_for_this_model(discard.entries)]
        again = Recompile(*place, [_DISCARDED])
        if any(
            active.is_decorator and discard.decorator is active.policy for discard in discards for active in POLICIES
        ):
            return emit_compile(again)
        return emit_compile(Compile(*place), again, [seen for discard in discards for seen in discard.witnesses])

    def guard_failures(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        reasons = original(*args, **kwargs)
        self.reasons += map(guard_failure, reasons)
        return reasons

    def trace(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except resolve("torch._dynamo.exc.SkipFrame") as skip:
            if not _NOTHING_TO_COMPILE.search(str(skip)):
                emit("fallbacks", Fallback(*self.place, *explain(str(skip) or str(skip.__cause__))))
            raise

    def give_up(self, original: Any, error: Exception, code: CodeType, *args: Any) -> Any:
        """Note a fallback. Dynamo formats an error just when it swallows one and runs the frame eagerly."""
        place = _place(code, args[-1] if args else None)
        if LIMIT_REACHED.search(str(error)):
            failed = "".join(f"; last guard failure: {r}" for r in getattr(error, "_guard_failures", [])[:1])
            emit("fallbacks", Fallback(*place, f"hit the recompile limit{failed}", LIMIT_FIX, True))
        elif hasattr(error, "inner_exception"):
            emit("fallbacks", Fallback(*place, f"the backend raised {own_error(error)}"))
        elif not _is_foreign_generator(code):
            emit("fallbacks", Fallback(*place, *explain(str(error))))
            if not isinstance(error, resolve("torch._dynamo.exc.Unsupported")):  # suppress_errors is on
                emit("_rejections", Fallback(*place, *explain(str(error))))
            elif not self.logs_every_break:
                self._graph_break(str(error), getattr(error, "real_stack", None))
        return original(error, code, *args)

    def log_break(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = bind(original, *args, **kwargs).arguments
        error = given.get("exc")
        if not getattr(error, "logged", False):
            stack = given.get("user_stack") or getattr(error, "real_stack", None)
            self._graph_break(str(error or given.get("reason")), stack)
        return original(*args, **kwargs)

    def unsupported(self, original: Any, error: Any, *args: Any, **kwargs: Any) -> None:
        original(error, *args, **kwargs)
        self.last_unsupported = str(error), error.real_stack

    def restart(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Note a break. Each that Dynamo recovers from restarts the trace, just after its error was made."""
        if self.last_unsupported:
            self._graph_break(*self.last_unsupported)
            self.last_unsupported = None
        return original(*args, **kwargs)

    def _graph_break(self, message: str, stack: Any) -> None:
        stack = stack or torch._guards.TracingContext.extract_stack()
        places = [(frame.name, frame.filename, frame.lineno) for frame in stack] or [self.place]
        shown = next((place for place in places[::-1] if not is_library_file(place[1])), None)
        running = [(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno) for frame in callers()]
        outside = [Compile(*place) for place in places[::-1] + running if not is_library_file(place[1])]
        event = GraphBreak(*(shown or _caller() or places[-1]), *explain(message), tuple(outside))
        columns = [getattr(frame, name, None) for frame in stack[-1:] for name in ("colno", "end_colno")]
        emit_graph_break((*places[-1][1:], *columns, headline(event.reason)), event)

    def backend(self, original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        emit("graphs", module)
        emit("_with_graphs", Compile(*self.place))
        try:
            return original(output, module, *args, **kwargs)
        except resolve("torch._dynamo.exc.RestartAnalysis"):  # the backend asks for another trace
            raise
        except Exception as error:
            is_break = isinstance(error, resolve("torch._dynamo.exc.Unsupported"))  # Dynamo makes one of just those
            emit(
                "_rejections", Fallback(*self.place, f"the backend raised {own_error(error)}", _is_untraceable=is_break)
            )
            raise


def patches() -> list[Patch]:
    _OBSERVING.require()
    observer = _Observer()
    methods: dict[str, Callable[..., Any]] = {
        f"{_CONVERT}._compile": observer.compile,
        f"{_CONVERT}.get_and_maybe_log_recompilation_reasons": observer.guard_failures,
        f"{_CONVERT}.compile_frame": observer.trace,
        f"{_CONVERT}.format_error_msg": observer.give_up,
        _LOG_METHOD if observer.logs_in_method else f"{_TRACER}.log_graph_break": observer.log_break,
        f"{_OUTPUT}.call_user_compiler": observer.backend,
    }
    if not observer.logs_in_method:
        _OBSERVING_OLD_BREAKS.require()
        methods[f"{_TRACER}.SpeculationEntry.fail_and_restart_analysis"] = observer.restart
        methods["torch._dynamo.exc.Unsupported.__init__"] = observer.unsupported
    return patches_at({path: passing_through(method) for path, method in methods.items()})
