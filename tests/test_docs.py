"""The code and the output that the manual and the README show."""

import doctest
import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import textwrap
import unittest
from typing import NamedTuple

import docutils.core
import docutils.nodes
import pytest
import torch

import compiler_testing
from compiler_testing.isolation import catalogue
from tests.helpers import ROOT, WITH_THIS_PYTHON, problems, python, run_classes

README, DOCS = ROOT / "README.rst", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.rst"))]
BLOCK = re.compile(r"^\.\. code-block:: (\w+)\n((?:    :.*\n)*)((?:\n|    .*\n)+)", re.MULTILINE)
COMMAND = re.compile(r"^\$ ((?:\w+=\S* )*)python (.*)\n((?:[^$\n].*\n|\n)*)", re.MULTILINE)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Block(NamedTuple):
    language: str
    file: str | None
    text: str


def blocks(page):
    for language, options, text in BLOCK.findall(page.read_text()):
        caption = re.search(r":caption: (\S+)", options)
        yield Block(language, caption and caption[1], textwrap.dedent(text).lstrip("\n"))


def code(page):
    """A page's Python that is not the text of a named file."""
    return "".join(block.text for block in blocks(page) if block.language == "python" and not block.file)


def has_commands(page):
    return any(block.language == "console" for block in blocks(page))


@pytest.mark.spawns
@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path):
    (tmp_path / "test_page.py").write_text(source := code(page))
    runner = ["-m", "pytest", "-pno:randomly"] if "def test" in source else []
    python(*runner, "test_page.py", cwd=tmp_path, fork=True)


@pytest.mark.spawns
@pytest.mark.parametrize("page", list(filter(has_commands, PAGES)), ids=lambda page: page.name)
def test_commands_print_what_the_page_shows(page, tmp_path):
    for block in blocks(page):
        if block.file:
            (tmp_path / block.file).write_text(block.text)
            shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)  # an edit within a second can go unseen
        for variables, line, shown in COMMAND.findall(block.text):
            env = {"PATH": WITH_THIS_PYTHON} | dict(pair.split("=") for pair in variables.split())
            printed = python(*shlex.split(line), cwd=tmp_path, status=None, fork=True, **env)
            # Warnings of torch's own may come first.
            assert doctest.OutputChecker().check_output(f"...{shown.strip()}", printed.strip(), LOOSELY), printed


@pytest.mark.spawns
def test_readme_before_and_after(tmp_path):
    (file := tmp_path / "test_model.py").write_text(source := next(blocks(README)).text)
    (warning,) = re.findall("Running test changed.*", python("-m", "unittest", cwd=tmp_path, fork=True))
    assert warning in README.read_text()
    file.write_text("import unittest\n" + source.replace("(CompilerTestCase)", "(unittest.TestCase)"))
    assert "ERROR: test_training" in python("-m", "unittest", cwd=tmp_path, status=1, fork=True)


def test_readmes_policy_is_what_saves_the_recompile():
    source = "import torch\n" + list(blocks(README))[1].text
    exec(source, {"__name__": __name__})
    with pytest.raises(AssertionError, match="Expected no recompile, got 1"):
        exec(source.replace("disable_dict_version=True", ""), {"__name__": __name__})


def test_readme_stands_alone_as_a_package_description():
    document = docutils.core.publish_doctree(README.read_text(), settings_overrides={"halt_level": 2})
    links = [link["refuri"] for link in document.findall(docutils.nodes.reference) if "refuri" in link]
    assert [link for link in links if not link.startswith(("https://", "file://", "git+file://"))] == []
    named = re.findall(r"``((?:docs|examples)/\S*)``", README.read_text())
    assert named and all((ROOT / path).exists() for path in named)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_lines_fit(page):
    # .ci/run takes the README's test command from one line.
    lines = [line for line in page.read_text().splitlines() if not re.search("venv .*-m pytest", line)]
    assert [line for line in lines if len(line) > 120] == []


@pytest.mark.locates
@pytest.mark.parametrize("name", compiler_testing.__all__)
def test_public_name_has_an_example_that_works(name):
    # A type alias cannot have a docstring.
    text = (DOCS / "api.rst").read_text() if name == "FilterFn" else inspect.getdoc(getattr(compiler_testing, name))
    names = {name: getattr(compiler_testing, name) for name in compiler_testing.__all__}
    assumed = {"__name__": __name__, "torch": torch, "unittest": unittest, **names}
    example = doctest.DocTestParser().get_doctest(text, dict(assumed), name, None, 0)
    result = doctest.DocTestRunner(optionflags=LOOSELY).run(example, clear_globs=False)
    assert result.attempted and not result.failed
    classes = [value for key, value in example.globs.items() if key not in assumed and key.endswith("Test")]
    outcome = run_classes(*classes)
    count = max(outcome.testsRun, len(outcome.skipped))  # Python 3.12.1 does not count a skip as run
    assert (count, problems(outcome)) == (text.count("def test"), [])


def test_state_names_are_those_of_the_rows():
    generator = runpy.run_path(DOCS / "state_names.py")
    assert generator["PAGE"].read_text() == generator["page"](), "Run: python docs/state_names.py"


@pytest.mark.filterwarnings("ignore")
def test_api_beside_each_name_exists():
    for row in filter(lambda row: row.works, catalogue.ALL_ROWS):
        path = row.api or row.name
        is_optional = row.name.startswith(("NPU", "Triton", "scripted", "registered Inductor")) or row.only_with
        is_retired = path.startswith("torch.jit.") and not hasattr(torch.jit, "script")
        assert re.fullmatch(r"\w+(\.\w+)+", path), row.name
        if not is_optional and not is_retired:
            pkgutil.resolve_name(path)
