"""Cutting Dynamo's long messages down to a reason, and finding the fix that applies to it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..._base.secrets import masked, without_values

LIMIT_FIX = "remove the cause of the recompiles, or raise torch._dynamo.config.recompile_limit"

_DYNAMIC = "mark the dimension with torch._dynamo.mark_dynamic, or pass dynamic=True"
_ALWAYS_STATIC = "sizes 0 and 1 always get code of their own; warm them up too, or use mark_unbacked"
_AUTOCAST = (
    "call it under the same autocast each time, or enter autocast inside the compiled function. "
    "disable_runtime_state does not help, as each tensor's TENSOR_MATCH guard checks autocast too"
)
# Breaks at which Python runs no tensor code that the graphs lack.
_HIDES_NO_OPERATOR = re.compile(r"Data-dependent branching|Call to `torch._dynamo.graph_break|builtin operator `print`")
# Dynamo adds these to many breaks, whatever their cause.
_NO_FIX = re.compile(r"issue|is fundamental|may be difficult|caused by an earlier graph break", re.IGNORECASE)

# A pattern in a guard failure, and its cure. The first match counts.
_RECOMPILE_FIXES = [
    (r"dispatch key set mismatch.*Autocast|GLOBAL_STATE.*autocast", _AUTOCAST),
    (r"GLOBAL_STATE", "call it under the same grad mode, autocast and other global settings each time"),
    (
        r"dispatch key set mismatch.*ADInplaceOrView",
        "call it, and make its inputs, under the same inference mode each time",
    ),
    (r"BACKEND_MATCH", "create the backend once, and compile with the same one each time"),
    (r"guard policy ended", "enter the policy once, around all the calls"),
    (r"\._parameters\[|\._buffers\[", None),
    (r"size mismatch.*(expected|actual) [01]\b|^2 <= .*\.size\(\)", _ALWAYS_STATIC),
    (r"size mismatch|^\S+\.size\(\)\[\d+\] == \d+$", _DYNAMIC),
    (r"stride mismatch", "give the input the same memory layout on every call, as .contiguous() does"),
    (r"rank mismatch", "give the input the same number of dimensions on every call"),
    (r"dtype mismatch", "give the input the same dtype on every call"),
    (r"requires_grad mismatch", "keep requires_grad the same on every call"),
    (r"___check_obj_id\(.*(\.training|'bool')", None),
    (r"___check_obj_id|___check_type_id", "pass the same object, or objects of one type, on every call"),
    (r"^[^\s(]+ == -?\d", "pass the changing number as a tensor"),
]


def explain(message: str) -> tuple[str, str | None]:
    """Return the reason for a break or a fallback on one line, and the first of Dynamo's hints that is a fix."""
    head, found, rest = message.partition("\n  Explanation: ")
    if not found:
        return without_values(" ".join(message.strip().split("\n\n")[0].split())), None
    explanation = re.split(r"\n\s*(?:Hint|Developer debug context):", rest)[0]
    reason = " ".join(f"{head.strip().splitlines()[-1]}: {explanation}".split())
    context = re.search(r"Developer debug context: (.+)", rest)
    hints = [hint for hint in re.findall(r"Hint: (.+)", rest) if not _NO_FIX.search(hint)]
    reason = without_values(reason) + (f" [{without_values(context[1].strip())}]" if context else "")
    return reason, masked(hints[0]) if hints else None


def headline(reason: str) -> str:
    """Return the part of a reason that is the same each time that a break is traced."""
    return reason.partition(": ")[0]


def may_hide_operators(reason: str) -> bool:
    """Whether the call that caused a graph break, which ran eagerly, may have called operators."""
    return not _HIDES_NO_OPERATOR.search(reason)


def guard_failure(reason: str) -> str:
    """Drop the compile id, the source comment and the stack that follow the failed guard."""
    line = re.sub(r"^!?[\d/_-]+: ", "", reason.strip().splitlines()[0])
    return re.split(r"\s+# ", without_values(line))[0].strip()


def recompile_fix(reasons: Sequence[str], is_dynamic: bool) -> str | None:
    for reason in reasons:
        fix = next((fix for pattern, fix in _RECOMPILE_FIXES if re.search(pattern, reason)), None)
        if fix and not (fix is _DYNAMIC and is_dynamic):
            return fix
    return None


def own_error(error: BaseException) -> str:
    """Return a backend's error in full, without what Dynamo wraps it in."""
    inner = getattr(error, "inner_exception", error)
    return f"{type(inner).__name__}: {masked(str(inner).strip())}"
