"""Compiled code that outlasts resets, for the tests of the fixture that compiled it.

Dynamo can drop all the cache entries of a function, but not just some. So an entry that a test adds beside
kept ones is invalidated, and a kept entry is hidden from other tests by one more guard. Neither kind
counts as cached, or it would use up the recompile limit.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from ..._base.gate import Feature, lazy, resolve, set_strategy
from ..._base.patching import OpenBlocks, Patch
from ..rows import accelerators

KEPT: OpenBlocks[KeptCode] = OpenBlocks()

_dynamo = lazy("torch._dynamo")
_frames = lazy("torch._C._dynamo.eval_frame")
_all_entries = lazy("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")  # from before it is patched
_collecting: weakref.WeakSet[KeptCode] = weakref.WeakSet()
_RESET_BY_OTHERS = object()
_CONVERT = "torch._dynamo.convert_frame"
KEEPING = Feature(
    "Code that a fixture compiles is compiled again in each of its tests",
    [
        *(f"{_CONVERT}.{name}" for name in ("compute_cache_size", "input_codes.seen", "output_codes.seen")),
        *(f"{_CONVERT}.{name}" for name in ("FRAME_COUNTER", "FRAME_COMPILE_COUNTER")),
        "torch._dynamo.eval_frame.cached_backends",
        "torch._dynamo.guards.CheckFunctionManager.invalidate",
        "torch._dynamo.guards.DeletedGuardManagerWrapper",
        "torch._dynamo.pgo._CODE_STATE",
        "torch._dynamo.pgo.get_code_state",
        "torch._dynamo.reset_code_caches",
        "torch._dynamo.resume_execution.ContinueExecutionCache.cache",
        "torch._dynamo.utils.orig_code_map",
        "torch._C._dynamo.eval_frame._debug_get_cache_entry_list",
        "torch._C._dynamo.eval_frame.reset_code",
    ],
)
# The resets that would empty what compiled code needs to run: each a module, an object in it, and the method.
_NEEDED_TO_RUN = (
    ("torch._inductor.cudagraph_trees", "", "reset_cudagraph_trees"),
    ("torch._higher_order_ops.triton_kernel_wrap", "KernelSideTable", "reset_table"),
    ("torch._higher_order_ops.wrap", "InductorCodeSideTable", "reset_table"),
)


def _seen_codes() -> dict[int, CodeType]:
    """Return the code objects that Dynamo has seen, by id, as code objects compare by content."""
    codes = [reference() for reference in _dynamo().convert_frame.input_codes.seen]
    return {id(code): code for code in codes if code is not None}


def _is_live(guards: Any) -> bool:
    return not isinstance(guards, _dynamo().guards.DeletedGuardManagerWrapper)


def _entries(code: CodeType) -> dict[Any, CodeType]:
    """Map the guards of each compile to its result. Dynamo's own entries must not be held, as Dynamo frees them."""
    entries = _all_entries()(code)
    return {entry.guard_manager: entry.code for entry in entries if _is_live(entry.guard_manager)}


def _shapes_seen() -> dict[Any, Any]:
    return copy.deepcopy(dict(_dynamo().pgo._CODE_STATE or {}))


def _lazy_backwards() -> list[Any]:
    """List AOTAutograd's functions whose backward graph has yet to be compiled."""
    functions = [cls for cls in torch.autograd.Function.__subclasses__() if "_lazy_backward_info" in vars(cls)]
    return [cls for cls in functions if vars(cls).get("compiled_bw") is None]


def _donate_no_buffers(function: Any) -> None:
    """Turn buffer donation off, as torch does for ``retain_graph=True``, so that the backward serves every test."""
    function.metadata.bw_donated_idxs = []
    context = getattr(function._lazy_backward_info, "saved_context", None)
    if getattr(context, "fw_metadata", None) is not None:
        context.fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]


