"""The rows of torch's state, one module a subject."""
