import os
import subprocess
import sys
import time


def timed(*args, cwd=None, status=0, **env):
    """Run Python, and return the seconds that it took and what it printed."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *args], cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"{args} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start, done.stdout
