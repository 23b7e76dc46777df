import warnings

import pytest
import torch

from compiler_testing import CompilerTestCase
from tests.helpers import script

case = CompilerTestCase()


def warn_once_in_cpp():
    torch.frombuffer(b"1234", dtype=torch.uint8)


@pytest.mark.parametrize(
    "actual, expect, options, equal",
    [
        (1, "1", {}, True),
        (1, "2", {}, False),
        ("a\n  # note\nb", "a\nb", {"ignore_comments": True}, True),
        ("a\n  # note\nb", "a\nb", {}, False),
        ("a\n \nb", "a\nb\n", {"ignore_empty_lines": True}, True),
        ("a\n \nb", "a\nb", {"ignore_comments": True}, False),
        ("\x1b[31ma\x1b[0m", "a", {}, True),
        ("\x1b[31ma", "\x1b[31ma", {}, True),
        ("\x1b[31ma", "\x1b[32ma", {}, False),
    ],
)
def test_expected_inline(actual, expect, options, equal):
    if equal:
        case.assertExpectedInline(actual, expect, **options)
    else:
        with pytest.raises(AssertionError):
            case.assertExpectedInline(actual, expect, **options)


@pytest.mark.spawns
def test_accepting_a_number_rewrites_the_callers_literal(tmp_path):
    source = """
        from compiler_testing import CompilerTestCase
        CompilerTestCase().assertExpectedInline(42, '''0''')
    """
    script(tmp_path, source, EXPECTTEST_ACCEPT=1, fork=True)
    assert "(42, '''42''')" in (tmp_path / "script.py").read_text()


def test_warns_once_regex():
    for _ in range(2):
        with case.assertWarnsOnceRegex(UserWarning, "The given buffer is not writable"):
            warn_once_in_cpp()
    for category, regex in ((DeprecationWarning, ""), (UserWarning, "other")):
        with pytest.raises(AssertionError, match="UserWarning: mine"), case.assertWarnsOnceRegex(category, regex):
            warnings.warn("mine", stacklevel=1)
    assert not torch.is_warn_always_enabled()


def test_not_warn():
    case.assertNotWarn(lambda: torch.ones(1))
    for _ in range(2):
        with pytest.raises(AssertionError, match=r"(?s)not writable.*my message"):
            case.assertNotWarn(warn_once_in_cpp, "my message")


def test_a_later_base_keeps_its_own():
    class Own:
        precision = 0.5

        def assertNotWarn(self):
            return "own"

    test = type("T", (CompilerTestCase, Own), {})()
    assert (test.precision, test.assertNotWarn()) == (0.5, "own")
