"""Compiled code: resetting Dynamo, keeping a fixture's code, and the graph caches on disk."""
