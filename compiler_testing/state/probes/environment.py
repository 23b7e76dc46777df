"""The environment variables that torch and its libraries read."""

from __future__ import annotations

import os
from typing import Any

from ..inductor.folder import is_ours
from ..model import Row, differing
from .shapes import labelled, remembering

_PREFIXES = (
    *("TORCH", "PYTORCH", "INDUCTOR_", "AOTINDUCTOR_", "AOT_", "AOTI_", "DYNAMO_", "TRITON_", "ATEN_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32", "ASCEND_", "ONEDNN_", "DNNL_", "MKL_", "OMP_"),
)
# torch writes these itself, once, and does not expect them to go away.
_OWNED = ("TORCH_WARM_POOL", "CUDA_MODULE_LOADING", "CUDA_HOME", "TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH")


def is_torch_variable(name: str) -> bool:
    return name.startswith(_PREFIXES) and name not in _OWNED


def _encoded() -> Any:
    """Decoding it all is slow, so the raw bytes tell whether anything has changed."""
    return vars(os.environ)["_data"] if type(os.environ) is os._Environ else dict(os.environ)


@remembering(lambda: list(_encoded()))
def _watched_names(_: Any) -> list[str]:
    return list(filter(is_torch_variable, os.environ))


@remembering(_encoded)
def _environment(_: Any) -> dict[str, str]:
    return {name: os.environ[name] for name in _watched_names()}


def _set_environment(wanted: dict[str, str]) -> None:
    for name in differing(_environment(), wanted):
        if name in wanted:
            os.environ[name] = wanted[name]
        else:
            del os.environ[name]


def _view(variables: dict[str, str]) -> dict[str, Any]:
    return labelled("os.environ")({name: value for name, value in variables.items() if not is_ours(name, value)})


SETTINGS = [Row("os.environ", _environment, _set_environment, view=_view, keyed=True, entry_names="os.environ['*']")]
