"""A status line, shown only on a terminal."""

from __future__ import annotations

import shutil
import sys

_shown = ""


def show(text: str) -> None:
    """Replace the status line; empty text clears it."""
    global _shown
    if text != _shown and sys.stderr.isatty():
        _shown = text
        sys.stderr.write(f"\r\x1b[K{text[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()
