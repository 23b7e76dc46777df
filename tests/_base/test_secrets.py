"""What a report shows of a value."""

import collections
import dataclasses
import functools
import os
import pathlib
import sys
import types

import pytest
import torch

from compiler_testing import Setting, isolated
from tests.helpers import messages

SECRET = "made-up-123"
LONG_SECRET = "ghp_" + "a1B2" * 9


@dataclasses.dataclass
class Credentials:
    value: str


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("mylibrary")
    vars(module).update(value=None, clients={}, items=[], password=None)
    monkeypatch.setitem(sys.modules, "mylibrary", module)
    return module


def reported(change, caplog, **options):
    with isolated(**options) as scope:
        change()
    assert scope.leaks
    return "\n".join([*messages(caplog), repr(scope.leaks)])


@pytest.mark.parametrize(
    "value",
    [
        SECRET,
        SECRET.encode(),
        ("me", SECRET),
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        collections.deque([SECRET]),
        {SECRET},
        Credentials(SECRET),
        collections.namedtuple("Login", "user word")("me", SECRET),
        functools.partial(print, token=SECRET),
        Credentials(SECRET).__repr__,
        pathlib.Path(SECRET),
        ValueError(SECRET),
    ],
    ids=lambda value: type(value).__name__,
)
def test_no_secret_whatever_holds_it(value, library, caplog):
    def change():
        library.value = torch.hub.load = sys.modules["stub"] = options["value"] = value
        library.items.append(value)

    options = {"value": None}
    setting = Setting("options", options.copy, options.update)
    assert SECRET not in reported(change, caplog, watch_packages="mylibrary", extra_state=[setting])


def test_no_secret_in_a_key_or_under_a_telling_name(library, caplog):
    def change():
        library.clients[LONG_SECRET], library.password, library.value = 1, "swordfish", {"token": "swordfish"}

    text = reported(change, caplog, watch_packages="mylibrary")
    assert LONG_SECRET not in text
    assert "swordfish" not in text
    assert library.clients == {}


@pytest.mark.parametrize(
    "name, value, is_shown",
    [
        ("PYTORCH_GITHUB_PAT", "word", False),
        ("TORCH_ANYTHING", "word", False),
        ("TORCH_HOME", "https://me:word@host", False),
        ("MYLIB_MODE", "word", False),
        ("TORCH_ANYTHING", "1", True),
        ("TORCH_HOME", "/some/folder", True),
        ("CUDA_VISIBLE_DEVICES", "0,1", True),
    ],
)
def test_variable_is_shown_only_if_it_is_known(name, value, is_shown, caplog):
    text = reported(lambda: os.environ.update({name: value}), caplog)
    assert (repr(value) in text) == is_shown


@pytest.mark.parametrize(
    "value, text",
    [
        ("max-autotune", "'max-autotune'"),
        ([1e-3, True, "cuda:0", torch.float16], "[0.001, True, 'cuda:0', torch.float16]"),
        (Credentials("fast"), "<Credentials>"),
        (reported, "<function reported>"),
    ],
)
def test_plain_values_are_shown_and_objects_by_their_type(value, text, library, caplog):
    assert f"(None -> {text})" in reported(lambda: setattr(library, "value", value), caplog, watch_packages="mylibrary")


@pytest.mark.parametrize("value", [{"password": 12345678}, [("password", "hunter")], ["--token", "hunter"]])
def test_no_secret_after_a_telling_word(value, library, caplog):
    text = reported(lambda: setattr(library, "value", value), caplog, watch_packages="mylibrary")
    assert "hunter" not in text
    assert "12345678" not in text


def test_text_of_a_known_setting_is_shown(caplog):
    assert "'/some/folder'" in reported(lambda: torch.hub.set_dir("/some/folder"), caplog)


def test_value_whose_repr_raises_is_shown_by_its_type(library, caplog):
    class Mode(str):
        def __repr__(self):
            raise RuntimeError

    with isolated(watch_packages="mylibrary"):
        library.value = Mode("fast")
    assert "(None -> <Mode>)" in messages(caplog)[0]
