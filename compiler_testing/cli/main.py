"""The command line: ``python -m compiler_testing leaks`` and ``order``."""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import progress
from .leaks import LeakSearch
from .order import OrderSearch
from .pool import Pool, UsageError
from .suite import Suite

REPORT_VERSION = 1
CLEAN, FINDINGS, USAGE, INTERRUPTED = 0, 1, 2, 130

# What a trial would otherwise import for itself, every time.
_PRELOADED = ["torch", "torch._dynamo", "compiler_testing.test_case", "compiler_testing.cli.observer"]


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be greater than 0, got {text}")
        return value

    return number


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="python -m compiler_testing")
    commands = parser.add_subparsers(dest="command", required=True)
    helps = {
        "leaks": "list the state that each test, class or module leaves behind",
        "order": "find tests whose result depends on other tests, and the tests responsible",
    }
    for name, text in helps.items():
        command = commands.add_parser(name, help=text, description=text.capitalize() + ".")
        add = command.add_argument
        add("targets", nargs="*", help="modules, ids, files or folders; pytest's own options go after --")
        add("--pytest", action="store_true", help="collect and run with pytest, not unittest")
        add("--json", metavar="FILE", type=Path, help="also write the report to FILE")
        add(
            "--timeout",
            metavar="S",
            type=_positive(float),
            default=300,
            help="seconds for one test (default: 300)",
        )
        if name == "order":
            add("--test", metavar="ID", help="look only at this test")
            add(
                "--jobs",
                metavar="N",
                type=_positive(int),
                help="trials at a time (default: one a core, up to 8)",
            )
            add("--no-fork", action="store_true", help="start a new interpreter for every trial")
    return parser, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    parser, commands = _parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv[:1])  # prints the help or the error, and exits
    options = commands[argv[0]].parse_intermixed_args(argv[1:split], argparse.Namespace(command=argv[0]))
    options.targets += argv[split + 1 :]
    return options


def _check(options: argparse.Namespace) -> None:
    if options.pytest and importlib.util.find_spec("pytest") is None:
        raise UsageError("--pytest needs pytest, which is not installed. Run: pip install pytest")
    if options.json and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK)):
        raise UsageError(f"--json cannot write to {options.json}. Give a file in a folder that exists.")


def _pytest_plugins() -> list[str]:
    if os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD"):
        return []
    return [entry.module for entry in importlib.metadata.entry_points(group="pytest11")]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _search(options: argparse.Namespace) -> int:
    runner, is_order = "pytest" if options.pytest else "unittest", options.command == "order"
    jobs = (options.jobs or min(_cores(), 8)) if is_order else 1
    pool = Pool(jobs, options.timeout, fork=is_order and not options.no_fork)
    suite = Suite(pool, runner, options.targets)
    search = OrderSearch(suite, options.test) if is_order else LeakSearch(suite)
    complete = False
    try:
        progress.show("Importing torch")
        pool.preload([*_PRELOADED, f"compiler_testing.cli.run_{runner}"], _pytest_plugins() if options.pytest else ())
        search.run()
        complete = True
    except KeyboardInterrupt:
        pass
    finally:
        pool.close()
        progress.show("")

    report: dict[str, Any] = search.report()
    if not complete:
        print("Interrupted. This is what is known so far:\n")
    print("\n".join(search.lines(report)))
    if options.json:
        header = {
            "version": REPORT_VERSION,
            "command": options.command,
            "runner": runner,
            "complete": complete,
        }
        options.json.write_text(json.dumps(header | report, indent=2) + "\n")
    return INTERRUPTED if not complete else FINDINGS if search.has_findings(report) else CLEAN


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if argv is None else argv)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # CI's way to say Ctrl-C
    try:
        _check(options)
        return _search(options)
    except UsageError as error:
        print(f"python -m compiler_testing {options.command}: {error}", file=sys.stderr)
        return USAGE
    finally:
        signal.signal(signal.SIGTERM, previous)
