"""Which calls the survey notes, and that a test cannot tell."""

import sys
from unittest import mock

import pytest
import torch

from compiler_testing import assert_no_recompile
from compiler_testing.checks.survey.judging import check_compiled, check_exported
from compiler_testing.checks.survey.noting import CallWatcher
from compiler_testing.checks.survey.samples import Sample, Unusable, variant_of
from tests.helpers import script, write

SOURCE = """
import torch
def public(x, *more, mode="a", **options): return helper(x)
def helper(x): return x + 1
def _private(x): return helper(x)
def raising(x): raise ValueError
def stream(x): yield helper(x)
def compiling(x): return torch.compile(helper, backend="eager")(x)
class Stack(torch.nn.Sequential): pass
class Layer(torch.nn.Linear):
    def __init__(self): super().__init__(2, 2); helper(torch.ones(1))
    def forward(self, x): return helper(x)
    def method(self, x): return self(x)
    @staticmethod
    def static(x): return x
    @classmethod
    def of(cls, x): return x
"""
X = torch.ones(2)


@pytest.fixture
def lib(library):
    return library(SOURCE)


def caught(fn):
    with pytest.raises(ValueError):
        fn(X)


def noted(lib, body, is_wanted=True):
    targets = []

    def on_call(target):
        targets.append(target)
        return (lambda result, inner: None) if is_wanted else None

    with CallWatcher([lib.__name__], on_call).watching():
        body()
    assert sys.getprofile() is None
    return targets


@pytest.mark.parametrize("is_wanted", [True, False])
@pytest.mark.parametrize(
    "call, names",
    [
        (lambda lib: [lib.public(X), lib.helper(X)], ["public", "helper"]),
        (lambda lib: lib._private(X), []),
        (lambda lib: lib.Layer()(X), ["Layer"]),
        (lambda lib: lib.Layer().forward(X), ["Layer"]),
        (lambda lib: torch.nn.Sequential(lib.Layer())(X), ["Layer"]),
        (lambda lib: lib.Stack(lib.Layer())(X), ["Stack"]),
        (lambda lib: [lib.Layer().method(X), lib.Layer.static(X)], ["Layer.method", "Layer.static"]),
        (lambda lib: lib.Layer.of(X), ["Layer.of"]),
        (lambda lib: [caught(lib.raising), lib.helper(X)], ["raising", "helper"]),
        (lambda lib: list(lib.stream(X)), ["helper"]),
        (lambda lib: [lib.compiling(X), lib.helper(X)], ["compiling", "helper"]),
        (lambda lib: [torch.compile(lib.public, backend="eager")(X), lib.helper(X)], ["helper"]),
    ],
)
def test_outermost_public_calls(lib, call, names, is_wanted):
    assert [target.name.partition(".")[2] for target in noted(lib, lambda: call(lib), is_wanted)] == names


def test_arguments_and_variants(lib):
    calls = [((X, 1), {"mode": "b", "k": 2}), ((X * 2, 5), {"mode": "b", "k": 3}), ((X.double(), 1), {}), ((X, 1), {})]
    targets = noted(lib, lambda: [lib.public(*args, **kwargs) for args, kwargs in calls])
    assert targets[0].call[:2] == calls[0]
    first, same, *others = map(variant_of, targets)
    assert first == same
    assert len({first, *others}) == 3


def test_counting_assertion_and_a_tracer_still_work(lib):
    compiled, lines = torch.compile(lambda x: x + 1, backend="eager"), []
    compiled(X)

    def trace(frame, event, _):
        lines.extend([event] * (frame.f_code is lib.helper.__code__))
        return trace

    def body():
        with assert_no_recompile():
            lib.helper(compiled(X))
        earlier = sys.gettrace()
        sys.settrace(trace)
        lib.helper(X)
        sys.settrace(earlier)

    noted(lib, body, is_wanted=False)
    assert lines == ["call", "line", "return"]


