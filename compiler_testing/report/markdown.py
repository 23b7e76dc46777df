"""Tables in Markdown, in which names and reasons stay text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$#!]")


def as_text(value: object) -> str:
    """Put a value on one line, with a backslash before all that Markdown or HTML would act on."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(str(value).split()))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    for cells in [headings, ["---"] * len(headings), *rows]:
        yield f"| {' | '.join(as_text('' if cell is None else cell) for cell in cells)} |"


def page(title: str, tables: Iterable[tuple[Sequence[str], Iterable[Sequence[object]]]]) -> str:
    """Return a heading and some tables, each of which is given by its headings and its rows."""
    return "\n\n".join([f"# {as_text(title)}", *("\n".join(_table(*table)) for table in tables)]) + "\n"
