"""Choosing state by the names that reports use, as ``keep_state`` and ``allowed_leaks`` do."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable

from .._torch import load_dynamo
from . import catalogue
from .objects import modules, monkeypatches
from .row import Restored, Row
from .rows import accelerators, config
from .table import Snapshot, Table

_DEVICE = r"(?: \(\w+\))?"  # "autocast" stands for the row of every device


class Names:
    """Patterns in which ``*`` is the only wildcard."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self.patterns = tuple(patterns)
        alternatives = (".*".join(map(re.escape, pattern.split("*"))) for pattern in self.patterns)
        self._match = re.compile(f"(?:{'|'.join(alternatives) or '(?!)'}){_DEVICE}", re.DOTALL).fullmatch

    def __contains__(self, name: str) -> bool:
        if self._match(name):
            return True
        # A plug-in device's rows are named before it is, and its leaks after.
        if self.patterns and name.startswith("autocast"):
            spellings = "(privateuseone)", f"({accelerators.plugin_name()})"
            return bool(self._match(name.replace(*spellings)) or self._match(name.replace(*spellings[::-1])))
        return False

    def __add__(self, patterns: Iterable[str]) -> Names:
        return named(tuple(dict.fromkeys((*self.patterns, *patterns))))

    def _covers(self, leak_name: str) -> bool:
        """Whether a leak is named here, itself or through its row."""
        rows = [
            row.name for row in catalogue.all_settings() if row.entry_names and leak_name in named((row.entry_names,))
        ]
        if leak_name in config.key_names():
            rows.append(config.CONFIG.name)
        if monkeypatches.may_be_a_patch(leak_name):
            rows.append(monkeypatches.MONKEYPATCHES.name)
        return any(name in self for name in [leak_name, *rows])

    def without(self, restored: Restored) -> Restored:
        """The same findings, less the leaks that are named here."""
        if not self.patterns:
            return restored
        return Restored([leak for leak in restored.leaks if not self._covers(leak.name)], restored.errors)


named = functools.lru_cache(maxsize=256)(Names)
NOTHING = named(())


def is_torchs_setting(name: str) -> bool:
    """Whether a leak is of a setting that we know, as opposed to an object that a test has put somewhere."""
    rows = [row for row in catalogue.all_settings() if row not in (modules.MODULES, monkeypatches.MONKEYPATCHES)]
    patterns = tuple(row.entry_names or row.name for row in rows)
    return name in named(patterns) or (name.startswith("torch.") and name in config.key_names())


def spare(table: Table, target: Snapshot, now: Snapshot, kept: Names) -> tuple[Snapshot, set[Row]]:
    """What to restore to, with the kept entries of keyed rows as they are now, and the other rows to leave."""
    changes = table.diff(target, now) if kept.patterns else []
    for name, mirrors in catalogue.MIRRORS.items():
        if any(change.row.name in kept and change.row.name in named((name,)) for change in changes):
            kept += mirrors
    entries = [
        change
        for change in changes
        if change.row.keyed and any(name in kept for name in [change.row.name, *table.names(target, change)])
    ]
    return table.apply(target, entries), {row for row in table.rows if not row.keyed and row.name in kept}


@functools.lru_cache(maxsize=256)
def check_name(option: str, pattern: str, extra_names: tuple[str, ...]) -> None:
    """Refuse a name that can match nothing."""
    load_dynamo()
    known = [*extra_names, *catalogue.all_names(), *config.key_names()]
    if any(_can_both_match(pattern, name) for name in known):
        return
    if config.may_be_imported_later(pattern) or monkeypatches.may_be_a_patch(pattern):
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
