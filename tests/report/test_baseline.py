"""The baseline's file."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from compiler_testing.report.baseline import BaselineError, Comparison, Observation, entry_for, read
from compiler_testing.report.runner import Runner

# A stored format: every later release has to read this text as it stands.
VERSION_1 = b"""\
{
  "version": 1,
  "owners": {
    "conftest.py::precision": [
      "float32 precision"
    ],
    "tests/test_a.py::test_one[caf\\u00e9]": [
      "default dtype",
      "os.environ['A']"
    ]
  }
}
"""
ENTRIES = {
    "tests/test_a.py::test_one[café]": {"os.environ['A']", "default dtype"},
    "conftest.py::precision": {"float32 precision"},
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "known.json"


def accept(file, entries, **how):
    comparison = Comparison(str(file))
    for owner, names in entries.items():
        comparison.add(Observation(str(file), owner, list(names), **how))
    return comparison.accept()


def test_version_1_is_written(file):
    accept(file, ENTRIES)
    assert file.read_bytes() == VERSION_1
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize(
    "data",
    [VERSION_1, b"\xef\xbb\xbf" + VERSION_1, VERSION_1.replace(b"\n", b"\r\n"), VERSION_1.decode().encode("utf-16")],
)
def test_version_1_is_read_and_left_alone_while_it_holds(file, data):
    file.write_bytes(data)
    assert read(str(file)) == ENTRIES
    assert accept(file, ENTRIES) == []
    assert file.read_bytes() == data


@pytest.mark.parametrize(
    "data, cause",
    [
        (b"", "it is empty"),
        (VERSION_1[:60], "not valid JSON.*line 4"),
        (b"\xff\x80{}", "damaged"),
        (b"[]", "has to be an object"),
        (b'{"version": 1, "leaks": []}', "just the keys"),
        (b'{"version": "1", "owners": {}}', "its version is '1'"),
        (b'{"version": true, "owners": {}}', "its version is True"),
        (b'{"version": 1, "owners": {"a": "grad mode"}}', "the entry of 'a' is not a list"),
        (b'{"version": 1, "owners": {"a": ["x"], "a": ["y"]}}', "the key 'a' twice"),
        (b'{"version": 2, "other": 1}', "has version 2.*Upgrade"),
        (b"{\r\n<<<<<<< HEAD\r\n=======\r\n>>>>>>> other\r\n}", "merge conflict at line 2"),
    ],
)
def test_bad_file_is_refused_with_its_cause_and_never_overwritten(file, data, cause):
    comparison = Comparison(str(file))
    comparison.add(Observation(str(file), "a", ["grad mode"]))
    file.write_bytes(data)
    with pytest.raises(BaselineError, match=cause):
        read(str(file))
    with pytest.raises(BaselineError, match=cause):
        comparison.accept()
    assert file.read_bytes() == data


def test_only_complete_runs_drop_entries(file):
    accept(file, {"a": ["x"], "b": ["x"], "c": ["x"], "d": ["x"]})
    accept(file, {"a": []})
    accept(file, {"b": ["y"]}, run=None)
    accept(file, {"c": []}, runs_needed=2)
    assert read(str(file)) == {"b": {"x", "y"}, "c": {"x"}, "d": {"x"}}


def test_shards_that_accept_at_once_lose_nothing(file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: accept(file, {f"test_{n}": ["grad mode"]}), range(40)))
    assert len(read(str(file))) == 40


@pytest.mark.parametrize("error, raised", [(KeyboardInterrupt, KeyboardInterrupt), (OSError, BaselineError)])
def test_write_that_is_cut_short_leaves_the_old_file(file, error, raised):
    file.write_bytes(VERSION_1)
    with mock.patch("os.fsync", side_effect=error), pytest.raises(raised):
        accept(file, {"new": ["grad mode"]})
    assert file.read_bytes() == VERSION_1
    assert os.listdir(file.parent) == [file.name]


def test_link_and_mode_survive(file):
    file.write_bytes(VERSION_1)
    file.chmod(0o640)
    (link := file.with_name("link.json")).symlink_to(file)
    accept(link, {"new": ["grad mode"]})
    assert link.is_symlink()
    assert ("new" in read(str(file)), file.stat().st_mode & 0o777) == (True, 0o640)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_two_branches_merge(tmp_path):
    files = [tmp_path / name for name in ("ours", "base", "theirs")]
    for file in files:
        accept(file, {f"test_{n}": ["grad mode"] for n in "bcdefg"})
    accept(files[0], {"test_c": [], "test_h": ["default dtype"]})
    accept(files[2], {"test_a": ["default dtype"], "test_e": []})
    subprocess.run(["git", "merge-file", *files], check=True)
    assert list(json.loads(files[0].read_bytes())["owners"]) == [f"test_{n}" for n in "abdfgh"]


@pytest.mark.parametrize(
    "entry, name, is_covered",
    [
        ("lib.CACHE[1099511627776]", "lib.CACHE[<int>]", True),
        ("lib.CACHE[7]", "lib.CACHE[<int>]", False),
        ("lib.CLIENTS['01234567-89ab-cdef-0123-456789abcdef']", "lib.CLIENTS[<hidden>]", True),
        ("lib.model._forward_hooks[3]", "lib.model._forward_hooks[<int>]", True),
        ("module forward hooks[3]", "module backward hooks[log]", False),
        ("print options", "print options: precision", True),
        ("print options: linewidth", "print options: precision", False),
        ("lib.CACHE", "lib.CACHE['key']", False),
    ],
)
def test_what_an_entry_covers(entry, name, is_covered):
    assert entry_for(name, {entry}) == (entry if is_covered else None)


def test_secret_in_a_parameter_is_not_written_and_its_entry_holds(file, monkeypatch):
    monkeypatch.setenv("API_TOKEN", "sk-9f8e7d6c5b4a")
    monkeypatch.setenv("AUTH_MODE", "default")
    accept(file, {"t[sk-9f8e7d6c5b4a]": ["a"], "t[default]": ["b"]})
    assert json.loads(file.read_text())["owners"] == {"t[<hidden>]": ["a"], "t[default]": ["b"]}
    assert Runner().listed(str(file), "t[sk-9f8e7d6c5b4a]") == {"a"}

    file.write_text(json.dumps({"version": 1, "owners": {"t[sk-9f8e7d6c5b4a]": ["a"]}}))
    assert Runner().listed(str(file), "t[sk-9f8e7d6c5b4a]") == {"a"}
