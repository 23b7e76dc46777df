"""Writes random suites that undo all they do, and the same suites with one planted leak."""

import random
import re
import textwrap
from pathlib import Path

from tests import knobs

HEADER = (
    "import os, unittest\nfrom unittest import mock\nimport pytest, torch\nfrom knobs import enter, leak, see, use\n"
)


def indent(text):
    return textwrap.indent(text, "    ")


class Suite:
    """The files of one suite. A planted leak changes one line, at a site that the seed picks."""

    def __init__(self, seed, for_unittest):
        self.rng, self.for_unittest = random.Random(seed), for_unittest
        self.pool = self.rng.sample(list(knobs.KNOBS), len(knobs.KNOBS))
        self.planted_knob = self.pool.pop()
        self.lazy_knobs, self.taken = self.pool[:8], set()
        self.has_failures = self.rng.random() < 0.5
        self.sites, self.count = [], 0  # each site has the words that its owner's name has to end with
        shared = [] if for_unittest else self.fixtures(["session", "module", "function"], "")
        self.files = {"knobs.py": Path(knobs.__file__).read_text()}
        self.files["conftest.py"] = HEADER + "".join(text for _, _, text in shared)
        for number in range(self.rng.randint(2, 4)):
            self.files[f"test_m{number}.py"] = self.module(f"test_m{number}", shared)
        self.site = self.rng.randrange(len(self.sites))

    def write(self, folder, planted=False, base="unittest.TestCase"):
        for name, text in self.files.items():
            if planted:
                text = text.replace(f"pass  # site {self.site}\n", f"leak({self.planted_knob!r})\n")
            if base != "unittest.TestCase" and name.startswith("test_"):
                text = "import compiler_testing\n" + text.replace("(unittest.TestCase)", f"({base})")
            Path(folder, name).write_text(text)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def site_of(self, *owners):
        self.sites.append(owners)
        return f"pass  # site {len(self.sites) - 1}\n"

    def setting(self, is_lazy=False):
        """A wider fixture that starts on demand need not end in reverse order, so nobody else may have its knob."""
        if is_lazy:
            own = [name for name in self.lazy_knobs if name not in self.taken]
            self.taken.update(own[:1])
            return f"{own[0]!r}, {self.rng.randrange(4)}" if own else None
        others = [name for name in self.pool if name not in self.lazy_knobs]
        return f"{self.rng.choice(others)!r}, {self.rng.randrange(4)}"

    def fixtures(self, scopes, self_argument, outer=()):
        made = []
        for scope in scopes:
            for _ in range(self.rng.randint(0, 2)):
                name = self.name("fixture")
                # A session fixture is listed, as documented, if a test fails that has not asked for it.
                is_auto = self.rng.random() < 0.3 or (scope == "session" and self.has_failures)
                has_params = not is_auto and self.rng.random() < 0.2
                needs = [other for other, _, _ in [*outer, *made] if scope == "function" and self.rng.random() < 0.2]
                setting = self.setting(is_lazy=scope != "function" and not is_auto)
                style = self.rng.choice(["with", "finalizer", "undo"]) if setting else "idle"
                body = {
                    "with": f"with use({setting}):\n    yield\n",
                    "finalizer": f"request.addfinalizer(enter({setting}))\n",
                    "undo": f"undo = enter({setting})\nyield\nundo()\n",
                    "idle": "yield\n",
                }[style]
                body = self.site_of(name) + f"see('fixture {name}')\n" + body if scope != "session" else body
                arguments = [self_argument] * bool(self_argument) + ["request"] * (style == "finalizer") + needs
                options = f"scope={scope!r}, autouse={is_auto}" + ", params=[1, 2]" * has_params
                text = f"@pytest.fixture({options})\ndef {name}({', '.join(arguments)}):\n{indent(body)}"
                made.append((name, "params" if has_params else scope, text))
        return made

    def test(self, fixtures, is_method=False, is_case=False):
        name = self.name("test_")
        body = f"see({name!r})\n"
        if self.rng.random() < 0.04:
            body += "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(2, device='cpu'))\n"
        if self.has_failures and self.rng.random() < 0.25:
            body += self.rng.choice(["assert False\n", "raise unittest.SkipTest('no')\n", "raise KeyError\n"])
        for _ in range(self.rng.randint(0, 3)):
            blocks = [f"use({self.setting()})"] * 4 + ["mock.patch.dict(os.environ, APP_A='x')"]
            body = f"with {self.rng.choice(blocks + ['self.subTest(i=1)'] * is_case)}:\n{indent(body)}"
        if is_case and self.rng.random() < 0.3:
            body = f"self.addCleanup(enter({self.setting()}))\n" + body
        used = [] if is_case else [other for other, _, _ in fixtures if self.rng.random() < 0.3]
        late = [other for other, scope, _ in fixtures if scope == "module" and other not in used]
        if late and not is_case and self.rng.random() < 0.15:
            body, used = f"request.getfixturevalue({self.rng.choice(late)!r})\n" + body, [*used, "request"]
        marks = ""
        if not is_case and self.rng.random() < 0.2:
            marks, used = "@pytest.mark.parametrize('p', [1, 2])\n", [*used, "p"]
        return f"{marks}def {name}({', '.join(['self'] * is_method + used)}):\n{indent(self.site_of(name) + body)}"

    def case(self):
        name, body = self.name("Case"), ""
        tests = [self.test([], True, True) for _ in range(self.rng.randint(1, 3))]
        if self.rng.random() < 0.6:
            start = f"super().setUpClass()\n{self.site_of(name)}see('class {name}')\n"
            body += f"@classmethod\ndef setUpClass(cls):\n{indent(start)}"
            if self.rng.random() < 0.5:
                body += f"    cls.addClassCleanup(enter({self.setting()}))\n"
            else:
                body += f"    cls.undo = [enter({self.setting()})]\n"
                body += "@classmethod\ndef tearDownClass(cls):\n    cls.undo[0]()\n    super().tearDownClass()\n"
        if self.rng.random() < 0.5:
            site = self.site_of(*re.findall(r"def (test_\d+)", "".join(tests)))
            body += f"def setUp(self):\n    super().setUp()\n    {site}    self.addCleanup(enter({self.setting()}))\n"
        return f"class {name}(unittest.TestCase):\n{indent(body + ''.join(tests))}"

    def module(self, name, shared):
        text = HEADER
        if self.rng.random() < 0.4:
            text += f"def setUpModule():\n    global undo\n    {self.site_of(name)}    undo = enter({self.setting()})\n"
            text += "def tearDownModule():\n    undo()\n"
        own = [] if self.for_unittest else self.fixtures(["module", "class", "function"], "", shared)
        text += "".join(part for _, _, part in own)
        for _ in range(self.rng.randint(2, 4)):
            kind = "case" if self.for_unittest else self.rng.choice(["function", "function", "class", "case"])
            if kind == "function":
                text += self.test(shared + own)
            elif kind == "case":
                text += self.case()
            else:
                inner = self.fixtures(["function"], "self", shared + own)
                tests = [self.test(shared + own + inner, True) for _ in range(self.rng.randint(1, 3))]
                text += f"class {self.name('Test')}:\n" + indent("".join([part for _, _, part in inner] + tests))
        return text
