"""Each number of the default rule, just inside and just outside its limit.

The further runs of eager are given here, so that each case has an exact limit. ``test_tolerances`` has real ones.
"""

import functools
import math
import re
import types

import pytest
import torch

from compiler_testing.checks.comparison import limits
from compiler_testing.checks.comparison.criteria import Criteria
from compiler_testing.checks.comparison.floats import FloatJudge
from compiler_testing.checks.comparison.nudging import Nudged, Nudges
from compiler_testing.checks.comparison.outcome import Entry, Outcome
from compiler_testing.checks.comparison.references import Rerun
from tests.helpers import ROOT

NUMBERS = {name: value for name, value in vars(limits).items() if name.isupper()}
KEY = 0, "result"
U32, U16 = 2**-24, 2**-8  # a rounding of float32, and of bfloat16
ONES = torch.ones(1024, dtype=torch.float64)
LARGE = 1024 * ONES  # beyond the absolute tolerance of assert_close
# Three patterns of signs, which have no slope and nothing in common.
SIGNS, PAIRS, FOURS = (1 - 2 * (torch.arange(1024) // run % 2).double() for run in (1, 2, 4))
FIRST = torch.eye(1024, dtype=torch.float64)[0]
PINS = {}


class Runs:
    """Stands for ``References``. A run that is not given has eager's result."""

    def __init__(self, eager, dtype, precise=None, again=None, usual=None, rare=None):
        self.precise, self.repeat = (Rerun({KEY: eager if run is None else run}) for run in (precise, again))
        self.precise_repeat = Rerun()
        self.widened = types.SimpleNamespace(coarsest=dtype, has_shortcut=False, has_drawn=False, device=None)
        self._usual = eager if usual is None else usual
        self._rare = self._usual if rare is None else rare
        self.asked = []

    def nudged(self, nudges, computes_in):
        self.asked.append((len(nudges.seeds), nudges.steps, nudges.steps_in_16_bits))
        return [{KEY: self._rare if nudges.steps == limits.RARE_NUDGE else self._usual} for _ in nudges.seeds]


def judge(eager, dtype=torch.float32, kind="values", largest=0, has_drawn=False, computes_in=None, **runs):
    entries = {"result": Entry(kind, "result", eager.to(dtype)), "other": Entry(kind, "other", largest * ONES.float())}
    references = Runs(eager, dtype, **runs)
    return FloatJudge(references, [Outcome(entries, has_drawn=has_drawn)], Criteria(computes_in=computes_in))


def passes(got, eager=LARGE, dtype=torch.float32, **options):
    return judge(eager, dtype, **options).complaint(KEY, got) is None


def passes_in_16_bits(got, **options):
    return passes(got, ONES[: len(got)], torch.bfloat16, **options)


def check(case, limit):
    assert case(0.98 * limit), "just inside"
    assert not case(1.02 * limit), "just outside"


def pins(name, limit):
    """Register a case, which is true for an argument below the limit and false for one above."""

    def register(case):
        PINS[name] = functools.partial(check, case, limit)
        return case

    return register


@pins("FACTOR", 48)
def roundings_of_every_element(x):
    return passes(LARGE * (1 + x * U32))


@pins("FACTOR_IN_16_BITS", 4)
def roundings_of_one_element_and_of_a_typical_one(x):
    return passes_in_16_bits(ONES + 2 * x * U16 * FIRST, kind="gradients")


@pins("FACTOR_IN_8_BITS", 2)
def roundings_of_float8(x):
    return passes(64 * ONES * (1 + x * 2**-4), 64 * ONES, torch.float8_e4m3fn)


@pins("WORST_RUN", 2)
def times_a_rare_error(x):
    return passes(LARGE + x * SIGNS, rare=LARGE + PAIRS)


@pins("FLOAT64_ROUNDING", 2.1e-9)
def one_element_in_float64(x):
    return passes(LARGE * (1 + 2 * 48 * x * FIRST), dtype=torch.float64)


def masked(small_count):
    return torch.where(torch.arange(1024) < small_count, LARGE, 2**30 * LARGE)


@pins("SMALL_ELEMENTS", 0.1)
def share_of_elements_that_a_mask_may_hide(x):
    eager = masked(1024 * x)
    return passes(eager + FIRST, eager)


@pins("TYPICAL_ELEMENT", 64)
def one_element_beside_a_mask(x):
    eager = masked(512)
    return passes(eager + 48 * (x + 1) * U32 * 1024 * FIRST, eager)


@pins("HUGE_ELEMENT", 1e4)
def element_whose_error_excuses_the_rest(x):
    eager = torch.where(torch.arange(1024) < 512, LARGE, x * LARGE)
    return passes(eager + 100 * FIRST, eager, precise=eager, usual=eager + 100 * FIRST.flip(0))


@pins("NEGLIGIBLE", 2.5e-4)
def error_that_assert_close_passes(x):
    return passes(ONES / 1024 * (1 + x), ONES / 1024)


@pins("ZERO_IN_FLOAT64", 1e-3)
def what_is_left_in_float64(x):
    return passes(10 * PAIRS, SIGNS, precise=x * ONES, largest=100)


@pins("ZERO_IN_EAGER", 0.125)
def what_is_left_in_eager(x):
    return passes(PAIRS, x * SIGNS, precise=0 * ONES, largest=1)


@pins("ZERO_ROUNDINGS", 64)
def noise_where_eager_has_zeros(x):
    return passes(x * U32 * SIGNS, 0 * ONES, largest=1)


@pins("ZERO_AT_MOST", 1e-5)
def noise_where_eager_has_zeros_beside_a_large_result(x):
    return passes(x * SIGNS, 0 * ONES, largest=1024)


@pins("LEAST_RMS", 2)
def scatter_where_nudges_do_nothing(x):
    return passes_in_16_bits(ONES + x * U16 * SIGNS)


@pins("LEAST_PEAK", 3)
def one_element_where_nudges_do_nothing(x):
    return passes_in_16_bits(ONES + 2 * x * U16 * FIRST)  # a peak is a share of the element plus the scale


NOISY = ONES + 10 * U16 * PAIRS


@pins("LEAST_SLOPE", 2.1)
def slope_where_nudges_give_none(x):
    return passes_in_16_bits(ONES + x * U16, usual=NOISY)


@pins("WORST_RUN_IN_16_BITS", 1.3)
def times_the_scatter_of_nudges(x):
    return passes_in_16_bits(ONES + x * 10 * U16 * SIGNS, usual=NOISY, kind="gradients")


@pins("ZEROED", 2)
def times_the_zeros_of_nudges(x):
    places = torch.arange(1024)
    usual = (ONES + 0.3 * SIGNS) * (places >= 16)
    return passes_in_16_bits(ONES * (places >= 16 * x**2), usual=usual, kind="gradients")


@pins("MEDIAN_PEAK", 0.9)
def times_the_peak_of_nudges(x):
    return passes_in_16_bits(ONES + x * 10 * U16 * FIRST, usual=NOISY)


@pins("MANY_ELEMENTS", 512)
def elements_of_an_output_with_a_peak(x):
    return passes_in_16_bits((ONES + 11 * U16 * FIRST)[: int(x)], usual=NOISY[: int(x)])


@pins("TIPPED", 2.2)
def rare_peak_that_excuses_nothing(x):
    return not passes_in_16_bits(ONES + 11 * U16 * FIRST, usual=NOISY, rare=ONES + x * 10 * U16 * FIRST)


def slope_passes(deviations, count=1024, few=6, scatter=1):
    """The nudged runs have a slope of 2 roundings, and scatter by 20."""
    noise, slope = 20 * U16 * SIGNS[:count], deviations * (1 + few / math.sqrt(count)) * 2 * U16
    return passes_in_16_bits(1 + slope + scatter * noise, usual=1 + 2 * U16 + noise, kind="gradients")


pins("SLOPE", 3.5)(slope_passes)
pins("SLOPE_OF_FEW", 6)(lambda x: slope_passes(3.5, count=36, few=x))
pins("LEAST_SCATTER", 0.45)(lambda x: slope_passes(3.5 * x, scatter=0))


@pins("SLACK", 2)
def times_the_limit_with_computes_in(x):
    got = ONES + x * 1.3 * 10 * U16 * SIGNS
    return passes(got, ONES, usual=NOISY, kind="gradients", computes_in=torch.bfloat16)


def check_nudged_runs():
    failing = judge(ONES, torch.bfloat16)
    assert failing.complaint(KEY, ONES + 3 * U16 * SIGNS)
    assert failing._references.asked == [(3, 1, 0.5), (9, 1, 0.5), (9, 4, 0.75)]


PINS |= dict.fromkeys(["USUAL_RUNS", "MORE_RUNS_IN_16_BITS", "RARE_RUNS"], check_nudged_runs)
PINS |= dict.fromkeys(["NUDGE", "NUDGE_IN_16_BITS", "RARE_NUDGE", "RARE_NUDGE_IN_16_BITS"], check_nudged_runs)


def nudged(values, share):
    with Nudged(0, Nudges(range(1), share / torch.finfo(torch.float32).eps, 0)):
        return values * 1


@pins("ROUND_BITS", 4.5)
def bits_of_a_value_that_stays(x):
    value = torch.tensor([1 + 2 ** (1 - round(x))])
    return torch.equal(nudged(value, 0.01), value)


@pins("LARGEST_NUDGE", 0.125)
def nudge_that_is_believed(x):
    try:
        nudged(torch.linspace(1.99, 2, 1000), x)
    except ValueError:
        return False
    return True


@pins("TRUSTED_ERROR", 1e-4)
def eagers_error_that_widens_the_limit(x):
    return passes(LARGE * (1 + 20 * x * PAIRS), precise=LARGE * (1 + x * SIGNS))


@pins("TRUSTED_ERROR_IN_16_BITS", 0.25)
def eagers_error_that_widens_the_limit_in_16_bits(x):
    return passes_in_16_bits(ONES + 0.1 * PAIRS, precise=ONES + x / math.sqrt(1 - x**2) * SIGNS, kind="gradients")


@pins("TRUSTED_WITH_DRAWS", 2)
def eagers_error_in_random_code(x):
    options = {"precise": ONES + x * 10 * U16 * SIGNS, "usual": NOISY, "kind": "gradients", "has_drawn": True}
    return passes_in_16_bits(ONES + 27.5 * U16 * FOURS, **options)


def is_real_write(change, error=0):
    """Eager has added to ones, and the other side has left them as they were."""
    return judge(ONES + change + error, precise=ONES + change).has_missed_write(KEY, ONES)


pins("WRITE_ERROR", 0.5)(lambda x: is_real_write(1000 * U32, x * 1000 * U32))
pins("CLEAR_WRITE", 3)(lambda x: not is_real_write(x * U32 * FIRST))
pins("WRITTEN_SHARE", 0.1)(lambda x: not is_real_write(2 * U32 * (torch.arange(1024) < 1024 * x)))


@pytest.mark.parametrize("name", NUMBERS)
def test_just_inside_and_just_outside(name):
    PINS[name]()


@pytest.mark.parametrize("factor", [1.5, 1 / 1.5])
@pytest.mark.parametrize("name", NUMBERS)
def test_changing_a_number_by_half_is_noticed(name, factor, monkeypatch):
    changed = NUMBERS[name] * factor
    monkeypatch.setattr(limits, name, round(changed) if "RUNS" in name else changed)
    with pytest.raises(AssertionError):
        PINS[name]()


def test_manual_gives_every_number():
    shown = re.findall(r"([\d.e-]+)\s+\(``([A-Z_\d]+)``\)", (ROOT / "docs/tolerances.rst").read_text())
    assert {(name, float(value)) for value, name in shown} == set(NUMBERS.items())


def test_eagers_error_is_allowed_so_many_times():
    check(lambda x: passes(LARGE * (1 + x * 5e-5 * PAIRS), precise=LARGE * (1 + 5e-5 * SIGNS)), 48)


def test_usual_error_of_nudged_runs_is_allowed_so_many_times():
    check(lambda x: passes(LARGE + x * SIGNS, precise=LARGE, usual=LARGE + PAIRS), 48)


@pytest.mark.parametrize("dtype, limit", [(torch.float32, 1e-4), (torch.bfloat16, 4 * U16)])
def test_eager_that_differs_from_run_to_run_widens_nothing(dtype, limit):
    noise = 0.1 * LARGE * SIGNS
    check(lambda x: passes(LARGE + noise / 2, dtype=dtype, usual=LARGE + noise, again=LARGE * (1 + x)), limit)


def test_result_may_be_as_near_to_a_distrusted_run_as_to_eager():
    check(lambda x: passes(2 * LARGE + x * U32 * LARGE, precise=2 * LARGE), 48)


def test_where_no_nudged_run_has_the_value_the_error_limit_decides(monkeypatch):
    monkeypatch.setattr(Runs, "nudged", lambda *_: [{}])
    check(lambda x: passes_in_16_bits(ONES + x * U16 * SIGNS), 4)


def test_value_that_overflows_only_in_float64_is_held_to_eagers():
    check(lambda x: passes(LARGE * (1 + x * U32 * FIRST) + 0.01 * (1 - FIRST), precise=LARGE + 1e300 * FIRST + 0.01), 4)
