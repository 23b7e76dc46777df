"""What every layer shares. Only ``gate``, ``values``, ``secrets`` and ``introspection`` import torch."""
