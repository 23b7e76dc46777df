"""Watching and restoring process-wide state. Knows nothing of unittest or pytest."""
