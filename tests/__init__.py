import gc
import os

# OpenMP's idle threads would spin on the cores that other workers need. It reads this when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A compile makes millions of objects, and with the default of 700 a tenth of the time goes on looking for garbage.
gc.set_threshold(50_000)
