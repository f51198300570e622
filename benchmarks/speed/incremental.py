"""Time one frame after an edit, against a cold run of the whole shot.

python -m benchmarks.speed.incremental FOOTAGE [--frames 200] [--cases matte feather stroke]

The shot is a clip played forwards and backwards. For Remove, an ellipse crosses it; `--speed` is
the ellipse's, in pixels a frame. Segment tracks the clip's own object. Each edited frame is also
compared with the same frame from an empty cache.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.footage import FIRST_FRAME, read_clip, write_image
from benchmarks.common.measure import print_row

CLEANPLATE = shutil.which("cleanplate", path=sysconfig.get_path("scripts"))
CASES = "matte", "feather", "stroke"


def reflect_index(index, count):
    """Return `index` in a sequence of `count` that is played forwards and backwards."""
    return count - 1 - abs(index % (2 * count - 2) - (count - 1))


def write_shot(directory, clip, frame_count, speed):
    """Write truth/, plate/, matte/ and key.png. Return the clip's label on the middle frame."""
    frames, labels = read_clip(clip)
    height, width = labels[0].shape
    for index in range(frame_count):
        matte, truth = (
            np.zeros((height, width), np.float32),
            frames[reflect_index(index, len(frames))],
        )
        x = width // 16 + reflect_index(round(speed * index), width // 4)
        cv2.ellipse(matte, (x, height // 2), (width // 20, height // 4), 0, 0, 360, 1, -1)
        plate = np.where(matte[..., None] > 0, np.float32([0.1, 0.8, 0.2]), truth)
        for name, image in ("truth", truth), ("plate", plate), ("matte", matte):
            write_image(directory / name / f"f.{FIRST_FRAME + index}.png", image)
    write_image(directory / "key.png", labels[0] > 0)
    return labels[reflect_index(frame_count // 2, len(frames))] > 0


def run_job(directory, cache_name, arguments):
    """Run `cleanplate` into out/, and return its wall and CPU seconds."""
    environment = os.environ | {"CLEANPLATE_CACHE": str(directory / cache_name)}
    command = [CLEANPLATE, *arguments, "-o", "out/f.####.png", "--overwrite", "--progress=none"]
    start, start_cpu = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True)
    return np.array([time.perf_counter() - start, sum(os.times()[2:4]) - start_cpu])


def measure_edit(directory, label, arguments, frame, cold_seconds):
    """Print the cost of `frame` with the cache of the earlier runs, and check its bits."""
    arguments, path = [*arguments, f"--frames={frame}"], directory / f"out/f.{frame}.png"
    seconds, content = run_job(directory, "cache", arguments), path.read_bytes()
    first_seconds = run_job(directory, f"cache-{label}", arguments)
    if path.read_bytes() != content:
        sys.exit(f"{label}: frame {frame} differs from a cold solve's")
    ratio, cpu_ratio = seconds / cold_seconds
    row = {"seconds": seconds[0], "ratio": ratio, "cpu_ratio": cpu_ratio}
    print_row(label, row | {"uncached_seconds": first_seconds[0]})


def measure_cold_run(directory, label, arguments):
    """Print and return the wall and CPU seconds of a whole run."""
    seconds = run_job(directory, "cache", arguments)
    print_row(label, {"seconds": seconds[0], "cpu_seconds": seconds[1]})
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("--clip", default="hike")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--speed", type=float, default=8)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    frame = FIRST_FRAME + args.frames // 2
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        label = write_shot(directory, args.footage / args.clip, args.frames, args.speed)
        remove = ["remove", "plate", "--matte", "matte"]
        if {"matte", "feather"} & set(args.cases):
            cold_seconds = measure_cold_run(directory, "remove, cold", remove)
        if "feather" in args.cases:
            measure_edit(directory, "feather", [*remove, "--feather=3"], frame, cold_seconds)
        if "matte" in args.cases:
            path = str(directory / f"matte/f.{frame}.png")
            cv2.imwrite(path, cv2.dilate(cv2.imread(path, cv2.IMREAD_UNCHANGED), np.ones((9, 9))))
            measure_edit(directory, "matte", remove, frame, cold_seconds)
        if "stroke" in args.cases:
            segment = ["segment", "truth", f"--key={FIRST_FRAME}=key.png"]
            cold_seconds = measure_cold_run(directory, "segment, cold", segment)
            x, y = cv2.minMaxLoc(cv2.distanceTransform(np.uint8(label), cv2.DIST_L2, 3))[3]
            stroke = {"object": "object", "frame": frame, "kind": "add", "points": [[x, y]]}
            (directory / "strokes.json").write_text(json.dumps({"version": 1, "strokes": [stroke]}))
            arguments = [*segment, "--strokes=strokes.json"]
            measure_edit(directory, "stroke", arguments, frame, cold_seconds)


if __name__ == "__main__":
    main()
