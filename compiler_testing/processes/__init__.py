"""Child processes, for ``own_process`` and for the commands. Only ``child`` imports torch."""
