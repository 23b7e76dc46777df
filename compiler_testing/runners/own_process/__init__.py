"""``own_process``: each test in a child of the process that has run its fixtures."""
