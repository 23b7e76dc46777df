import io
import json
import re
import unittest

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd

from compiler_testing import OperatorTestCase, assert_no_eager_ops
from compiler_testing.report.runner import current_runner
from tests.helpers import messages, problems, python, run_classes, script, write
from tests.runners.pytest.helpers import run


def wrong_erf(graph, inputs):
    for node in graph.graph.find_nodes(op="call_function", target=torch.erf):
        node.target = torch.tanh
    graph.recompile()
    return graph


def make(backend="aot_eager", base=OperatorTestCase, **attributes):
    def check(self, fn, args, kwargs):
        self.assertMatchesEager(fn, args, kwargs, backend=backend)

    return type("Ops", (base,), {"check": check, "max_samples": 3, "__module__": __name__} | attributes)


def problems_of_run(cls):
    """A text runner also has what fails the run as a whole."""
    return problems(unittest.TextTestRunner(io.StringIO()).run(unittest.defaultTestLoader.loadTestsFromTestCase(cls)))


def names(cls):
    return list(unittest.defaultTestLoader.getTestCaseNames(cls))


def test_one_test_for_each_operator_and_dtype():
    cls = make(operators=["div", "nn.functional.gelu"], dtypes=[torch.float32, torch.int64])
    assert len(names(cls)) == 8
    assert {"test_div_floor_rounding_int64", "test_nn_functional_gelu_float32"} <= set(names(cls))
    assert len(names(make())) > 600


def test_subclass_has_only_its_own_choice_and_may_write_a_test_itself():
    base = make(operators="erf*", test_erfc_float32=lambda self: self.skipTest("mine"))
    cls = make(base=base, operators="erfc")
    assert names(cls) == ["test_erfc_float32"]
    assert [reason for _, reason in run_classes(cls).skipped] == ["mine"]


