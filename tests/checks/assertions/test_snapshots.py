import runpy

import pytest
import torch

from compiler_testing import CompilerTestCase, assert_expected_graph
from compiler_testing.checks.assertions.snapshots import graph_text
from tests.helpers import python, script, write


def test_graph_has_no_addresses_paths_or_lines_and_does_not_depend_on_earlier_calls():
    def fn(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        torch._dynamo.graph_break()
        return y.add_(x.add_(1))

    x = torch.ones(3)
    text = graph_text(fn, (x,))
    assert text.count("class GraphModule") == 2 and "torch.sin" in text
    assert not any(part in text for part in ("0x", ".py", "#"))
    torch.compile(fn, backend="eager")(torch.ones(5))
    assert_expected_graph(fn, (x,), text)
    assert x.tolist() == [1, 1, 1]
    with pytest.raises(AssertionError, match=r"f32\[4\]"):
        CompilerTestCase().assertExpectedGraph(fn, (torch.ones(4),), text)


def test_kwargs_and_compile_options():
    def fn(x, *, shift):
        return x + shift

    args, options = (torch.ones(3),), {"kwargs": {"shift": torch.ones(3)}, "dynamic": True}
    text = graph_text(fn, args, **options)
    assert "L_shift_" in text and "Sym(" in text
    assert_expected_graph(fn, args, text, **options)
    CompilerTestCase().assertExpectedGraph(fn, args, text, **options)
    with pytest.raises(AssertionError, match=r"f32\[3\]"):
        assert_expected_graph(fn, args, text, kwargs=options["kwargs"])


def test_bad_input():
    with pytest.raises(TypeError, match="Pass kwargs= by keyword"):
        assert_expected_graph(torch.sin, (torch.ones(1),), {})
    with pytest.raises(TypeError, match="args must be a tuple"):
        assert_expected_graph(torch.sin, [torch.ones(1)], "")
    with pytest.raises(AssertionError, match="Nothing was compiled"):
        assert_expected_graph(lambda x: x, (torch.ones(1),), "")


@pytest.mark.spawns
def test_accept_rewrites_the_literals_in_the_callers_file(tmp_path):
    write(
        tmp_path,
        test_it='''
        import torch
        from compiler_testing import CompilerTestCase, assert_expected_graph

        def fail():
            raise ValueError(f"at {__file__}:12")

        class T(CompilerTestCase):
            def test(self):
                assert_expected_graph(lambda x: x.sin(), (torch.ones(2),), """""")
                self.assertExpectedGraph(
                    lambda x: x.cos(),
                    (torch.ones(2),),
                    """old""",
                )
                self.assertExpectedInlineMunged(ValueError, fail, """""")
        ''',
    )
    python("-m", "unittest", cwd=tmp_path, status=1, fork=True)
    python("-m", "unittest", cwd=tmp_path, EXPECTTEST_ACCEPT=1, fork=True)
    source = (tmp_path / "test_it.py").read_text()
    assert all(text in source for text in ("l_x_.sin()", "l_x_.cos()", '"""at test_it.py:N"""'))
    python("-m", "unittest", cwd=tmp_path, fork=True)


def test_munged_assertion_fails():
    case = CompilerTestCase()
    with pytest.raises(AssertionError, match="Did not raise KeyError"):
        case.assertExpectedInlineMunged(KeyError, dict, """""")
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT"):
        case.assertExpectedInlineMunged(KeyError, lambda: {}["a"], """'b'""")
    case.assertExpectedInlineMunged(KeyError, lambda: {}["a"], """'A'""", post_munge=str.upper)


@pytest.mark.spawns
def test_munged_text_is_what_suites_written_for_torchs_class_expect(tmp_path):
    script(
        tmp_path,
        """
        import torch
        from torch.testing._internal.common_utils import munge_exc
        from compiler_testing import CompilerTestCase

        def breaks(x):
            torch._dynamo.graph_break()

        for fn in (lambda x: breaks(x), lambda x: x + 1 if x.sum() else x, lambda x: torch.nn.functional.unfold(x, 9)):
            for suppress in (True, False):
                try:
                    torch.compile(fn, backend="eager", fullgraph=True)(torch.ones(2))
                except Exception as caught:
                    error = caught

                def again():
                    raise error

                expected = munge_exc(error, suppress_suffix=suppress)
                CompilerTestCase().assertExpectedInlineMunged(Exception, again, expected, suppress_suffix=suppress)
        """,
    )


SOURCE = "from compiler_testing import CompilerTestCase\n# é\ndef check(text):\n    {call}\n    {call}\n"
CALL = 'CompilerTestCase().assertExpectedInline(text, {prefix}"""old""")'


def accepted(file, text, monkeypatch):
    """Accept ``text`` into a file, check that the file then passes, and return its bytes."""
    with monkeypatch.context() as patch:
        patch.setenv("EXPECTTEST_ACCEPT", "1")
        runpy.run_path(str(file))["check"](text)
    runpy.run_path(str(file))["check"](text)
    return file.read_bytes()


@pytest.mark.parametrize("prefix", ["", "r"])
@pytest.mark.parametrize("text", ["3\u00d73", "a\\b\n\u4e2d\n", 'ends with "', 'a """" b', "\x00\r\n\u2028", "\\"])
def test_accept_writes_any_text(tmp_path, monkeypatch, text, prefix):
    file = tmp_path / "it.py"
    file.write_text(SOURCE.format(call=CALL.format(prefix=prefix)), encoding="utf-8")
    assert b"old" not in accepted(file, text, monkeypatch)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding, head, written",
    [("utf-8", "", "\u4e2d"), ("utf-8-sig", "", "\u4e2d"), ("latin-1", "# coding: latin-1\n", "\\u4e2d")],
)
def test_accept_keeps_line_ends_and_encoding(tmp_path, monkeypatch, line_end, encoding, head, written):
    def saved(call):
        return (head + SOURCE.format(call=call)).replace("\n", line_end).encode(encoding)

    file, call = tmp_path / "it.py", CALL.format(prefix="")
    file.write_bytes(saved(call))
    assert accepted(file, "é\n\u4e2d", monkeypatch) == saved(call.replace("old", f"\\\né\n{written}"))
    assert (tmp_path / "it.py.bak").read_bytes() == saved(call)


