"""Child processes, for ``own_process``, ranks and the commands. Nothing here imports torch."""