@pytest.mark.parametrize(
    "attributes, cause",
    [
        ({"operators": ["gelu"]}, "matches no operator. Did you mean 'nn.functional.gelu'"),
        ({"operators": [torch.sin]}, "Ops.operators is"),
        ({"dtypes": "float32"}, "Ops.dtypes is 'float32'"),
        ({"max_samples": 0}, "set it to 1 or more"),
    ],
)
def test_bad_attributes(attributes, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make(**attributes)


@pytest.mark.locates
def test_wrong_operator_fails_with_its_sample_and_site_and_the_table_follows(caplog):
    result = run_classes(make(wrong_erf, operators=["erf", "sin", "view", "empty"], max_samples=1))
    ((test, text),) = result.failures
    assert test.id().endswith("test_erf_float32")
    assert "It goes wrong in the backend, at erf" in text
    assert "In the sample erf(float32[20, 20] strides (20, 1))" in text + "".join(messages(caplog))
    assert messages(caplog)[-1].split() == [
        *f"Operators of {__name__}.Ops: passed fell back failed known skipped float32 1 1 1 0 1".split(),
        *("failed", "in", "float32", "(values):", "erf", "fell", "back", "in", "float32:", "sin"),
    ]


def test_backward_pass_is_checked_unless_that_is_turned_off():
    def forward_only(graph, inputs):
        return lambda *args: [result.detach() for result in graph(*args)]

    assert "requires_grad" in problems(run_classes(make(forward_only, operators="sin")))[0]
    assert problems(run_classes(make(forward_only, operators="sin", requires_grad=False))) == []


@pytest.mark.parametrize(
    "operator, dtype, reason",
    [
        ("empty", torch.float32, "uninitialised"),
        ("linalg.eig", torch.float32, "unique only up to"),
        ("multinomial", torch.float32, "draws random numbers"),
        ("equal", torch.float32, "nothing to compile"),
        ("bitwise_and", torch.float32, "does not take torch.float32"),
    ],
)
def test_operator_with_no_answer_to_compare_is_skipped(operator, dtype, reason):
    ((_, text),) = run_classes(make(operators=[operator, "sin"], dtypes=[dtype], max_samples=1)).skipped
    assert reason in text


def test_sample_that_torch_cannot_trace_is_skipped():
    def needs_values(graph, inputs):
        return aot_autograd(fw_compiler=nop)(torch.fx.symbolic_trace(lambda x: (torch.ops.aten.equal(x, x),)), inputs)

    assert "cannot trace it" in problems_of_run(make(needs_values, operators="sin", max_samples=1))[0]


def test_check_of_the_users_own_gets_every_sample_compiled_afresh():
    graphs = []

    def check(self, fn, args, kwargs):
        compiled = torch.compile(fn, backend=lambda graph, _: graphs.append(graph) or graph)
        self.assertEqual(compiled(*args, **kwargs), fn(*args, **kwargs))

    assert problems(run_classes(make(operators="add", check=check, max_samples=None))) == []
    assert len(graphs) > torch._dynamo.config.recompile_limit


def test_failure_in_a_subtest_and_a_sample_that_cannot_be_moved_are_in_the_table(caplog):
    def check(self, fn, args, kwargs):
        with self.subTest(dynamic=False):
            self.assertMatchesEager(fn, args, kwargs, backend=wrong_erf)

    run_classes(make(operators="erf", check=check))
    assert "failed in float32 (values): erf" in messages(caplog)[-1]
    run_classes(make(operators="erf", device="ipu"))
    assert "failed in float32 (exception): erf" in messages(caplog)[-1]


def test_export_of_an_operator_that_takes_a_dtype():
    def check(self, fn, args, kwargs):
        self.assertExportMatchesEager(fn, args, kwargs)

    result = run_classes(make(operators="softmax.with_dtype", check=check, max_samples=1))
    assert (problems(result), result.skipped) == ([], [])


def test_export_through_a_runtime_that_takes_no_gradients():
    def check(self, fn, args, kwargs):
        self.assertExportMatchesEager(fn, args, kwargs, through=lambda _: lambda x: torch.tensor(abs(x.numpy())))

    result = run_classes(make(operators=["abs", "neg"], check=check))
    assert [test.id().rpartition(".")[2] for test, _ in result.failures + result.errors] == ["test_neg_float32"]


def test_baseline_accepts_stays_quiet_fails_for_another_kind_and_names_what_is_fixed(tmp_path, monkeypatch, caplog):
    def strict(self, fn, args, kwargs):
        with assert_no_eager_ops():
            torch.compile(fn, backend="eager")(*args, **kwargs)

    options = {"operators": ["erf"], "baseline": tmp_path / "known.json", "max_samples": 1}
    assert not run_classes(make(wrong_erf, **options)).wasSuccessful()
    with monkeypatch.context() as patch:
        patch.setenv("COMPILER_TESTING_ACCEPT", "1")
        assert run_classes(make(wrong_erf, **options)).wasSuccessful()
    owner = current_runner().id_of(f"{__name__}.Ops.test_erf_float32", str(options["baseline"]))
    assert json.loads(options["baseline"].read_text())["owners"] == {owner: ["values: erf(float32[20, 20])"]}
    assert [reason for _, reason in run_classes(make(wrong_erf, **options)).skipped] == ["known failure: values"]
    assert run_classes(make(**options)).wasSuccessful()
    assert f"fixed: {owner}: values" in "".join(messages(caplog))
    assert "aten.erf" in problems(run_classes(make(check=strict, **options)))[0]


CRASHING = """
    import os, torch
    import compiler_testing

    def backend(graph, inputs):
        targets = [node.target for node in graph.graph.nodes]
        if torch.erf in targets:
            os.abort()
        return (lambda x: [-y for y in graph(x)]) if torch.cos in targets else graph

    class Ops(compiler_testing.OperatorTestCase):
        operators, own_process, baseline = ["cos", "erf", "sin"], True, "known.json"
        max_samples = 1

        def check(self, fn, args, kwargs):
            self.assertMatchesEager(fn, args, kwargs, backend=backend)
"""


@pytest.mark.spawns
@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_backend_that_crashes(tmp_path, runner):
    def counts(status, *options, **env):
        if runner == "unittest":
            output = python("-m", "unittest", cwd=tmp_path, status=status, fork=True, **env)
        else:
            output = run(tmp_path, *options, status=status, **env)
        return re.search(r"(?m)^  float32([ \d]+)$", output)[1].split()

    write(tmp_path, test_it=CRASHING)
    assert counts(1) == ["0", "1", "2", "0", "0"]
    assert counts(0, "-n1", COMPILER_TESTING_ACCEPT=1) == ["0", "1", "0", "2", "0"]
    owners = json.loads((tmp_path / "known.json").read_text())["owners"]
    assert owners["test_it.Ops.test_erf_float32"] == ["crash"]
    assert owners["test_it.Ops.test_cos_float32"] == ["values: cos(float32[20])"]
    assert counts(0) == ["0", "1", "0", "2", "0"]


@pytest.mark.spawns
def test_database_is_imported_only_for_a_subclass_and_harms_nothing(tmp_path):
    source = """
        import sys, warnings, torch, torch._dynamo
        from compiler_testing import OperatorTestCase
        import hypothesis
        assert "torch.testing._internal.common_utils" not in sys.modules
        filters, numbers = list(warnings.filters), torch.get_rng_state()

        class Ops(OperatorTestCase):
            operators = "sin"

        torch.backends.cudnn.benchmark = True
        assert hypothesis.settings.profiles == []
        assert warnings.filters == filters and torch.equal(numbers, torch.get_rng_state())
    """
    hypothesis = """
        import unittest.mock
        HealthCheck = Verbosity = unittest.mock.Mock()

        class settings:
            profiles = []
            def __init__(self, **options): pass
            register_profile = load_profile = staticmethod(lambda name, *_: settings.profiles.append(name))
    """
    write(tmp_path, hypothesis=hypothesis)
    script(tmp_path, source)


def never_calls(self, fn, args, kwargs):
    torch.compile(fn, backend="eager")


def does_not_compile(self, fn, args, kwargs):
    self.assertMatchesEager(fn, args, kwargs, backend="eager", disable=True)


@pytest.mark.parametrize(
    "attributes, reason",
    [
        ({"check": never_calls}, "check never runs the operator"),
        ({"check": does_not_compile}, "nothing to compile"),
        ({"dtypes": [torch.float8_e5m2]}, "does not take"),
    ],
)
def test_class_that_compares_nothing_fails(attributes, reason):
    (text,) = problems_of_run(make(operators="sin", max_samples=1, **attributes))
    assert re.search(f"Ops has compared nothing.*{reason}", text)


def test_class_that_skips_itself_does_not_fail():
    assert problems_of_run(make(operators="sin", check=lambda self, *_: self.skipTest("no device"))) == []


def only_where(is_wrong):
    return lambda graph, _: lambda *args: [y + 1 if is_wrong(y) else y for y in graph(*args)]


def test_known_failure_of_one_sample_excuses_no_other_and_an_old_entry_excuses_all(tmp_path, monkeypatch):
    file, scalars = tmp_path / "known.json", only_where(lambda y: y.dim() == 0)
    options = {"operators": "maximum", "baseline": file, "max_samples": "covering", "requires_grad": False}
    owner = current_runner().id_of(f"{__name__}.Ops.test_maximum_float32", str(file))
    file.write_text(json.dumps({"version": 1, "owners": {owner: ["values"]}}))
    assert run_classes(make(only_where(lambda y: True), **options)).wasSuccessful()
    with monkeypatch.context() as patch:
        patch.setenv("COMPILER_TESTING_ACCEPT", "1")
        run_classes(make(scalars, **options))
    assert json.loads(file.read_text())["owners"] == {owner: ["values: maximum(float32[], float32[])"]}
    assert not run_classes(make(only_where(lambda y: True), **options)).wasSuccessful()
    assert len(run_classes(make(scalars, **options | {"max_samples": 1})).skipped) == 1


def test_one_sample_runs_alone(monkeypatch, caplog):
    cls = make(only_where(lambda y: y.isnan().any()), operators="erf", max_samples="covering")
    text = problems(run_classes(cls))[0] + "".join(messages(caplog))
    (name,) = re.findall("COMPILER_TESTING_SAMPLE='(.*)' python -m unittest .*Ops.test_erf_float32", text)
    seen = []
    monkeypatch.setenv("COMPILER_TESTING_SAMPLE", name)
    run_classes(make(operators="erf", check=lambda self, fn, args, _: seen.append(cls.check(self, fn, args, {}))))
    assert "failed in float32 (values): erf" in messages(caplog)[-1]
    assert seen == []
    monkeypatch.setenv("COMPILER_TESTING_SAMPLE", "erf(float32[20, 2])")
    assert "Its nearest sample is ['erf(float32[20, 20])']" in problems(run_classes(cls))[0]


REPORTED = """
    import os, compiler_testing

    class Ops(compiler_testing.OperatorTestCase):
        operators, max_samples = ["cos", "erf", "exp", "sin"], 1

        def setUp(self):
            assert "cos" not in self.id()

        def tearDown(self):
            assert "exp" not in self.id()

        def check(self, fn, args, kwargs):
            if "sin" in self.id() and os.environ.get("PYTEST_XDIST_WORKER"):
                os.abort()
            off = lambda graph, _: lambda x: [y * 1.001 for y in graph(x)]
            self.assertMatchesEager(fn, args, kwargs, backend=off, rtol=0.01)
"""


@pytest.mark.spawns
@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_reports_have_every_test(tmp_path, runner):
    write(tmp_path, test_it=REPORTED)
    if runner == "unittest":
        python("-m", "unittest", cwd=tmp_path, status=1, fork=True, COMPILER_TESTING_REPORT="r.json")
    else:
        run(tmp_path, "-n1", "--compiler-report=r.json", "--junitxml=r.xml", status=1)
        assert 'name="compiler_operator_fell_back" value="aten::erf, aten::mul"' in (tmp_path / "r.xml").read_text()
    rows = {row["operator"]: row for row in json.loads((tmp_path / "r.json").read_text())["operators"]}
    sin = "failed" if runner == "pytest" else "fell back"
    assert [rows[name]["status"] for name in sorted(rows)] == ["failed", "fell back", "failed", sin]
    assert rows["erf"]["worst_error"] == pytest.approx(0.001, rel=0.01)
    python("-m", "compiler_testing", "survey", "--join=r.json", "--markdown=t.md", cwd=tmp_path, status=1, fork=True)
    assert "| erf | float32 | fell back | 0.001 | aten::erf, aten::mul |  |" in (tmp_path / "t.md").read_text()


@pytest.mark.spawns
def test_joined_reports_fail_for_a_class_that_compared_nothing(tmp_path):
    source = """
        import compiler_testing

        class Ops(compiler_testing.OperatorTestCase):
            operators, max_samples = "sin", 1

            def check(self, fn, args, kwargs):
                pass
    """
    write(tmp_path, test_it=source)
    run(tmp_path, "--compiler-report=r.json", status=1)
    joined = python("-m", "compiler_testing", "survey", "--join=r.json", cwd=tmp_path, status=1, fork=True)
    assert "Ops has compared nothing" in joined


@pytest.mark.parametrize("is_own_check", [False, True])
def test_known_failure_of_a_further_call_does_not_excuse_the_first(tmp_path, monkeypatch, is_own_check):
    def run_with(is_wrong):
        def backend(graph, _):
            return lambda x: [y + is_wrong(x) for y in graph(x)]

        def check(self, fn, args, kwargs):
            torch.testing.assert_close(torch.compile(fn, backend=backend)(*args), fn(*args))

        options = {"check": check} if is_own_check else {}
        return problems(run_classes(make(backend, operators="sin", max_samples=1, baseline=tmp_path / "b", **options)))

    with monkeypatch.context() as patch:
        patch.setenv("COMPILER_TESTING_ACCEPT", "1")
        run_with(lambda x: x.storage_offset() > 0)
    assert "]), in a further call" in (tmp_path / "b").read_text()
    assert run_with(lambda x: x.storage_offset() > 0) == []
    assert len(run_with(lambda x: True)) == 1