class KeptCode:
    """The code compiled between this object's creation and ``keep``. Until ``release``, it shows if ``is_wanted()``."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted = is_wanted
        self.hidden_by: set[object] = set()
        self.codes = _seen_codes()
        self.entries = {guards: result for code in self.codes.values() for guards, result in _entries(code).items()}
        self.shapes = _shapes_seen()
        self.missed: set[int] = set()  # the codes that Dynamo was asked to compile again
        self.borrowed: set[Any] = set()  # the guards of other fixtures' entries that this fixture has hit
        for kept in KEPT:
            kept.make_hideable()
        _collecting.add(self)

    def keep(self) -> None:
        earlier_codes, earlier_entries, earlier_shapes = self.codes, self.entries, self.shapes
        self.codes, self.entries = {}, {}
        _collecting.discard(self)
        earlier_entries = {guards: result for guards, result in earlier_entries.items() if guards not in self.borrowed}
        for key, code in _seen_codes().items():
            new = {guards: result for guards, result in _entries(code).items() if guards not in earlier_entries}
            if new or key not in earlier_codes:  # code with no entry is code that Dynamo has decided to skip
                self.codes[key] = code
                self.entries |= new
        if not self.entries:
            return
        for function in _lazy_backwards():
            _donate_no_buffers(function)
        self.shapes = {}
        for lender in KEPT:
            self.shapes |= lender.shapes if lender.entries.keys() & self.borrowed else {}
        self.shapes |= {key: seen for key, seen in _shapes_seen().items() if seen != earlier_shapes.get(key)}
        resumptions = _dynamo().resume_execution.ContinueExecutionCache.cache
        self.resumptions = {key: dict(resumptions.get(code, {})) for key, code in self.codes.items()}
        self.frame_count = _dynamo().convert_frame.FRAME_COUNTER
        self.compile_counts = dict(_dynamo().convert_frame.FRAME_COMPILE_COUNTER)
        self.backends = dict(_dynamo().eval_frame.cached_backends)
        _all_entries()  # resolved now, before it is patched
        KEPT.enter(self, _patches)

    def release(self) -> None:
        if self in KEPT:
            others = {key for kept in KEPT if kept is not self for key in kept.codes}
            for key in self.codes.keys() - others:
                _frames().reset_code(self.codes[key])
        KEPT.leave(self)

    def is_visible(self) -> bool:
        return self in KEPT and not self.hidden_by and self._is_wanted()

    def make_hideable(self) -> None:
        """Add the guard that hides the entries.

        The guard is added only when needed, as it costs each call a microsecond or two.
        """
        for guards in self.entries:
            if not hasattr(guards, "can_be_hidden"):
                guards.can_be_hidden = True
                check = functools.partial(_check_visible, weakref.ref(guards))
                _add_guard(guards, check, "it was compiled by a fixture that is not in use")


def _add_guard(guards: Any, check: Callable[[Any], bool], reason: str) -> None:
    """Add a last guard to a cache entry. ``check`` is called with the frame's variables."""
    try:
        guards.root.add_epilogue_lambda_guard(check, [reason], None)
    except TypeError:  # this release takes no user stack
        guards.root.add_epilogue_lambda_guard(check, [reason])


def _check_visible(reference: Callable[[], Any], frame_locals: Any) -> bool:
    """Check that an entry is visible. This guard runs last, so True means a cache hit."""
    guards = reference()
    if not any(guards in kept.entries and kept.is_visible() for kept in KEPT):
        return False
    for kept in _collecting:
        kept.borrowed.add(guards)
    return True


def _is_seen(guards: Any) -> bool:
    owners = [kept for kept in KEPT if guards in kept.entries]
    return _is_live(guards) and (not owners or any(kept.is_visible() for kept in owners))


def _is_kept(code: CodeType) -> bool:
    return any(id(code) in kept.codes for kept in KEPT)


def _counting_only_visible(compute_cache_size: Any) -> Any:
    def visible_size(frame: Any, entries: Any, *args: Any, **kwargs: Any) -> Any:
        size, code = compute_cache_size(frame, entries, *args, **kwargs), frame.f_code
        if not _is_kept(code):
            return size
        for kept in KEPT:
            kept.missed.add(id(code))
        for result in _entries(code).values():  # Dynamo looks these up to explain a recompile
            _dynamo().utils.orig_code_map[result] = code
        unseen = sum(not _is_seen(entry.guard_manager) for entry in _all_entries()(code))
        if isinstance(entries, list):  # the entries of one region; ``args`` has the number in all regions
            visible = [entry for entry in entries if _is_seen(entry.guard_manager)]
            return compute_cache_size(frame, visible, *(max(0, total - unseen) for total in args), **kwargs)
        return dataclasses.replace(size, **{name: max(0, count - unseen) for name, count in vars(size).items()})

    return visible_size


