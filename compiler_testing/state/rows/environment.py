"""The environment variables and the working directory."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from ..inductor.folder import is_ours
from ..row import Row, differing
from .shapes import labelled

# torch writes these itself, once, and does not expect them to go away. The last four are the runner's.
_NOT_THE_TESTS = (
    *("TORCH_WARM_POOL", "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "CUDA_MODULE_LOADING", "CUDA_HOME"),
    *("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH", "KMP_DUPLICATE_LIB_OK", "FLYDSL_RUNTIME_CACHE_DIR"),
    *("TEARDOWN_CUPTI", "DISABLE_CUPTI_LAZY_REINIT"),
    *("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "COV_CORE_CONTEXT", "COVERAGE_RUN"),
)

# Taken now, and wrapped, so that neither a mock nor a fake file system takes their place.
_environ = os.environ
_getcwd, _chdir = functools.partial(os.getcwd), functools.partial(os.chdir)
_encoded: dict[Any, Any] = vars(_environ)["_data"]  # decoding it all would take most of an empty test's time
_SKIPPED = [_environ.encodekey(name) for name in _NOT_THE_TESTS]


def _environment() -> dict[Any, Any]:
    variables = _encoded.copy()
    for name in _SKIPPED:
        if name in variables:
            del variables[name]
    return variables


def _set_environment(wanted: dict[Any, Any]) -> None:
    for name in differing(_environment(), wanted):
        if name in wanted:
            _environ[_environ.decodekey(name)] = _environ.decodevalue(wanted[name])
        else:
            del _environ[_environ.decodekey(name)]


def _view(encoded: dict[Any, Any]) -> dict[str, Any]:
    variables = {_environ.decodekey(name): _environ.decodevalue(value) for name, value in encoded.items()}
    return labelled("os.environ")({name: value for name, value in variables.items() if not is_ours(name, value)})


def _directory() -> str:
    try:
        return _getcwd()
    except FileNotFoundError:
        return "<deleted>"


def _set_directory(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # the report then says that it could not be restored
        _chdir(path)


SETTINGS = [
    Row(
        "os.environ",
        _environment,
        _set_environment,
        view=_view,
        keyed=True,
        entry_names="os.environ['*']",
        api="os.environ",
    ),
    Row("working directory", _directory, _set_directory, api="os.chdir"),
]
