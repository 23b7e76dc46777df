"""The pytest plugin. Only ``isolation`` and what it imports need torch."""
