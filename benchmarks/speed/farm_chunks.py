"""Compare the CPU time of one run with that of a solve step and eight render chunks.

python -m benchmarks.speed.farm_chunks remove PLATE --matte MATTE [any other option but -o]

Each process starts with an empty cache, and both ways must write identical files.
"""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.measure import print_row, run_with_empty_cache
from cleanplate.plugin.media.names import find_frame_files, format_frame_list

CHUNK_COUNT = 8
CLEANPLATE = shutil.which("cleanplate", path=sysconfig.get_path("scripts"))


def measure_cpu_seconds(*arguments):
    """Return the CPU time of `cleanplate` with `arguments`."""
    start = sum(os.times()[2:4])
    run_with_empty_cache([CLEANPLATE, *arguments])
    return sum(os.times()[2:4]) - start


def main():
    with tempfile.TemporaryDirectory() as name:
        directory, arguments = Path(name), sys.argv[1:]
        single_seconds = measure_cpu_seconds(*arguments, "-o", directory / "single")
        job_path = directory / "job.json"
        measure_cpu_seconds(
            *arguments,
            "-o",
            directory / "chunks",
            "--solve",
            directory / "solve",
            "--save-job",
            job_path,
        )
        solve_seconds = measure_cpu_seconds("run", job_path, "--step=solve")
        files = find_frame_files(directory / "single")
        render_seconds = sum(
            measure_cpu_seconds(
                "run", job_path, "--step=render", f"--frames={format_frame_list(chunk.tolist())}"
            )
            for chunk in reversed(np.array_split(list(files), CHUNK_COUNT))
        )
        for path in files.values():
            if path.read_bytes() != (directory / "chunks" / path.name).read_bytes():
                sys.exit(f"{path.name} differs")
    times = {"one_run": single_seconds, "solve": solve_seconds, "chunks": render_seconds}
    print_row(f"{len(files)} frames", times, ".1f")
    print(f"ratio {(solve_seconds + render_seconds) / single_seconds:.2f}")


if __name__ == "__main__":
    main()
