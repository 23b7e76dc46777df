"""Each of torch's settings can be taken away from a module and given back to it. All else stays."""

import pytest

from compiler_testing._base.options import Options
from compiler_testing.isolation.catalogue import ALL_ROWS, ROWS
from compiler_testing.isolation.top_level import Recording
from tests.isolation.leaks import CASES

STAYING = {row.name for row in ALL_ROWS if row.declaration or row.one_way}
STAYING |= {row.name for subject in ("Patches", "The process", "The interpreter") for row in ROWS[subject]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.row)
def test_setting_is_undone_and_made_again_or_else_left_alone(case):
    before, recording = case.see(), Recording("test_it.py", "test_it")
    case.leak()
    made = case.see()
    settings = recording.finish(Options())
    elsewhere = made if case.row in STAYING else before
    assert case.see() == elsewhere
    for _ in range(2):
        with settings.in_effect("test_it.py"):
            assert case.see() == made
        assert case.see() == elsewhere
