"""What runs in a child process, and the warm-up of a parent that is going to fork."""
