"""What a report shows of a value."""

import collections
import dataclasses
import functools
import logging
import os
import pathlib
import sys
import types

import pytest
import torch

from compiler_testing import Setting, isolated, record_compiles
from compiler_testing._base.secrets import without_values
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


TOKENS = [LONG_SECRET, SECRET, "hunter2", "xoxb-1234-5678-abcdef", "https://me:pw@example.invalid/x", "it's a secret!"]


@pytest.mark.parametrize("token", TOKENS)
@pytest.mark.parametrize("wrap", [lambda text: text, lambda text: ("me", text)], ids=["alone", "in a tuple"])
def test_no_secret_in_the_reason_of_a_recompile(token, wrap):
    fn = torch.compile(lambda x, password: x + 1 if password == wrap("a") else x + 2, backend="eager")
    with record_compiles() as record:
        fn(torch.ones(1), wrap(token))
        fn(torch.ones(1), wrap("a"))
    assert "password" in str(record)
    assert token not in str(record)


@pytest.mark.parametrize("token", TOKENS)
def test_no_secret_in_the_reason_of_a_graph_break(token, monkeypatch):
    def fn(x):
        logging.getLogger("mylibrary").debug("using %s", os.environ["SERVICE_TOKEN"])
        return x + 1

    monkeypatch.setenv("SERVICE_TOKEN", token)
    with record_compiles() as record:
        torch.compile(fn, backend="eager")(torch.ones(1))
    assert record.graph_breaks
    assert token not in str(record) + repr(record.graph_breaks)


@pytest.mark.parametrize("text", ["mode == 'nearest'", "tensor 'x' size mismatch", "Qwen2VLForConditionalGeneration"])
def test_names_and_words_stay_in_dynamos_texts(text):
    assert without_values(text) == text


def test_no_value_of_the_command_line_is_shown(caplog, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train", "--fast", "--user", "me", "-p", "old"])
    text = reported(lambda: sys.argv.__setitem__(slice(5, 6), ["hunter", "--slow"]), caplog)
    assert "--slow" in text
    assert "hunter" not in text


@pytest.mark.parametrize("key", ["hunter-two", "xoxb-1234-5678-abcdef", "01234567-89ab-cdef-0123-456789abcdef"])
def test_no_secret_in_the_name_of_a_key(key, library, caplog, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "hunter-two")
    assert key not in reported(lambda: library.clients.update({key: 1}), caplog, watch_packages="mylibrary")
