"""Keeping values that may be secrets out of reports."""

from __future__ import annotations

import re
from typing import Any

_NAME = re.compile(r"TOKEN|SECRET|PASS|PWD|CREDENTIAL|AUTH|KEY|_[SA]K\b|_UR[LI]", re.IGNORECASE)
_LOGIN = re.compile(r"://[^/\s]*@")


class Hidden(str):
    """It compares as itself, and does not show in a report."""

    def __repr__(self) -> str:
        return "<hidden>"


def hidden_if_suspect(name: str, value: Any) -> Any:
    is_suspect = type(value) is str and (_NAME.search(name) or _LOGIN.search(value))
    return Hidden(value) if is_suspect else value
