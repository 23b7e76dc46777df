"""Count compiles with and without a guard policy. Run: python examples/guard_policy.py"""

import torch

from compiler_testing import NpuGuardPolicy, record_compiles


class Train:
    scale = 2.0


class Serve:
    scale = 2.0  # were it another value, dropping the guard on the type could give a wrong result


@torch.compile(backend="aot_eager")
def scaled(x, settings):
    return x * settings.scale


def count_compiles():
    with record_compiles() as record:
        for settings in (Train(), Serve()):
            scaled(torch.ones(4), settings)
    return len(record.compiles)


with NpuGuardPolicy(disable_optional_type=True) as policy:
    print("Compiles with the policy:", count_compiles())
print("Compiles without it:", count_compiles())
print("Dropped:", *policy.dropped, sep="\n  ")
