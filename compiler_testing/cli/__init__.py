"""The ``leaks`` and ``order`` commands. Tests only ever run in child processes."""
