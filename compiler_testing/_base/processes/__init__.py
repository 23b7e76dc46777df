"""Child processes, for ``own_process``, ranks and the commands. Only ``warm_up`` imports torch."""
