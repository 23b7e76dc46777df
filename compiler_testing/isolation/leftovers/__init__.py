"""What is named but cannot be undone: threads, processes, memory and a used-up recompile limit."""
