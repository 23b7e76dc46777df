"""The warning for a check that had nothing to go on."""

from __future__ import annotations

import sys
import warnings

from ._compat import user_frame


class InconclusiveWarning(UserWarning):
    """A check passed without comparing all that it was meant to. Make it an error, so that no test passes idly.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", InconclusiveWarning)
    ...     with assert_no_recompile():
    ...         pass
    Traceback (most recent call last):
    compiler_testing._inconclusive.InconclusiveWarning: assert_no_recompile() saw no compiled code run...
    """


def warn_inconclusive(message: str) -> None:
    """Point to the user's line, however deep in the library this is."""
    frame = user_frame() or sys._getframe()
    module = frame.f_globals.get("__name__")
    warnings.warn_explicit(message, InconclusiveWarning, frame.f_code.co_filename, frame.f_lineno, module)
