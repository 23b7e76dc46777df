"""The environment variables, the working directory and the default process group."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any, NamedTuple

from ..._base.gate import lazy, with_fallback
from ..._base.processes.system import real_os
from ..._base.values import refill
from ..objects.containers import Ref
from ..row import Described, Row, differing
from .shapes import labelled

CACHE_VARIABLE, TAG_VARIABLE = "TORCHINDUCTOR_CACHE_DIR", "TORCH_COMPILE_CACHE_KEY_TAG"
#: Where the ranks of a test find their parent's folder.
RANKS_VARIABLE = "COMPILER_TESTING_RANKS"
#: The prefix of the cache tags that we give to child processes.
OUR_TAG = "compiler_testing-"
default_cache_dir = with_fallback(
    "torch._inductor.runtime.cache_dir_utils.default_cache_dir",
    str,
    "A test that clears os.environ may be served the graphs of another",
)
_c10d = lazy("torch.distributed.distributed_c10d")

# torch sets these variables itself, once, and expects them to stay. The last five are the runner's.
_NOT_THE_TESTS = (
    *("TORCH_WARM_POOL", "_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR", "CUDA_MODULE_LOADING", "CUDA_HOME"),
    *("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH", "KMP_DUPLICATE_LIB_OK", "FLYDSL_RUNTIME_CACHE_DIR"),
    *("TEARDOWN_CUPTI", "DISABLE_CUPTI_LAZY_REINIT"),
    *("PYTEST_CURRENT_TEST", "PYTEST_VERSION", "COV_CORE_CONTEXT", "COVERAGE_RUN", RANKS_VARIABLE),
)

_environ = os.environ  # taken now, as a test may replace it
_encoded: dict[Any, Any] = vars(_environ)["_data"]  # decoding it all would take most of an empty test's time
_TAG = _environ.encodekey(TAG_VARIABLE)
_SKIPPED = [_environ.encodekey(name) for name in _NOT_THE_TESTS]


def _environment() -> dict[Any, Any]:
    variables = _encoded.copy()
    for name in _SKIPPED:
        if name in variables:
            del variables[name]
    if _TAG in variables and _environ[TAG_VARIABLE].startswith(OUR_TAG):
        del variables[_TAG]
    return variables


def _set_environment(wanted: dict[Any, Any]) -> None:
    for name in differing(_environment(), wanted):
        if name in wanted:
            _environ[_environ.decodekey(name)] = _environ.decodevalue(wanted[name])
        else:
            del _environ[_environ.decodekey(name)]


def _is_torchs_default(name: str, value: str) -> bool:
    """Whether a variable holds what Inductor writes there when it finds it unset."""
    if name == "TRITON_CACHE_DIR":
        return bool(re.search(r"[/\\]triton[/\\]\d+$", value))
    return name == CACHE_VARIABLE and value == default_cache_dir()()


def _view(encoded: dict[Any, Any]) -> dict[str, Any]:
    variables = {_environ.decodekey(name): _environ.decodevalue(value) for name, value in encoded.items()}
    if CACHE_VARIABLE in variables:  # Inductor writes it back as an absolute path
        variables[CACHE_VARIABLE] = os.path.abspath(variables[CACHE_VARIABLE])
    return labelled("os.environ")(
        {name: value for name, value in variables.items() if not _is_torchs_default(name, value)}
    )


def _stand_in() -> tuple[Ref, dict[str, Any]] | None:
    """Return the object that has replaced ``os.environ``, as after ``os.environ = saved_copy``, and its contents."""
    if os.environ is _environ:
        return None
    contents: dict[str, Any] = dict(os.environ) if isinstance(os.environ, dict) else {}
    return Ref(os.environ), {name: value for name, value in contents.items() if name not in _NOT_THE_TESTS}


def _set_stand_in(wanted: tuple[Ref, dict[str, Any]] | None) -> None:
    vars(os)["environ"] = _environ if wanted is None else wanted[0].value
    if wanted and isinstance(os.environ, dict):
        refill(os.environ, {name: os.environ[name] for name in _NOT_THE_TESTS if name in os.environ} | wanted[1])


def _stand_in_view(value: tuple[Ref, dict[str, Any]] | None) -> Described:
    if value is None:
        return Described("the environment")
    return Described(f"a {type(value[0].value).__name__} with {len(value[1])} variables")


def _directory() -> str:
    try:
        return str(real_os.getcwd())
    except FileNotFoundError:
        return "<deleted>"


def _set_directory(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # the report then says that the directory was not restored
        real_os.chdir(path)


class _Group(NamedTuple):
    """A description of a process group. The group itself is not held, as that would keep its port bound."""

    backend: str
    size: int
    rank: int

    def __repr__(self) -> str:
        return f"rank {self.rank} of {self.size}" + ("" if self.backend == "undefined" else f" on {self.backend}")

    @property
    def is_fake(self) -> bool:
        return all(part.rpartition(":")[2] == "fake" for part in self.backend.split(","))


def _group() -> _Group | None:
    world = _c10d()._world
    group = world.default_pg
    return None if group is None else _Group(str(world.pg_map.get(group, ["unknown"])[0]), group.size(), group.rank())


def _set_group(wanted: _Group | None) -> None:
    """Destroy a new default group, unless it is real and has several ranks, as that may block for ever."""
    now = _group()
    if wanted is None and now is not None and (now.size == 1 or now.is_fake):
        _c10d().destroy_process_group()


ENVIRONMENT = Row(
    "os.environ",
    _environment,
    _set_environment,
    view=_view,
    keyed=True,
    entry_names="os.environ['*']",
    api="os.environ",
)
SETTINGS = [
    Row("object behind os.environ", _stand_in, _set_stand_in, view=_stand_in_view, api="os.environ"),
    ENVIRONMENT,
    Row("working directory", _directory, _set_directory, api="os.chdir"),
    Row(
        "default process group",
        _group,
        _set_group,
        one_way=True,
        needs=["torch.distributed.distributed_c10d._world"],
        only_with=["torch.distributed.init_process_group"],
        api="torch.distributed.init_process_group",
    ),
]
