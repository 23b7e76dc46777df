import pytest

from compiler_testing import isolated


@pytest.fixture(autouse=True)
def _clean_up_after_controls(monkeypatch):
    """Many tests leak on purpose, to show what happens without isolation."""
    monkeypatch.delenv("COMPILER_TESTING_ON_LEAK", raising=False)
    with isolated(on_leak="ignore"):
        yield
