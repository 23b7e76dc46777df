import re

from tests.helpers import python


def run(folder, *options, status=0, shuffle=False, fork=True, **env):
    order = [] if shuffle else ["-p", "no:randomly"]
    return python("-m", "pytest", "-q", *order, *options, cwd=folder, status=status, fork=fork, **env)


def summary(output):
    """The lines of the leak summary."""
    section = output.partition("= compiler state leaks =")[2].partition("\n")[2]
    return re.split(r"^(?:=|\d+ (?:passed|failed))", section, flags=re.MULTILINE)[0].splitlines()