def test_sample_has_the_state_on_entry_and_refuses_mocks(lib):
    layer, x = lib.Layer(), torch.ones(2)
    with torch.no_grad():
        sample = Sample.of(noted(lib, lambda: layer(x))[0])
    x.zero_(), layer.eval()
    assert (sample.fn.training, sample.call.args[0].tolist()) == (True, [1, 1])
    with sample.surroundings():
        assert not torch.is_grad_enabled()
    with pytest.raises(Unusable, match="mocks"):
        Sample.of(noted(lib, lambda: lib.public(x, mock.Mock()))[0])


@pytest.mark.spawns
def test_finalizer_of_the_package_that_runs_inside_a_profile_event_crashes_nothing(tmp_path):
    mylib = """
        kept = []

        class Cycle:
            def __init__(self): self.me = self
            def __del__(self): kept.append([self.__init__ for _ in range(9)])
    """
    write(tmp_path, mylib=mylib)
    source = """
        import gc, mylib
        from compiler_testing.checks.survey.noting import CallWatcher

        def own(): pass

        with CallWatcher(["mylib"], lambda target: None).watching():
            gc.callbacks.clear()  # ours freezes the garbage
            gc.set_threshold(1)
            for _ in range(20):
                gc.disable(); mylib.Cycle(); gc.enable(); own()
    """
    script(tmp_path, source)


SAMPLERS = """
import torch, traceback
class Scaler:
    factor = 1
    def scaled(self, x):
        self.factor += 1
        return x * self.factor
class Sampler:
    def __init__(self): self.engine = torch.quasirandom.SobolEngine(2, scramble=True)
    def draw(self, x): return self.engine.draw(1) + x
    def traced(self, x): return x + 1, "".join(traceback.format_stack())
"""


def test_object_of_a_method_is_copied_on_entry(library):
    lib, samples = library(SAMPLERS), []
    scaler = lib.Scaler()
    with CallWatcher([lib.__name__], lambda target: samples.append(Sample.of(target))).watching():
        result = scaler.scaled(X)
    assert torch.equal(samples[0].fn(X), result)
    assert scaler.factor == 2


@pytest.mark.parametrize("method", ["draw", "traced"])
def test_call_that_eager_cannot_repeat_is_not_wrong(library, method):
    lib = library(SAMPLERS)
    (target,) = noted(lib, lambda: getattr(lib.Sampler(), method)(X))
    found = check_compiled(Sample.of(target), False, "eager", [lib.__name__])
    assert found[:2] == ("unchecked", "eager itself differs from run to run")


def test_function_that_takes_a_device_and_a_dtype_exports(library):
    lib = library(
        "import torch\ndef shifted(x, device, *, dtype): return x + torch.ones(1, device=device, dtype=dtype)"
    )
    (target,) = noted(lib, lambda: lib.shifted(X, X.device, dtype=torch.float64))
    assert check_exported(Sample.of(target), True)[::4] == ("passed", True)


def test_batch_sizes_of_a_call_that_fills_kwargs_are_unknown(lib):
    (target,) = noted(lib, lambda: lib.public(X, other=1))
    assert check_exported(Sample.of(target), True)[::4] == ("passed", None)


def test_gradients_make_a_variant(lib):
    def body():
        lib.public(X), lib.public(X.clone().requires_grad_())
        with torch.no_grad():
            lib.public(X)

    variants = set()
    with CallWatcher([lib.__name__], lambda target: variants.add(variant_of(target))).watching():
        body()
    assert len(variants) == 3


def test_call_that_reaches_dynamos_own_wrappers_is_still_handed_on(library):
    lib = library("import torch\nlog = torch.compiler.disable(lambda x: x)\ndef logged(x): return log(x) + 1")
    returned = []
    with CallWatcher([lib.__name__], lambda target: lambda *_: returned.append(target.name)).watching():
        lib.logged(X)
    assert returned == [f"{lib.__name__}.logged"]
