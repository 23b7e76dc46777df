"""unittest as the runner: the end of its run, and isolation for a suite that has none of our classes."""
