"""Observing what Dynamo does, without changing it."""
