"""The command line: ``python -m compiler_testing leaks``, ``order`` and ``survey``."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import io
import os
import secrets
import signal
import sys
from collections.abc import Sequence

from ..report.events import CutShort
from ..report.report import why_unwritable
from ..report.summary import first_of
from ..runners.default_backend import BACKEND_VARIABLE
from .arguments import parse
from .files import Files
from .leaks import LeakSearch
from .order import OrderSearch
from .pool import Pool
from .protocol import Invocation
from .suite import Suite, UsageError, show_progress
from .survey import SurveyRun

CLEAN, FINDINGS, USAGE, INCOMPLETE, INTERRUPTED = 0, 1, 2, 3, 130

# What a trial would otherwise import for itself, every time.
_PRELOADED = [
    "torch",
    "torch._dynamo",
    "compiler_testing.test_case",
    "compiler_testing.cli.worker.observers",
    "torch._functorch._aot_autograd.autograd_cache",
]
_PRELOADED_FOR_RECORDING = ["torch._dynamo.backends.common", "torch.export._trace", "torch._inductor.output_code"]
_MAX_LISTED = 10


def _check(options: argparse.Namespace) -> None:
    if options.pytest and importlib.util.find_spec("pytest") is None:
        raise UsageError("--pytest needs pytest, which is not installed. Run: pip install pytest")
    for name in ("json", "markdown"):
        if (file := vars(options).get(name)) and (problem := why_unwritable(file)):
            raise UsageError(f"--{name} {problem}")


def _pytest_plugins() -> list[str]:
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        return []
    return [entry.module for entry in importlib.metadata.entry_points(group="pytest11")]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _make_search(options: argparse.Namespace, runner: str) -> LeakSearch | OrderSearch | SurveyRun:
    invocation = Invocation(runner, tuple(options.targets), tuple(options.watch_packages))
    if options.command == "leaks":
        return LeakSearch(Suite(Pool(1, options.timeout, fork=True), invocation))
    if options.command == "survey":
        invocation = dataclasses.replace(
            invocation, survey=tuple(options.package.split(",")) if options.package else ()
        )
        if options.compiler_backend:
            os.environ[BACKEND_VARIABLE] = options.compiler_backend
        # A test's checks come between its end and the next test's start.
        return SurveyRun(Suite(Pool(1, 2 * options.timeout, fork=not options.join), invocation), options.join)
    pool = Pool(options.jobs or min(_cores(), 8), options.timeout, fork=not options.no_fork)
    seed = secrets.randbelow(10**6) if options.seed is None else options.seed
    return OrderSearch(Suite(pool, invocation), options.test, options.shuffle, seed)


def _listed(title: str, items: Sequence[str]) -> list[str]:
    return [title, *first_of(items, _MAX_LISTED)] if items else []


def _print(lines: list[str]) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone
        show_progress("")
        print("\n".join(lines), flush=True)


def _search(options: argparse.Namespace) -> int:
    runner, files = "pytest" if options.pytest else "unittest", Files(os.getcwd())
    search, is_interrupted = _make_search(options, runner), False
    pool = search.suite.pool
    try:
        show_progress("Importing torch")
        optional = _pytest_plugins() if options.pytest else []
        if options.command == "order":
            optional += _PRELOADED_FOR_RECORDING
        pool.preload([*_PRELOADED, f"compiler_testing.cli.worker.run_{runner}"], optional)
        search.run()
    except KeyboardInterrupt:
        is_interrupted = True
    finally:
        with contextlib.suppress(KeyboardInterrupt):
            pool.close()

    if is_interrupted:
        search.report.add(CutShort())
    search.conclude()
    not_run, written = search.not_run(), files.written()
    lines = ["Interrupted. This is what is known so far:\n"] if is_interrupted else []
    lines += _listed("The tests wrote these files, which later runs may have seen. They are still there:", written)
    if options.command == "order":
        lines += _listed("Some runs had to import the suite again, which is slow, because:", list(pool.obstacles))
    lines += search.lines()
    lines += _listed(f"Incomplete: {len(not_run)} test(s) never ran.", [] if is_interrupted else not_run)
    _print(lines)
    if options.json:
        search.report.write(options.json, search.document() | {"files": written})
    if vars(options).get("markdown"):
        search.report.write(options.markdown, search.report.support_tables())
    if errors := search.report.errors:
        raise UsageError("\n".join(errors))
    if is_interrupted or not_run:
        return INTERRUPTED if is_interrupted else INCOMPLETE
    return FINDINGS if search.has_findings() else CLEAN


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = parse(sys.argv[1:] if argv is None else argv)
    # CI's way to say Ctrl-C, and a terminal's that is closed. Under nohup that one is ignored, and stays so.
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        _check(options)
        return _search(options)
    except UsageError as error:
        show_progress("")
        print(f"python -m compiler_testing {options.command}: {error}", file=sys.stderr)
        return USAGE
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