def _listing_only_visible(entries: Any) -> Any:
    return lambda code: [entry for entry in entries(code) if not _is_kept(code) or _is_seen(entry.guard_manager)]


def _hiding_instead(reset_code_caches: Any) -> Any:
    """Wrap Dynamo's cache reset, so that a reset by a test or a strict export hides kept code from that test only."""

    def reset() -> None:
        if not _is_withdrawn() and not _needs_runtime_state():
            hide(_RESET_BY_OTHERS)
            _withdraw()
        reset_code_caches()

    return reset


def _is_withdrawn() -> bool:
    return not any(map(_is_kept, _seen_codes().values()))


def _needs_runtime_state() -> bool:
    """Whether kept code needs state that a reset empties, as code on a device does. Such code cannot be kept."""
    regions = getattr(sys.modules.get("torch._higher_order_ops.wrap"), "inductor_code_side_table", None)
    return bool(accelerators.started_kinds() or getattr(regions, "id_to_callable", None))


def _patches() -> Iterator[Patch]:
    yield resolve("torch._dynamo.convert_frame"), "compute_cache_size", _counting_only_visible
    yield _frames(), "_debug_get_cache_entry_list", _listing_only_visible
    yield _dynamo(), "reset_code_caches", _hiding_instead


def hide(by: object) -> None:
    for kept in KEPT:
        kept.hidden_by.add(by)
        kept.make_hideable()


def show(by: object) -> None:
    for kept in KEPT:
        kept.hidden_by.discard(by)


def before_own_reset() -> list[Patch]:
    """Show the kept code that other resets have hidden, and return the patches for our own reset."""
    show(_RESET_BY_OTHERS)
    return _withdraw()


def _withdraw() -> list[Patch]:
    """Take kept code out of the way of a reset, and return the patches that the reset has to run under."""
    if not KEPT:
        return []
    kept_entries = {guards for kept in KEPT for guards in kept.entries}
    spared: set[int] = set()
    for kept in KEPT:
        visible = kept.is_visible()
        if not visible:
            kept.make_hideable()
        for key, code in list(kept.codes.items()):
            entries = _entries(code)
            if not entries.keys() & kept_entries and (entries or key in kept.missed or not visible):
                del kept.codes[key]  # nothing of the fixture's is left there, or only a decision to skip
                continue
            for guards in entries.keys() - kept_entries:
                _dynamo().guards.CheckFunctionManager.invalidate(SimpleNamespace(guard_manager=guards), "its test")
            if key in kept.missed:
                set_strategy(code, "DEFAULT")  # the test may have hit the recompile limit
            spared.add(key)
        kept.missed.clear()
        spared.update(map(id, kept.entries.values()))
        for key in kept.backends:
            _dynamo().eval_frame.cached_backends.pop(key, None)
    for tracker in (_dynamo().convert_frame.input_codes, _dynamo().convert_frame.output_codes):
        tracker.seen[:] = [reference for reference in tracker.seen if id(reference()) not in spared]
    return list(_sparing_runtime_state())


def _sparing_runtime_state() -> Iterator[Patch]:
    for module, name, method in _NEEDED_TO_RUN:
        owner = getattr(sys.modules.get(module), name, None) if name else sys.modules.get(module)
        if hasattr(owner, method):
            yield owner, method, lambda _: lambda *_: None


def reinstate() -> None:
    """After a reset, make Dynamo know kept code again, as it did when the fixture had just run."""
    for kept in KEPT:
        dynamo = _dynamo()
        frames = dynamo.convert_frame
        dynamo.eval_frame.cached_backends.update(kept.backends)
        for key, code in kept.codes.items():
            frames.input_codes.add(code)
            dynamo.resume_execution.ContinueExecutionCache.cache[code] = dict(kept.resumptions[key])
            for result in _entries(code).values():
                frames.output_codes.add(result)
                dynamo.utils.orig_code_map[result] = code
        if kept.is_visible():
            dynamo.pgo.get_code_state().update(copy.deepcopy(kept.shapes))
            frames.FRAME_COUNTER = max(frames.FRAME_COUNTER, kept.frame_count)
            dict.update(frames.FRAME_COMPILE_COUNTER, kept.compile_counts)
