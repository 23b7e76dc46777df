"""A setting is obeyed or refused."""

import pytest

from compiler_testing import isolated
from compiler_testing._base.options import may_fork
from compiler_testing.report.runner import current_runner


@pytest.mark.parametrize("text, forks", [("", True), *((text, False) for text in ("off", "OFF", "false", " No", "0"))])
def test_own_process_is_turned_off_in_any_spelling(monkeypatch, text, forks):
    monkeypatch.setenv("COMPILER_TESTING_OWN_PROCESS", text)
    assert may_fork() is forks


@pytest.mark.parametrize("text, cause", [("nope", "set it to one of"), ("1", "can only be 'off'")])
def test_own_process_refuses_the_rest(monkeypatch, text, cause):
    monkeypatch.setenv("COMPILER_TESTING_OWN_PROCESS", text)
    with pytest.raises(ValueError, match=cause):
        may_fork()


@pytest.mark.parametrize("text, accepts", [("1", True), ("True", True), ("0", False), ("false", False), ("", False)])
def test_accept(monkeypatch, text, accepts):
    monkeypatch.setenv("COMPILER_TESTING_ACCEPT", text)
    assert current_runner().is_accepting is accepts


@pytest.mark.parametrize(
    "line",
    [
        "os.environ['A'], os.environ['B']",
        "os.environ['A'] os.environ['B']",
        "os.environ['A'];os.envron['B']",
        "default dtype grad mode",
        "json.decoder, json.encoder",
        "json.decoder  # why",
        "kernel of aten::erf for CPU, grad mode",
    ],
)
def test_two_names_in_one_are_refused(line):
    with pytest.raises(ValueError, match="Give each name by itself") as caught:
        isolated(keep_state=line, watch_packages="json")
    assert line in str(caught.value)


@pytest.mark.parametrize("name", ["json.TABLE[(1, 2)]", "os.environ['A, B']", "autocast *", "autocast (cpu)"])
def test_one_name_may_have_gaps(name):
    with isolated(keep_state=name, watch_packages="json") as scope:
        pass
    assert scope.leaks == []
