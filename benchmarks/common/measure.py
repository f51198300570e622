"""Measure calls and cold processes, and print rows of figures."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
Command = Sequence[str | Path]
Row = dict[str, float]

# A child's peak memory starts at its parent's, so a minimal process launches the command.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6)
"""


def build_module_command(module: str, *arguments: str | Path) -> Command:
    """Return the command that runs `module`, such as "common.floor", of this package."""
    return [sys.executable, "-m", f"benchmarks.{module}", *arguments]


def run_with_empty_cache(command: Command) -> str:
    """Run `command` with a new solve cache and return its standard output. Exit if it fails."""
    search_path = filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY_ROOT)])
    with tempfile.TemporaryDirectory() as cache:
        variables = {"CLEANPLATE_CACHE": cache, "PYTHONPATH": os.pathsep.join(search_path)}
        process = subprocess.run(
            command, stdout=subprocess.PIPE, env=os.environ | variables, text=True, check=False
        )
    if process.returncode:
        raise SystemExit(f"failed: {shlex.join(str(x) for x in command if x != LAUNCHER_SCRIPT)}")
    return process.stdout


def measure_process(command: Command, output_directory: Path) -> Row:
    """Empty `output_directory`, run `command` cold, and return its `seconds` and `peak_gb`."""
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    seconds, peak_gb = run_with_empty_cache(
        [sys.executable, "-c", LAUNCHER_SCRIPT, *command]
    ).split()
    return {"seconds": float(seconds), "peak_gb": float(peak_gb)}


def time_call(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Return the wall time of one call, in seconds."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def print_row(label: str, row: Row, number_format: str = ".2f") -> None:
    """Print `row` on one line, and its keys that start with base_ on a second."""
    for line_label, is_baseline in (label, False), ("  baseline", True):
        cells = [
            f"{key.removeprefix('base_')}={value:{number_format}}"
            for key, value in row.items()
            if key.startswith("base_") == is_baseline
        ]
        if cells:
            print(f"{line_label:19} {'  '.join(cells)}", flush=True)
