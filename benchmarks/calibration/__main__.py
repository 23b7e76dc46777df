"""How often the default tolerances fail correct code and pass wrong code, beside two rules of torch's.

Run: python -m benchmarks.calibration [ARCHITECTURE ...]
"""

import argparse
import sys

import torch

from .architectures import ARCHITECTURES
from .faults import FAULTS
from .trials import RULES, trials

DTYPES = [torch.float32, torch.bfloat16]


def row(title, found):
    cells = []
    for dtype in DTYPES:
        chosen = [trial for trial in found if trial.dtype == dtype]
        cells += [
            len(chosen),
            *(sum(bool(t.complaints[n]) != bool(t.fault) for t in chosen) for n in range(len(RULES))),
        ]
    print(f"{title:<34}" + "".join(f"{cell:>7}" for cell in cells))


def table(found):
    print(f"{'':<34}{'float32':>28}{'bfloat16':>28}")
    print(f"{'':<34}" + "".join(f"{name:>7}" for name in ["runs", "ours", "close", "same"] * 2))
    row("Correct code failed", [trial for trial in found if not trial.fault])
    row("Faults missed", [trial for trial in found if trial.fault])
    for fault in FAULTS:
        row(f"  {fault}", [trial for trial in found if trial.fault == fault])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("architectures", nargs="*", default=list(ARCHITECTURES))
parser.add_argument("--backends", nargs="+", default=["aot_eager", "inductor"])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

results = []
for name in options.architectures:
    for dtype in DTYPES:
        for trial in trials(name, dtype, options.backends, range(options.seeds), options.device):
            results.append(trial)
            if bool(trial.complaints[0]) != bool(trial.fault) and (dtype == torch.float32 or not trial.fault):
                print("Wrong verdict:", *trial[:5], trial.complaints[0] or "", file=sys.stderr, flush=True)
table(results)
