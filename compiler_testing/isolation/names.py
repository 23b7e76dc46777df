"""Choosing state by the names that reports use, as ``keep_state`` and ``allowed_leaks`` do."""

from __future__ import annotations

import difflib
import functools
import re
import sys
from collections.abc import Iterable

from .._base.gate import load_dynamo, plugin_name
from .._base.options import Options
from .catalogue import ALL_ROWS, MIRRORS, all_names
from .objects import modules, monkeypatches
from .packages import can_be_found, check_package, state_names
from .row import UNSET, Change, Leak, Policy, Row
from .rows import config, interpreter
from .table import Snapshot, apply, diff

_DEVICE = r"(?: \(\w+\))?"  # "autocast" stands for the row of every device
_OF_OBJECTS = modules.MODULES, monkeypatches.MONKEYPATCHES, monkeypatches.ELSEWHERE, interpreter.ARGUMENTS


class Names:
    """Patterns in which ``*`` is the only wildcard."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        alternatives = (".*".join(map(re.escape, pattern.split("*"))) for pattern in self.patterns)
        self._match = re.compile(f"(?:{'|'.join(alternatives) or '(?!)'}){_DEVICE}", re.DOTALL).fullmatch

    def __contains__(self, name: str) -> bool:
        if self._match(name):
            return True
        # A plug-in device's rows are named before the device is renamed, and its leaks after.
        if self.patterns and name.startswith("autocast"):
            spellings = "(privateuseone)", f"({plugin_name()})"
            return bool(self._match(name.replace(*spellings)) or self._match(name.replace(*spellings[::-1])))
        return False

    def __add__(self, patterns: Iterable[str]) -> Names:
        return named(tuple(dict.fromkeys((*self.patterns, *patterns))))

    def covers(self, leak_name: str) -> bool:
        """Whether the patterns match a leak's name, or the name of the leak's row."""
        if not self.patterns:
            return False
        rows = [row.name for row in ALL_ROWS if row.entry_names and leak_name in named((row.entry_names,))]
        if any(name in self for name in [leak_name, *rows]):
            return True
        if config.CONFIG.name in self and leak_name in config.key_names():
            return True
        return monkeypatches.MONKEYPATCHES.name in self and monkeypatches.may_be_a_patch(leak_name)

    def without(self, leaks: Iterable[Leak]) -> list[Leak]:
        """List the leaks that the patterns do not cover."""
        return [leak for leak in leaks if not self.covers(leak.name)]


named = functools.lru_cache(maxsize=256)(Names)
NOTHING = named(())
_OF_SETTINGS = Names(
    row.entry_names or row.name for row in ALL_ROWS if row.policy is Policy.REPORT and row not in _OF_OBJECTS
)


def is_torchs_setting(name: str) -> bool:
    """Whether a leak names a known setting, as opposed to an object that a test has put somewhere."""
    return name in _OF_SETTINGS or (name.startswith("torch.") and name in config.key_names())


def _names_of(change: Change) -> list[str]:
    """List the names that can select a change to one entry of a keyed row."""
    row = change.row
    before, after = ({} if value is UNSET else {change.key: value} for value in (change.before, change.after))
    return [row.name, *(leak.name for leak in row.leaks(before, after)), *row.entry_names_of(change.key)]


def except_kept(target: Snapshot, now: Snapshot, kept: Names) -> tuple[Snapshot, set[Row]]:
    """Return ``target`` with the kept entries of keyed rows as they are now, and the set of kept unkeyed rows."""
    if not kept.patterns:
        return target, set()
    changes = diff(target, now)
    for name, mirrors in MIRRORS.items():
        if any(change.row.name in kept and change.row.name in named((name,)) for change in changes):
            kept += mirrors
    entries = [change for change in changes if change.row.keyed]
    entries = [change for change in entries if any(name in kept for name in _names_of(change))]
    return apply(target, entries), {row for row in target if not row.keyed and row.name in kept}


def check_names(options: Options, *outer: Options) -> Options:
    """Refuse a name in the options that can match nothing. A name may refer to the state of ``outer`` options."""
    for package in options.watch_packages:
        check_package(package)
    if options.keep_state or options.allowed_leaks:
        extra = [state.name for given in (options, *outer) for state in given.extra_state]
        for option in ("keep_state", "allowed_leaks"):
            for pattern in getattr(options, option):
                _check_name(option, pattern, (*extra, *state_names(options.watch_packages)))
    return options


def _may_be_imported_later(pattern: str) -> bool:
    """Whether a pattern could name a key of a config module that is not imported yet."""
    module, _, key = pattern.rpartition(".")
    if module not in sys.modules:
        return can_be_found(module)
    return module.partition(".")[0] != "torch" and "*" in key and hasattr(sys.modules[module], "__path__")


def _can_match(pattern: str, known: list[str]) -> bool:
    if any(_can_both_match(pattern, name) for name in known):
        return True
    return _may_be_imported_later(pattern) or monkeypatches.may_be_a_patch(pattern)


def _first_of_several(pattern: str, known: list[str]) -> str | None:
    """Return the known name that a pattern starts with, if more text follows, which our wildcards would swallow."""
    for gap in re.finditer(r"\s*[,;#]\s*|\s+", pattern):
        first, rest = pattern[: gap.start()], pattern[gap.end() :]
        is_closed = all(first.count(start) == first.count(end) for start, end in ("[]", "()"))
        if is_closed and _can_match(first, known) and (gap[0].strip() or (rest != "*" and _can_match(rest, known))):
            return first
    return None


@functools.lru_cache(maxsize=256)
def _check_name(option: str, pattern: str, extra_names: tuple[str, ...]) -> None:
    load_dynamo()
    known = [*extra_names, *all_names(), *config.key_names()]
    if pattern not in known and (first := _first_of_several(pattern, known)):
        raise ValueError(
            f"{option} names {pattern!r}, which has more after the name {first!r}. "
            "Give each name by itself: as an item of a list, or in an ini file on a line of its own."
        )
    if _can_match(pattern, known):
        return
    (closest,) = difflib.get_close_matches(pattern, known, n=1, cutoff=0)
    raise ValueError(
        f"{option} names {pattern!r}, which matches no watched state. Did you mean {closest!r}? "
        "Use a name as reports give it, with * for any text. Your own state has to be in extra_state or watch_packages."
    )


def _can_both_match(pattern: str, name: str) -> bool:
    if "*" not in name or "*" not in pattern:
        return name in named((pattern,)) or ("*" in name and pattern in named((name,)))
    # With a wildcard in each, only the text before the first and after the last has to agree.
    starts = sorted((text.partition("*")[0] for text in (pattern, name)), key=len)
    ends = sorted((text.rpartition("*")[2] for text in (pattern, name)), key=len)
    inside = starts[0] or ends[0]  # or "*typo*" would pass as part of any name that varies
    return bool(inside) and starts[1].startswith(starts[0]) and ends[1].endswith(ends[0])
