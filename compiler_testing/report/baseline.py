"""The baseline: a file of what is known to be wrong, and how a run compares with it."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._base.secrets import shown_id
from .files import replace_file
from .findings import object_of
from .summary import first_of

VERSION = 1
ACCEPT_VARIABLE = "COMPILER_TESTING_ACCEPT"

#: In place of a number of runs: one will do, provided that no test of the session is left unrun.
UNLESS_CUT_SHORT = 0

#: By the id of each owner, the names of what is wrong with it.
Entries = dict[str, set[str]]

_CONFLICT = re.compile(rb"^(<{7}|>{7})", re.MULTILINE)
_NUMBERED_HOOK = re.compile(r"(.*hooks\[)\d+\]")
_KEYS = {"<hidden>": r"b?['\"].*['\"]", "<int>": r"\d{10,}"}
_MAX_LISTED = 5


class BaselineError(ValueError):
    """A baseline cannot be read or written."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object. ``json`` by itself would drop all but the last of two equal keys."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r} twice")
    return dict(pairs)


def _entries_of(document: Any) -> Entries:
    if not isinstance(document, dict) or document.keys() != {"version", "owners"}:
        raise ValueError('it has to be an object with just the keys "version" and "owners"')
    if repr(document["version"]) != str(VERSION):
        raise ValueError(f"its version is {document['version']!r}, not the number {VERSION}")
    if not isinstance(document["owners"], dict):
        raise ValueError('"owners" is not an object')
    entries: Entries = {}
    for owner, names in document["owners"].items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"the entry of {owner!r} is not a list of names")
        entries.setdefault(shown_id(owner), set()).update(names)
    return entries


def read(path: str) -> Entries:
    """Read a baseline. One that does not exist yet lists nothing."""
    try:
        data = Path(path).read_bytes()
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise BaselineError(f"The baseline {path} cannot be read: {error.strerror}. Name a JSON file.") from None
    if conflict := _CONFLICT.search(data):
        line = data.count(b"\n", 0, conflict.start()) + 1
        raise BaselineError(
            f"The baseline {path} has a merge conflict at line {line}. "
            f"Take either side, then run all tests with {ACCEPT_VARIABLE}=1."
        )
    try:
        if not data.strip():
            raise ValueError("it is empty")
        document = json.loads(data, object_pairs_hook=_without_repeats)
        version = document.get("version") if isinstance(document, dict) else None
        if not (isinstance(version, int) and version > VERSION):
            return _entries_of(document)
    except ValueError as error:
        raise BaselineError(
            f"The baseline {path} is damaged, as it is not valid JSON of a baseline: {error}. "
            f"Repair it, or delete it and run all tests with {ACCEPT_VARIABLE}=1."
        ) from None
    raise BaselineError(
        f"The baseline {path} has version {version}, which is newer than version {VERSION} that this release reads. "
        "Upgrade compiler_testing."
    )


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other runs from writing in a folder. The file cannot hold the lock, as it is replaced."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):  # Windows and some network drives have no such lock
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def entry_for(name: str, listed: set[str]) -> str | None:
    """Find the entry that covers a name: the name itself, the whole state of a flag, or the whole object's wildcard."""
    wholes = name, name.rpartition(": ")[0], name.partition(": ")[0]
    for entry in (*wholes, *map(object_of, wholes)):
        if entry in listed:
            return entry
    if "hooks[" in name or "<" in name:
        return next((entry for entry in sorted(listed) if _is_earlier_name(entry, name)), None)
    return None


def _is_earlier_name(entry: str, name: str) -> bool:
    """Whether an entry shows a key that names now leave out: a hook's number, an address or a secret."""
    if hook := _NUMBERED_HOOK.fullmatch(entry):
        return name.startswith(hook[1])
    return bool(re.fullmatch(re.sub("<hidden>|<int>", lambda hidden: _KEYS[hidden[0]], re.escape(name)), entry))


class Observation(NamedTuple):
    """What one run of one owner has shown."""

    baseline: str
    owner: str
    names: list[str]
    #: Tells the runs of one owner apart. None for one that has not come to its end, and so proves nothing absent.
    run: str | None = ""
    #: How many different runs it takes to show all that the owner does.
    runs_needed: int = 1


class Comparison:
    """What a run has seen of the owners in one baseline."""

    def __init__(self, path: str) -> None:
        self.path, self.listed = path, read(path)
        self._seen: Entries = collections.defaultdict(set)
        self._runs: dict[str, set[str]] = collections.defaultdict(set)
        self._complete: set[str] = set()

    def add(self, observation: Observation) -> None:
        owner = shown_id(observation.owner)
        self._seen[owner].update(observation.names)
        if observation.run is not None:
            self._runs[owner].add(observation.run)
            if len(self._runs[owner]) >= observation.runs_needed:
                self._complete.add(owner)

    def _fixed(self, listed: Entries) -> list[tuple[str, str]]:
        gone = ((owner, name) for owner in self._complete for name in listed.get(owner, set()) - self._seen[owner])
        return sorted(gone)

    def about_fixed(self) -> list[str]:
        """Give the lines that name what is listed and has not happened."""
        fixed = self._fixed(self.listed)
        if not fixed:
            return []
        title = f"{len(fixed)} fixed in the baseline {self.path}; remove them with {ACCEPT_VARIABLE}=1:"
        return [title, *first_of([f"fixed: {owner}: {name}" for owner, name in fixed], _MAX_LISTED)]

    def accept(self) -> list[str]:
        """Rewrite the entries of what has run, and give a line that says so if the file has changed."""
        file = Path(self.path).resolve()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with _locked(file.parent):
                entries = read(self.path)  # again, as another shard may have written since
                fixed = self._fixed(entries)
                added = [
                    (owner, name) for owner, seen in self._seen.items() for name in seen - entries.get(owner, set())
                ]
                if file.exists() and not (fixed or added):
                    return []
                for owner, name in fixed:
                    entries[owner].remove(name)
                for owner, name in added:
                    entries.setdefault(owner, set()).add(name)
                owners = {owner: sorted(names) for owner, names in sorted(entries.items()) if names}
                replace_file(file, json.dumps({"version": VERSION, "owners": owners}, indent=2) + "\n")
        except OSError as error:
            raise BaselineError(f"The baseline {self.path} cannot be written: {error}. It is as it was.") from None
        return [f"Accepted into the baseline {self.path}: {len(added)} added, {len(fixed)} fixed and removed."]
