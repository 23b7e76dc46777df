import re
import textwrap

import docutils.core
import pytest

from compiler_testing.state import probes
from compiler_testing.state.model import always
from tests.helpers import ROOT, python

PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]


def code(page):
    blocks = re.findall(r"^\.\. code-block:: python\n((?:\n|    .*\n)+)", page.read_text(), re.MULTILINE)
    return "".join(map(textwrap.dedent, blocks))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_is_valid_and_its_links_lead_somewhere(page):
    docutils.core.publish_doctree(page.read_text(), settings_overrides={"halt_level": 2})
    assert all((page.parent / link).exists() for link in re.findall(r"<(\S+\.rst)>`_", page.read_text()))


@pytest.mark.parametrize("page", list(filter(code, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path):
    (tmp_path / "test_page.py").write_text(source := code(page))
    python(*(["-m", "pytest", "-pno:randomly"] if "def test" in source else []), "test_page.py", cwd=tmp_path)


def test_readme_before_and_after(tmp_path):
    (file := tmp_path / "test_model.py").write_text(source := code(PAGES[0]))
    (warning,) = re.findall("Running test changed.*", python("-m", "unittest", cwd=tmp_path))
    assert warning in PAGES[0].read_text()
    file.write_text("import unittest\n" + source.replace("(CompilerTestCase)", "(unittest.TestCase)"))
    assert "ERROR: test_training" in python("-B", "-m", "unittest", cwd=tmp_path, status=1)


def test_state_page_is_in_step_with_the_tables():
    def listed(title):
        section = re.search(rf"^{title}\n-+\n\n(.*?)\n\n", (ROOT / "docs/state.rst").read_text(), re.M | re.S)
        return set(re.findall("``(.+?)``", section[1]))

    def names(rows):
        return {re.sub(r" \(\w+\)$", "", row.name) for row in rows}

    settings = [probe for group in probes.SETTINGS.values() for probe in group]
    silent = names(probe for probe in settings if probe.excuse is always)
    lasting = names(probe for probe in settings if probe.set is None)
    assert listed("Restored and reported") == names(settings) - silent - lasting
    assert listed("Restored without a report") == silent | names(probes.GENERATORS)
    assert listed("Cleared before and after") == names(probes.CACHES) | {probes.caches.FOLDER_NAME}
    assert listed("Reported but not restorable") == lasting
