"""Writes state-names.rst from the rows. Run it after a change to one."""

import re
from pathlib import Path

from compiler_testing.isolation import catalogue
from compiler_testing.isolation.objects import models
from compiler_testing.isolation.row import Policy

PAGE = Path(__file__).with_name("state-names.rst")
MAX_WIDTH = 120
HEADER = """\
.. Written by state_names.py. Change the rows, and run that.

State names
===========

These are the names that reports, ``keep_state`` and ``allowed_leaks`` use. Beside each is the function or attribute
through which code changes that state; for a cache, one that fills, reads or clears it. Not every torch release has
them all. See also :doc:`state`.
"""


TREATMENTS = {
    Policy.REPORT: "Restored and reported",
    Policy.RESTORE: "Restored in silence",
    Policy.RESEED: "Restored in silence",
    Policy.CLEAR: "Emptied before and after",
}


def treatment(row):
    return "Reported; cannot be restored" if row.set is None else TREATMENTS[row.policy]


def sections():
    """By title, the name, the API and the treatment of each piece of state."""
    found = {}
    for title, rows in catalogue.ROWS.items():
        lines = [(re.sub(r" \(\w+\)$", "", row.name), row.api or row.name, treatment(row)) for row in rows]
        found[title] = list(dict.fromkeys(lines))  # one line for the rows of all devices
    found["Registrations"] = [(*pair, "Dropped if in the way") for pair in catalogue.REGISTRATIONS.items()]
    found["Others"] = [
        (name, api, TREATMENTS[Policy.REPORT] if name == models.NAMES else "Reported; cannot be restored")
        for name, api in catalogue.OTHER_NAMES.items()
    ]
    return found


def csv_row(name, api, how):
    """Format one row of a table. CSV allows a line break only inside quotes."""
    api_cell = "The same" if api == name else f"``{api}``"
    row = f"   ``{name}``, {api_cell}, {how}"
    if len(row) <= MAX_WIDTH:
        return row
    return f'   ``{name}``, "\n   {api_cell}", {how}'


def page():
    parts = [HEADER]
    for title, lines in sections().items():
        parts.append(f"{title}\n{'-' * len(title)}\n")
        table = ['.. csv-table::\n   :header: "Name", "API", "Treatment"\n   :class: state-names\n']
        for name, api, how in lines:
            table.append(csv_row(name, api, how))
        parts.append("\n".join(table) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
