"""The commands' arguments."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

_HELPS = {
    "leaks": "list the state that each test, class or module leaves behind",
    "order": "find tests whose result depends on other tests, and the tests responsible",
    "survey": "check a package's modules and functions compiled and exported, with the calls that its tests make",
}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (value := kind(text)) > 0:
            raise argparse.ArgumentTypeError(f"must be greater than 0, got {text}")
        return value

    return number


def _parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="python -m compiler_testing")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in _HELPS.items():
        add = commands.add_parser(name, help=text, description=text.capitalize() + ".").add_argument
        if name == "survey":
            add("package", nargs="?", help="the name that you import; several have commas between them")
            add("--markdown", metavar="FILE", type=Path, help="also write a support table to FILE")
            add("--compiler-backend", metavar="NAME", help="the backend to compile with (default: aot_eager)")
            add("--join", metavar="FILE", type=Path, action="append", default=[], help="run nothing; read this report")
        add("targets", nargs="*", help="modules, ids, files or folders; pytest's own options go after --")
        add("--pytest", action="store_true", help="collect and run with pytest, not unittest")
        add("--json", metavar="FILE", type=Path, help="also write the report to FILE")
        add("--timeout", metavar="S", type=_positive(float), default=300, help="seconds for one test (default: 300)")
        add("--watch-packages", metavar="NAME", action="append", default=[], help="watch this package's state too")
        if name == "order":
            add("--test", metavar="ID", help="look only at this test")
            add("--jobs", metavar="N", type=_positive(int), help="modules at a time (default: one a core, up to 8)")
            add("--no-fork", action="store_true", help="start a new interpreter for every trial")
            add("--shuffle", metavar="N", type=_positive(int), default=0, help="also try N shuffled orders")
            add("--seed", metavar="S", type=int, help="the seed of those orders (default: a new one, which is printed)")
    return parser, commands.choices


def parse(argv: Sequence[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    parser, commands = _parser()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv[:1])  # prints the help or the error, and exits
    options = commands[argv[0]].parse_intermixed_args(argv[1:split], argparse.Namespace(command=argv[0]))
    options.targets += argv[split + 1 :]
    if getattr(options, "seed", None) is not None and not options.shuffle:
        commands["order"].error("--seed is for the orders that --shuffle N tries, so it needs that too")
    if options.command == "survey" and not (options.package or options.join):
        commands["survey"].error("name the package to survey, or the reports to --join")
    return options
