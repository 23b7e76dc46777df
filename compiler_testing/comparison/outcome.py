"""One run of the user's code, reduced to what can be compared with another."""

from __future__ import annotations

import contextlib
import dataclasses
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._compat import is_compiler_error, is_tracing_error, patch_config
from .._values import detached_copy
from ..state.probes import catalogue, kept_code
from ..state.probes.compiled import reset_dynamo
from ..state.probes.generators import SavedGenerators
from ..state.watch import Watch
from .checkpoint import Checkpoint
from .closeness import leaf_difference
from .walk import leaves


@dataclasses.dataclass
class Outcome:
    """The values that a run produced, by path, and the exception that ended it, if one did."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: Exception | None = None

    def add(self, path: str, value: Any) -> None:
        for leaf_path, leaf in leaves(value, path):
            self.values[leaf_path] = copy = detached_copy(leaf)  # later code may change it in place
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad:
                copy.requires_grad_()


def run(call: Callable[[], Any]) -> Outcome:
    outcome = Outcome()
    try:
        output = call()
    except Exception as error:
        outcome.error = error
    else:
        outcome.add("output", output)
    return outcome


@contextlib.contextmanager
def repeatable(checkpoint: Checkpoint) -> Iterator[None]:
    """Compile from nothing, with eager's random numbers, and leave everything as it was found."""
    known = catalogue()
    generators, watch = SavedGenerators(known.generators), Watch(known.settings)
    try:
        watch.start()
        kept_code.hide(watch)
        reset_dynamo()
        with patch_config({"torch._inductor.config.fallback_random": True})[0]:
            yield
    finally:
        watch.stop()
        errors = watch.restore().errors + generators.restore(rewind=True).errors
        kept_code.show(watch)
        reset_dynamo()
        checkpoint.restore()
        if errors:
            raise errors[0]


def _same_error(actual: Exception, expected: Exception) -> bool:
    if is_compiler_error(actual) and not is_compiler_error(expected):
        # Dynamo reports an error that it meets while tracing as one of its own, and quotes it.
        return is_tracing_error(actual) and type(expected).__name__ in str(actual)
    return type(actual) is type(expected)


def _ending(outcome: Outcome) -> str:
    if outcome.error is None:
        return "returned"
    return f"raised {type(outcome.error).__name__}: {textwrap.shorten(str(outcome.error), 200)}"


def differences(actual: Outcome, expected: Outcome, rtol: float | None = None, atol: float | None = None) -> list[str]:
    if actual.error or expected.error:
        if actual.error and expected.error and _same_error(actual.error, expected.error):
            return []
        return [f"exception: compiled {_ending(actual)}, but eager {_ending(expected)}"]
    found = []
    for path in expected.values | actual.values:
        if path not in actual.values or path not in expected.values:
            found.append(f"{path} is {'missing' if path in expected.values else 'not there in eager'}")
        elif difference := leaf_difference(actual.values[path], expected.values[path], rtol, atol):
            found.append(f"{path} {difference}")
    return found
