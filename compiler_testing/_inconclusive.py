"""The warning for a comparison that had to leave a part out."""

from __future__ import annotations

import sys
import warnings

from ._compat import user_frame


class InconclusiveWarning(UserWarning):
    """A comparison with eager found equal numbers, beside a part that it could not compare.

    Name that part in ``ignore`` to say that you know, or make this an error.

    >>> import warnings
    >>> handle = torch.compiler.disable(lambda: object())
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", InconclusiveWarning)
    ...     assert_matches_eager(lambda x: (x + 1, handle()), (torch.ones(2),), backend="eager")
    Traceback (most recent call last):
    compiler_testing._inconclusive.InconclusiveWarning: ...output[1] is a object, which cannot be compared
    """


def warn_inconclusive(message: str) -> None:
    """Point to the user's line, however deep in the library this is."""
    frame = user_frame() or sys._getframe()
    module = frame.f_globals.get("__name__")
    warnings.warn_explicit(message, InconclusiveWarning, frame.f_code.co_filename, frame.f_lineno, module)
