"""Leftovers, which are reported but cannot be undone: threads, processes, memory and a used-up recompile limit."""