@pytest.mark.parametrize("arguments", ['"""a""" and text, "old"', """\'a \"\"\" b\' and text, \'\'\'old\'\'\'"""])
def test_accept_rewrites_the_snapshot_and_no_other_string(tmp_path, monkeypatch, arguments):
    file = tmp_path / "it.py"
    file.write_text(SOURCE.format(call=f"CompilerTestCase().assertExpectedInline({arguments})"), encoding="utf-8")
    assert accepted(file, "new", monkeypatch).decode().count(arguments.partition(",")[0]) == 2


def test_accept_after_an_edit_has_moved_the_lines(tmp_path, monkeypatch):
    calls = [f'CompilerTestCase().assertExpectedInline({text!r}, """""")' for text in ("a\nb", "c", "d", "e", "f")]
    file = tmp_path / "it.py"
    file.write_text(SOURCE.format(call="\n    ".join(calls)), encoding="utf-8")
    assert b'""""""' not in accepted(file, "", monkeypatch)


def test_accept_needs_a_literal(tmp_path, monkeypatch):
    file = tmp_path / "it.py"
    file.write_text(SOURCE.format(call="CompilerTestCase().assertExpectedInline(text, __name__)"), encoding="utf-8")
    with pytest.raises(AssertionError, match="as a triple-quoted string"):
        accepted(file, "new", monkeypatch)


@pytest.mark.parametrize("text", ["0", "false"])
def test_accept_that_is_off_rewrites_nothing(library, monkeypatch, text):
    source = """
        from compiler_testing import CompilerTestCase

        def check():
            CompilerTestCase().assertExpectedInline("new", '''old''')
    """
    monkeypatch.setenv("EXPECTTEST_ACCEPT", text)
    with pytest.raises(AssertionError, match="old"):
        library(source).check()
