"""Print each measure as a ratio to a peer that is measured in the same run.

Run: python -m benchmarks [overhead] [inductor] [reuse] [recording] [own_process] [ranks] [order] [sites]
[hard_inputs] [survey]
"""

import importlib
import os
import platform
import sys
from importlib.metadata import version

PARTS = ["overhead", "inductor", "reuse", "recording", "own_process", "ranks", "order", "sites"]
PARTS += ["hard_inputs", "survey"]

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"Unknown benchmark {', '.join(unknown)}; choose from {', '.join(PARTS)}.")
print(f"torch {version('torch')}, Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores\n")
print(f"{'Measure':<52}{'Ours':>12}{'Peer':>12}{'Ratio':>8}  Target")
for part in sys.argv[1:] or PARTS:
    for name, ours, peer, unit, target in importlib.import_module(f"benchmarks.{part}").measure():
        verdict = "" if target is None else f"  <= {target}" + ("" if ours / peer <= target else ", missed")
        values = f"{f'{ours:.3g} {unit}':>12}{f'{peer:.3g} {unit}':>12}"
        print(f"{name:<52}{values}{ours / peer:>8.2f}{verdict}", flush=True)
