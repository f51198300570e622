"""Tracking on hard cases, made by reversing, zooming, cropping and dropping frames of real clips.

    python -m benchmarks.quality.tracking_cases FOOTAGE [CASE ...]

Each case is tracked from the mask of its first frame, and scored as `run.py segment` scores.
"""

import argparse
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.common.footage import FIRST_FRAME, write_image
from benchmarks.common.measure import print_row
from benchmarks.common.scores import score_mattes
from benchmarks.quality.segment_cases import read_uint8_clip, track_mask


class TrackingCase(NamedTuple):
    """The frames `indices` of a clip, magnified up to `final_zoom` and cropped to `columns`."""

    clip_name: str
    indices: range
    final_zoom: float = 1
    columns: slice = slice(None)


CASES = {
    "growth": TrackingCase("car-turn", range(0, 80, 6)),
    "zoom": TrackingCase("car-turn", range(20, 80, 5), final_zoom=3),
    "turn": TrackingCase("dog-agility", range(6, 17)),
    "occlusion": TrackingCase("motorbike", range(0, 39, 3)),
    "entering": TrackingCase("surf", range(52, 13, -3)),
    "edge": TrackingCase("dog-agility", range(3, 19), columns=slice(300, None)),
    "limbs": TrackingCase("breakdance-flare", range(0, 22, 2)),
    "racket": TrackingCase("tennis", range(8, 25)),
    "ropes": TrackingCase("swing", range(0, 45, 3)),
    "lines": TrackingCase("kite-walk", range(0, 27, 3)),
}


def build_case(case: TrackingCase, footage: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the uint8 RGB frames and the bool masks of `case`."""
    clip_frames, labels = read_uint8_clip(footage / case.clip_name)
    frames, masks = [], []
    zooms = np.geomspace(1, case.final_zoom, len(case.indices))
    for index, zoom in zip(case.indices, zooms, strict=True):
        mask = np.float32(labels[index] > 0)
        y, x = np.argwhere(mask).mean(axis=0)
        matrix, size = cv2.getRotationMatrix2D((x, y), 0, zoom), mask.shape[::-1]
        frame = cv2.warpAffine(clip_frames[index], matrix, size, flags=cv2.INTER_CUBIC)
        frames.append(frame[:, case.columns].copy())
        masks.append(cv2.warpAffine(mask, matrix, size)[:, case.columns] > 0.5)
    return frames, masks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("footage", type=Path)
    parser.add_argument("cases", nargs="*", choices=CASES)
    args = parser.parse_args()
    for name in args.cases or CASES:
        frames, masks = build_case(CASES[name], args.footage)
        with tempfile.TemporaryDirectory() as directory:
            os.environ["CLEANPLATE_CACHE"] = str(Path(directory, "cache"))
            output_directory = Path(directory, "mattes")
            for frame, matte in enumerate(track_mask(frames, masks[0]), FIRST_FRAME):
                write_image(output_directory / f"matte.{frame}.png", matte)
            print_row(name, asdict(score_mattes(masks, output_directory)))


if __name__ == "__main__":
    main()
