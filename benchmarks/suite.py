"""The share of a real suite's CPU time that goes to the rows beyond torch's settings, and to the memory check.

Run, in the suite's folder and with this clone on PYTHONPATH: pytest -p benchmarks.suite --compiler-isolate ...

Two whole runs differ by more than that share, so the time is taken inside one.
"""

import collections
import functools
import time

seconds = collections.Counter()
_running = []


def timed(part, function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if _running:
            return function(*args, **kwargs)
        _running.append(part)
        start = time.thread_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[part] += time.thread_time() - start
            _running.pop()

    return wrapper


def pytest_collection_modifyitems():
    from compiler_testing.state import catalogue, scope, set_up
    from compiler_testing.state.leftovers import memory, tasks
    from compiler_testing.state.objects import monkeypatches
    from compiler_testing.state.rows import inductor, kernels

    scope.prepare()
    others = [*inductor.OPERATOR_TABLES, kernels.KERNELS, monkeypatches.ELSEWHERE]
    for row in [*catalogue.ROWS["The interpreter"], *others]:
        row.read, row.glance = timed("rows", row.read), row.glance and timed("rows", row.glance)
    for table in catalogue.ALL_TABLES:
        vars(table).pop("_getters", None), vars(table).pop("_glances", None)
    scope.Scope.watch_models = timed("rows", scope.Scope.watch_models)
    set_up.runs_once = timed("set-up that runs once", set_up.runs_once)
    tasks.note_survivors = timed("threads and processes", tasks.note_survivors)
    memory.Meter.restart = timed("memory", memory.Meter.restart)
    memory.Meter.finish = timed("memory", memory.Meter.finish)


def pytest_terminal_summary(terminalreporter):
    ours, rest = seconds.total(), time.process_time() - seconds.total()
    parts = ", ".join(f"{part} {value:.2f} s" for part, value in seconds.most_common())
    terminalreporter.line(f"Added {ours:.1f} s of CPU time to {rest:.1f} s, or {ours / rest:.1%}: {parts}")
