import importlib.util
import re

import pytest

from tests.helpers import ROOT, python, script

pytestmark = pytest.mark.spawns

EXAMPLES = ROOT / "examples"


def test_examples_pass_and_name_their_two_leaks():
    output = python("-m", "unittest", "discover", "-s", EXAMPLES)
    assert re.findall(r"Running test changed (.*): .*\.(test_\w+) ", output) == [
        ("graph executor optimize", "test_1_fails_midway"),
        ("grad mode", "test_1_inference"),
    ]


@pytest.mark.parametrize(
    "name, broken, cause",
    [
        ("test_recompile_limit", {"test_size_09", "test_size_10", "test_every_size"}, "recompile_limit"),
        ("test_recompile_limit.OneLoop", {"test_every_size"}, "recompile_limit"),
        ("test_compile_cache", {"test_2_backend_that_needs_static_shapes"}, "True is not false"),
        ("test_grad_mode", {"test_2_training"}, "does not require grad"),
        ("test_executor_optimize", {"test_2_needs_the_optimiser"}, "False is not true"),
    ],
)
def test_problem_is_real_on_plain_unittest(tmp_path, name, broken, cause):
    file = name.partition(".")[0] + ".py"
    plain = "from unittest import TestCase as CompilerTestCase; from contextlib import nullcontext as isolated"
    (tmp_path / file).write_text(re.sub("from compiler_testing import .*", plain, (EXAMPLES / file).read_text()))
    output = python("-m", "unittest", name, cwd=tmp_path, status=1, fork=True)
    assert set(re.findall(r"^(?:FAIL|ERROR): (\w+)", output, re.MULTILINE)) == broken
    assert cause in output


def test_guard_policy_script():
    assert "Compiles with the policy: 1\nCompiles without it: 2\n" in python(EXAMPLES / "guard_policy.py", fork=True)


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs the transformers extra")
def test_gpt2_audit(thorough, tmp_path):
    """Each switch and each layer takes as long as the next, and only one switch is unsafe."""
    source, switches = (EXAMPLES / "audit_gpt2.py").read_text(), []
    if not thorough:
        source, switches = source.replace("n_layer=2", "n_layer=1"), ["disable_runtime_state"]
    output = script(tmp_path, source, *switches, fork=True)
    rows = re.findall(r"^(disable_\w+) +(serve\D+?) +\d.* (yes|no)$", output, re.MULTILINE)
    assert len(rows) == (8 if thorough else 2)
    assert [row[:2] for row in rows if row[2] == "no"] == [("disable_runtime_state", "serve, then with grad")]
