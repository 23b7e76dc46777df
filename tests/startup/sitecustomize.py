"""Every interpreter that a test starts imports this. A third of its time would go on searching torch for garbage."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
