"""The compiled code and the cache folder that tests share with ``reuse_compiled``."""

from __future__ import annotations

from .._base.options import Options
from .compiled import reset
from .inductor.folder import Folder
from .names import named


class SharedCode:
    """What the tests of a class or module share with ``reuse_compiled``. It starts empty, and goes at ``close``."""

    def __init__(self, options: Options) -> None:
        self._kept = named(options.keep_state)
        self.folder = Folder()
        self._forget_code()

    def _forget_code(self) -> None:
        if reset.CODE_NAME not in self._kept:
            reset.reset_dynamo()

    def close(self) -> None:
        self.folder.remove()
        self._forget_code()
