import os

# OpenMP's idle threads would spin on the cores that other workers need. It reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
