"""Removals with a known background that run.py lacks: a clean plate, --shadow and long shots.

python -m benchmarks.quality.remove_cases --footage DIRECTORY [clean shadow pan length]

Each case pans over stills of one clip, adds grain, and runs the command line.
"""

import argparse
import tempfile
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.footage import FIRST_FRAME, get_sequence_pattern, read_clip, write_image
from benchmarks.common.measure import measure_process, print_row
from benchmarks.common.scores import score_removal

WIDTH, HEIGHT = 854, 480


def build_pan_shot(directory, stills, frame_count, pan_speed, occluder_speed, shadow=False):
    """Write a pan over `stills` with a moving ellipse. Speeds are in px/frame."""
    strip = np.hstack(
        [stills[i % len(stills)] for i in range(int(frame_count * pan_speed / WIDTH) + 2)]
    )
    rng = np.random.default_rng(0)
    y, x = np.indices((HEIGHT, WIDTH))
    for index in range(frame_count):
        transform = np.float32([[1, 0, pan_speed * index], [0, 0.96, 8 + 5 * np.sin(index / 7)]])
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        ground_truth = cv2.warpAffine(strip, transform, (WIDTH, HEIGHT), flags=flags)
        centre = 400 + occluder_speed * (index - frame_count / 2)
        matte = np.hypot((x - centre) / 40, (y - 220) / 90) < 1
        shadow_mask = np.hypot((x - centre - 45) / 55, (y - 320) / 22) < shadow
        plate = (
            ground_truth
            * (1 - 0.45 * cv2.GaussianBlur(shadow_mask.astype("f"), (0, 0), 4))[..., None]
        )
        plate[matte] = 0.1, 0.8, 0.2
        grain = rng.normal(0, 0.008, ground_truth.shape)
        images = {"truth": ground_truth + grain, "plate": plate + grain, "matte": matte}
        for name, image in (images | {"scored": matte | shadow_mask}).items():
            write_image(directory / name / f"{name}.{FIRST_FRAME + index}.png", image)
    return directory


def measure_removal(shot_directory, *options):
    """Run Remove with the shot's matte, and return its time and memory."""
    output = shot_directory / "result" / "result.####.png"
    command = ["cleanplate", "remove", get_sequence_pattern(shot_directory / "plate"), "-o", output]
    return measure_process(
        [*command, "--matte", get_sequence_pattern(shot_directory / "matte"), *options],
        output.parent,
    )


def evaluate_removal(shot_directory, *options):
    """Run Remove, and return its scores, time and memory."""
    cost = measure_removal(shot_directory, *options)
    return asdict(score_removal(shot_directory, shot_directory / "result")) | cost


def run_clean_plate_case(directory, stills):
    """Score an occluder that is static in the scene, with and without one clean plate."""
    shot_directory, frame = build_pan_shot(directory, stills, 32, 1.3, -1.3), FIRST_FRAME + 8
    print_row("no clean plate", evaluate_removal(shot_directory))
    print_row(
        "clean plate",
        evaluate_removal(
            shot_directory, "--clean", f"{frame}={shot_directory}/truth/truth.{frame}.png"
        ),
    )


def run_shadow_case(directory, stills):
    """Score an occluder whose matte omits its shadow, with and without --shadow."""
    shot_directory = build_pan_shot(directory, stills, 32, 1.3, 14, shadow=True)
    print_row("shadow 0", evaluate_removal(shot_directory))
    print_row("shadow 110", evaluate_removal(shot_directory, "--shadow", "110"))


def run_pan_case(directory, stills):
    """Score a long, fast pan."""
    print_row("180-frame pan", evaluate_removal(build_pan_shot(directory, stills, 180, 11.3, 0)))


def run_length_case(directory, stills):
    """Compare the time and memory of 48 and 480 frames."""
    short, long = (
        measure_removal(build_pan_shot(directory / str(n), stills, n, 4.3, 0)) for n in (48, 480)
    )
    print_row("48 frames", short)
    print_row("480 frames", long)
    print_row("ratio", {key: long[key] / short[key] for key in short})


def main():
    cases = {
        "clean": run_clean_plate_case,
        "shadow": run_shadow_case,
        "pan": run_pan_case,
        "length": run_length_case,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=", ".join(cases))
    parser.add_argument("--footage", type=Path, required=True)
    parser.add_argument("--clip", default="soccerball")
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir()) / "remove-cases")
    args = parser.parse_args()
    stills = read_clip(args.footage / args.clip)[0][::12]
    for name in args.cases or cases:
        cases[name](args.work / name, [cv2.resize(still, (WIDTH, HEIGHT)) for still in stills])


if __name__ == "__main__":
    main()
