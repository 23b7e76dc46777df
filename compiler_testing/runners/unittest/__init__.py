"""unittest as the runner."""
