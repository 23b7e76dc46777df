"""What a run has found, from any process to one summary, JSON report and baseline. Nothing here imports torch."""
