"""Every interpreter that a test starts imports this. A third of its time would go on searching torch for garbage."""

import gc
import sys


def freeze_until_dynamo_is_imported(phase, info):
    if hasattr(sys.modules.get("torch._dynamo"), "reset"):
        gc.callbacks.remove(freeze_until_dynamo_is_imported)
    else:
        gc.freeze()


gc.callbacks.append(freeze_until_dynamo_is_imported)
gc.set_threshold(50_000)  # as in tests/__init__.py
