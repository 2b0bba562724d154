"""Runs a program, and measures its whole process."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Finished(NamedTuple):
    output: bytes
    status: int
    started: float  # By the system's clock, which files and other processes share.
    seconds: float
    peak_bytes: int


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> Finished:
    # A child's peak memory starts at its parent's, so a new and small process is the parent.
    helper = [sys.executable, __file__, *command]
    done = subprocess.run(helper, stdout=subprocess.PIPE, env=environment, check=True)
    output, _, figures = done.stdout.rpartition(b"\0")
    return Finished(output, *json.loads(figures))


if __name__ == "__main__":
    started = time.time()
    status = subprocess.run(sys.argv[1:], check=False).returncode
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print("\0" + json.dumps([status, started, time.time() - started, peak]))
