"""What every layer shares. Only ``gate``, ``values``, ``showing`` and ``introspection`` import torch."""
