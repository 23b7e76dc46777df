"""State that lives in Python objects: namespaces, containers, packages and ``sys.modules``."""
