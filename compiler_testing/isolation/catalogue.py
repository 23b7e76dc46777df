"""All of torch's state, in the tables that the mixins save.

To watch more state:

1. Add a ``Row`` to the ``SETTINGS`` of the module in ``rows`` for its subject; ``shapes`` has the common ones. Name
   torch's functions by dotted path, list any other private name in ``needs``, and give the function that users call as
   its ``api``.
2. If its setter writes other state too, put it ahead of that state's row, and list both in ``MIRRORS``.
3. Add a case to ``tests/isolation/leaks.py``, and run ``python docs/state_names.py``. Tests fail until both are done.
"""

from __future__ import annotations

from ..report.findings import MEMORY, PROCESS, RECOMPILE_LIMIT, THREAD
from .compiled import graph_caches, reset
from .objects import models, modules, monkeypatches
from .row import Row
from .rows import (
    accelerators,
    autograd,
    backends,
    caches,
    compiler,
    config,
    eager,
    generators,
    graph_rules,
    inductor,
    interpreter,
    kernels,
    loggers,
    modes,
    npu,
    numerics,
    process,
    torchscript,
)
from .table import Snapshot, Table

#: By subject, in the order of restoring: modes intercept everything else, and raw dispatch keys mirror many rows.
ROWS: dict[str, list[Row]] = {
    "Modes": modes.SETTINGS,
    # Next, as other rows call what may have been replaced.
    "Patches": [modules.MODULES, monkeypatches.MONKEYPATCHES, monkeypatches.ELSEWHERE],
    "Autograd and autocast": autograd.SETTINGS,
    "Defaults and numerics": numerics.SETTINGS,
    "Backends": backends.SETTINGS,
    # Before the logs, whose set-up reads it.
    "The process": process.SETTINGS,
    "Hooks and other eager state": [*eager.SETTINGS, kernels.KERNELS],
    # After torch's logs, which set the levels of their loggers.
    "The interpreter": [*interpreter.SETTINGS, *loggers.SETTINGS],
    "The compiler": [*compiler.SETTINGS, *graph_rules.SETTINGS, *inductor.SETTINGS, config.CONFIG],
    "TorchScript": torchscript.SETTINGS,
    "Accelerators": [*accelerators.SETTINGS, *npu.SETTINGS],
    "The dispatcher": [modes.DISPATCH_KEYS],
    "Random generators": generators.GENERATORS,
    "Caches": [reset.CODE, *caches.CACHES, graph_caches.FOLDER],
}
ALL_ROWS = [row for rows in ROWS.values() for row in rows]
#: The names that reports give to registrations, and the API that makes each registration.
REGISTRATIONS = {
    "registered operator *": "torch.library.Library",
    "registered pytree node *": "torch.utils._pytree.register_pytree_node",
    "registered opaque type *": "torch._library.opaque_object.register_opaque_type",
}
#: The other names in reports that belong to no row, each with its API.
OTHER_NAMES = {
    models.NAMES: "unittest.TestCase.setUpClass",
    THREAD: "threading.Thread",
    PROCESS: "subprocess.Popen",
    f"{MEMORY} (*)": "torch.Tensor",
    RECOMPILE_LIMIT: "torch._dynamo.config.recompile_limit",
}

_KEYS = modes.DISPATCH_KEYS.name
_GRAD_MODES = ["grad mode", "forward grad mode", "autograd multithreading"]
#: A change to the row on the left also shows in the rows on the right, so keeping the row keeps its mirrors.
MIRRORS = {
    "torch dispatch modes": ["dispatch mode flags", "lifting of CPU tensors only", _KEYS],
    "pre-dispatch modes": ["dispatch mode flags", _KEYS],
    "functorch stack depth": ["jvp nesting", "ban on saved-tensor hooks", _KEYS],
    "inference mode": [*_GRAD_MODES, _KEYS],
    "autocast (*)": ["autocast dtype (*)", "autocast nesting", "autocast caching", _KEYS],
    "deterministic algorithms": ["torch._inductor.config.deterministic"],
    "torch.utils.deterministic.fill_uninitialized_memory": ["NPU filling of uninitialized memory"],
    "torch._logging.set_logs": ["logging.getLogger('torch*"],
    "compiled autograd": ["autograd multithreading"],
    "registered Inductor choices": ["Inductor's choices handler"],
    "module * hooks": ["module forward hooks *", "kind of module backward hook"],
}

# One table for each mixin. No row is in two of them.
DYNAMO_CODE = Table([reset.CODE, inductor.KERNEL_TABLE])
COUNTERS = Table([caches.COUNTERS])
GRAD_MODE = Table([autograd.GRAD_MODE], neighbours=[autograd.INFERENCE_MODE])
EXECUTOR_OPTIMIZE = Table([torchscript.EXECUTOR_OPTIMIZE])
_SMALL_TABLES = [DYNAMO_CODE, COUNTERS, GRAD_MODE, EXECUTOR_OPTIMIZE]
TORCH_STATE = Table(
    [row for row in ALL_ROWS if not any(row in table.rows for table in _SMALL_TABLES)], neighbours=[autograd.GRAD_MODE]
)
ALL_TABLES = [TORCH_STATE, *_SMALL_TABLES]

#: What tests have in common with ``reuse_compiled``.
SHARED_CODE = Table([reset.CODE, graph_caches.FOLDER])

_OF_A_THREAD = (
    *("torch function modes", "torch dispatch modes", "inference mode", *_GRAD_MODES),
    *("saved-tensor hooks", "autocast ("),
)
#: The most common of the state that torch keeps for each thread.
OF_A_THREAD = Table(row for row in ALL_ROWS if row.name.startswith(_OF_A_THREAD))

_POSITIONS = {row: position for position, row in enumerate(ALL_ROWS)}


def in_order(snapshot: Snapshot) -> Snapshot:
    """Sort a snapshot for restoring. The user's own state comes last, so that it is not written under a leaked mode."""
    rows = sorted(snapshot, key=lambda row: _POSITIONS.get(row, len(_POSITIONS)))
    return {row: snapshot[row] for row in rows}


def all_names() -> list[str]:
    """List every name but the config keys, whichever torch is installed. A ``*`` stands for the part that varies."""
    entries = [row.entry_names for row in ALL_ROWS if row.entry_names]
    return [*(row.name for row in ALL_ROWS), *REGISTRATIONS, *OTHER_NAMES, MEMORY, *entries]
