"""Reading, comparing and restoring a list of probes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

from .model import LastingLeak, Leak, Probe, differing
from .values import same

_call = getattr(operator, "call", lambda get: get())  # the C version is new in Python 3.11

Snapshot = list[Any]  # one value for each probe of a table


@dataclasses.dataclass(eq=False)
class _Unreadable:
    error: Exception


def failure(name: str, step: str, error: Exception) -> RuntimeError:
    problem = RuntimeError(
        f"The {step} of {name!r} raised {error!r}. All other state is restored. "
        "If it comes from extra_state, make it work whatever a test has done, or take it out."
    )
    problem.__cause__ = error
    return problem


def equal(a: Any, b: Any) -> bool:
    """A quick comparison, in which False means only that a closer look is needed."""
    try:
        return bool(a == b)
    except Exception:  # a value such as a tensor
        return False


class Table:
    """Probes, in the order in which they have to be restored."""

    def __init__(self, probes: Iterable[Probe]) -> None:
        self.probes = list(probes)
        self._getters = [probe.get for probe in self.probes]

    def read(self, strict: bool = False) -> Snapshot:
        """The current values. A getter that raises is an error now if ``strict``, or else in ``restore``."""
        try:
            return list(map(_call, self._getters))
        except Exception:
            values = []
            for probe in self.probes:
                try:
                    values.append(probe.get())
                except Exception as error:
                    if strict:
                        raise failure(probe.name, "getter", error) from error
                    values.append(_Unreadable(error))
            return values

    def blend(self, base: Snapshot, source: Snapshot, a: Snapshot, b: Snapshot) -> Snapshot:
        """``base``, with the values of ``source`` wherever ``a`` and ``b`` differ."""
        result = list(base)
        for index, probe in enumerate(self.probes):
            values = base[index], source[index], a[index], b[index]
            if same(a[index], b[index]) or any(isinstance(value, _Unreadable) for value in values):
                continue
            if probe.keyed:
                keys = set(differing(a[index], b[index]))
                entries = base[index] | {key: item for key, item in source[index].items() if key in keys}
                result[index] = {k: item for k, item in entries.items() if k not in keys or k in source[index]}
            else:
                result[index] = source[index]
        return result

    def leaks(self, before: Snapshot, after: Snapshot) -> list[tuple[Probe, Leak]]:
        return [
            (probe, leak)
            for probe, old, new in zip(self.probes, before, after, strict=True)
            if not isinstance(old, _Unreadable) and not isinstance(new, _Unreadable)
            for leak in probe.leaks(old, new)
        ]

    def restore(self, target: Snapshot, seen: Snapshot, errors: list[Exception]) -> list[Leak]:
        """Write ``target`` wherever it differs, and return the leaks that ``seen`` showed.

        One setter can undo or disturb the state of a later row, so each row is read again in its
        turn. A leak counts only if it is both in ``seen`` and still there.
        """
        found = {leak.name: leak for _, leak in self.leaks(target, seen)}
        leaks = []
        for probe, wanted in zip(self.probes, target, strict=True):
            try:
                now = probe.get()
            except Exception as error:
                errors.append(failure(probe.name, "getter", error))
                self._write(probe, wanted, errors)
                continue
            if same(now, wanted):
                continue
            names = [leak.name for leak in probe.leaks(wanted, now) if leak.name in found]
            left = self._write(probe, wanted, errors)
            leaks += [LastingLeak(*found[n]) if left is None or n in left else found[n] for n in names]
        return leaks

    @staticmethod
    def _write(probe: Probe, value: Any, errors: list[Exception]) -> set[str] | None:
        """Return the names that still differ afterwards, or None if nothing could be written."""
        if probe.set is None or isinstance(value, _Unreadable):
            return None
        try:
            probe.set(value)
            return {leak.name for leak in probe.leaks(value, probe.get())}
        except Exception as error:
            errors.append(failure(probe.name, "setter", error))
            return None
