"""Dynamo's cache entries for a code object, and which of them were for the model that is being compiled now.

Dynamo caches by code, so all built-in modules share one list, as do all the functions behind one decorator.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any, NamedTuple

import torch

from ..._base.gate import resolve
from ..._base.patching import RECORDINGS

_PATH = r"L\['(?P<name>\w+)'\](?P<modules>(?:\._modules\['[^']+'\])*)"
_TYPE = re.compile(rf"___check_type_id\({_PATH}, (?P<id>\d+)\)")
_STEP = r"\.(?:__code__|__func__|__self__|__wrapped__|func|cell_contents)\b|\.__closure__\[\d+\]"
_IDENTITY = re.compile(rf"___check_obj_id\(L\['(?P<name>\w+)'\](?P<steps>(?:{_STEP})*), (?P<id>\d+)\)")
_GONE = re.compile(rf"L\['(?P<name>\w+)'\](?:{_STEP})* got deallocated")
_CHILD = re.compile(rf"{_PATH}\._(?:modules|parameters)\['(?P<key>[^']+)'\]")
_COUNT = re.compile(rf"len\({_PATH}\._modules\) == (?P<count>\d+)")
_WEIGHT = re.compile(rf"check_tensor\({_PATH}\._parameters\['(?P<key>[^']+)'\], .*? size=\[(?P<size>[\d, ]*)\]")
_CONTEXTS = "torch._dynamo.eval_frame.code_context"
_ENTRIES = "torch._C._dynamo.eval_frame._debug_get_cache_entry_list"
#: The private names that this module needs.
CACHE_ENTRIES = _ENTRIES, _CONTEXTS
_BACKEND = "compiler_testing_backend"
_DISCARDS = "compiler_testing.discards"


class CacheEntry(NamedTuple):
    guards: Any
    backend: Any


class Discard(NamedTuple):
    """Entries that a guard policy dropped as it ended."""

    entries: list[CacheEntry]
    witnesses: list[Any]  # the recordings that were open
    decorator: object  # the policy, if it was a decorator and so drops them after every call


def entries_of(code: CodeType) -> list[CacheEntry]:
    found = resolve(_ENTRIES)(code)
    noted = [getattr(entry.guard_manager, _BACKEND, None) for entry in found]
    return [
        CacheEntry(entry.guard_manager, getattr(entry, "backend", own)) for entry, own in zip(found, noted, strict=True)
    ]


def note_backend(guards: Any, backend: Any) -> None:
    """Note the backend of an entry, for releases whose entries do not show it."""
    setattr(guards, _BACKEND, backend)


def discards_of(code: CodeType) -> list[Discard]:
    """List what guard policies have discarded of some code since Dynamo was last reset."""
    contexts = resolve(_CONTEXTS)
    return contexts.get_context(code).get(_DISCARDS, []) if contexts.has_context(code) else []


def note_discard(code: CodeType, decorator: object) -> None:
    if entries := entries_of(code):
        discards = [*discards_of(code)[-7:], Discard(entries, list(RECORDINGS), decorator)]
        resolve(_CONTEXTS).get_context(code)[_DISCARDS] = discards


def _module_at(match: re.Match[str], owners: Mapping[str, Any]) -> Any:
    found = owners[match["name"]]
    for name in re.findall(r"\['([^']+)'\]", match["modules"]):
        found = getattr(found, "_modules", {}).get(name)
    return found


def _follow(found: Any, steps: str) -> Any:
    """Follow the way from a wrapper, such as a decorator's or a partial, to the function in it."""
    try:
        for step in re.findall(_STEP, steps):
            found = found.__closure__[int(re.sub(r"\D", "", step))] if step.endswith("]") else getattr(found, step[1:])
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    return found


def _is_other_callable(guards: str, owners: Mapping[str, Any]) -> bool:
    for match in _TYPE.finditer(guards):
        if match["name"] in owners and not match["modules"] and id(type(owners[match["name"]])) != int(match["id"]):
            return True
    for match in _IDENTITY.finditer(guards):
        if match["name"] in owners:
            found = _follow(owners[match["name"]], match["steps"])
            if (found is None or inspect.isroutine(found) or inspect.iscode(found)) and id(found) != int(match["id"]):
                return True
    return False


def _is_other_architecture(guards: str, owners: Mapping[str, Any]) -> bool:
    def found(pattern: re.Pattern[str]) -> list[tuple[re.Match[str], Any]]:
        matches = [match for match in pattern.finditer(guards) if match["name"] in owners]
        return [(match, _module_at(match, owners)) for match in matches]

    def size(module: Any, key: str) -> str:
        return ", ".join(map(str, getattr(module._parameters.get(key), "shape", ["none"])))

    return (
        any(id(type(module)) != int(match["id"]) for match, module in found(_TYPE))
        or any(module is None or not hasattr(module, match["key"]) for match, module in found(_CHILD))
        or any(len(module._modules) != int(match["count"]) for match, module in found(_COUNT))
        or any(size(module, match["key"]) != match["size"] for match, module in found(_WEIGHT))
    )


def is_for_same_model(entry: CacheEntry, code: CodeType, variables: Mapping[str, Any], backend: Any) -> bool:
    """Whether an entry is for this model: False only for another function or architecture, compiled on its own.

    So the layers of a model that is compiled layer by layer count as one, as does a model with new adapters.
    """
    is_made_for_each_call = type(backend).__module__ == "torch"
    if is_made_for_each_call and entry.backend is backend:
        return True
    held = {name: variables.get(name) for name in ("self", *code.co_freevars)}
    owners = {name: value for name, value in held.items() if callable(value)}
    modules = {name: value for name, value in owners.items() if isinstance(value, torch.nn.Module)}
    gone = _GONE.search(str(getattr(entry.guards, "invalidation_reason", "")))
    if gone and gone["name"] in owners:
        return False
    guards = str(entry.guards) if owners else ""
    can_tell_calls_apart = is_made_for_each_call and entry.backend is not None
    return not (
        _is_other_callable(guards, owners) or (can_tell_calls_apart and _is_other_architecture(guards, modules))
    )
