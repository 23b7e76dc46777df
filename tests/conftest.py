import pytest

from compiler_testing import isolated
from compiler_testing._audience import Audience


@pytest.fixture(autouse=True)
def _clean_up_after_controls(monkeypatch):
    """Many tests leak on purpose, to show what happens without isolation. That is nothing for the summary."""
    monkeypatch.delenv("COMPILER_TESTING_ON_LEAK", raising=False)
    hand_back = Audience().take_over()
    with isolated(on_leak="ignore"):
        yield
    hand_back()
