"""Remove's baseline: standard flow-guided video inpainting, built from OpenCV routines.

python -m benchmarks.common.baseline SHOT_DIRECTORY OUTPUT_DIRECTORY

It computes full-frame DIS flow in both directions, completes it smoothly, copies each pixel from
the nearest frame in which it is visible, and applies Telea's method to the remainder. It holds the
shot in memory.
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common.footage import list_frame_files, read_image, read_matte, write_image


def remove_object(frames: list[np.ndarray], holes: list[np.ndarray]) -> list[np.ndarray]:
    """Return `frames` (float32 RGB) with their `holes` (uint8, 1 inside) filled."""
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    grey = [(frame.mean(2).clip(0, 1) * 255).astype(np.uint8) for frame in frames]
    margin = np.ones((max(17, frames[0].shape[1] // 50),) * 2, np.uint8)
    flows = {}
    for target in range(len(frames)):
        for source in (target - 1, target + 1):
            if 0 <= source < len(frames):
                near_hole = cv2.dilate(holes[target] | holes[source], margin) > 0
                flows[target, source] = complete_flow(
                    dis.calc(grey[target], grey[source], None), ~near_hole
                )
    return [_fill_frame(target, frames, holes, flows) for target in range(len(frames))]


def complete_flow(flow: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return `flow` (height, width, 2), interpolated by push-pull where `known` is false."""
    if known.all() or not known.any():
        return flow
    weight = cv2.pyrDown(known.astype(np.float32))
    coarse = cv2.pyrDown(flow * known[..., None]) / np.maximum(weight, 1e-6)[..., None]
    coarse = complete_flow(coarse, weight > min(0.2, weight.max() / 2))
    return np.where(known[..., None], flow, cv2.pyrUp(coarse, dstsize=known.shape[::-1]))


def _sample_image(image: np.ndarray, points: np.ndarray, interpolation: int) -> np.ndarray:
    grid = np.resize(points, (-(-len(points) // 1024), 1024, 2))  # remap takes a 2-D map
    values = cv2.remap(image, grid, None, interpolation, None, cv2.BORDER_REPLICATE)
    return values.reshape(grid.shape[0] * 1024, -1)[: len(points)]


def _fill_frame(
    target: int,
    frames: list[np.ndarray],
    holes: list[np.ndarray],
    flows: dict[tuple[int, int], np.ndarray],
) -> np.ndarray:
    result, missing = frames[target].copy(), holes[target].copy()
    rows, columns = np.nonzero(missing)
    start = np.stack([columns, rows], 1)
    tracks = {step: (start, start.astype(np.float32)) for step in (-1, 1)}
    for distance in range(1, len(frames)):
        for step, (pixels, points) in tracks.items():
            source = target + step * distance
            pending = missing[pixels[:, 1], pixels[:, 0]] > 0
            if not 0 <= source < len(frames) or not pending.any():
                continue
            pixels, points = pixels[pending], points[pending]
            points = points + _sample_image(flows[source - step, source], points, cv2.INTER_LINEAR)
            tracks[step] = pixels, points
            visible = ((points >= 0) & (points <= np.float32(missing.shape[::-1]) - 1)).all(1)
            visible &= _sample_image(holes[source], points, cv2.INTER_NEAREST)[:, 0] == 0
            if visible.any():
                x, y = pixels[visible].T
                result[y, x] = _sample_image(frames[source], points[visible], cv2.INTER_CUBIC)
                missing[y, x] = 0
    if missing.any():
        inpainted = cv2.inpaint(
            (result.clip(0, 1) * 255).astype(np.uint8), missing, 3, cv2.INPAINT_TELEA
        )
        result[missing > 0] = inpainted[missing > 0] / 255
    return result


if __name__ == "__main__":
    shot_directory, output_directory = map(Path, sys.argv[1:])
    plate_paths = list_frame_files(shot_directory / "plate")
    mattes = [
        (read_matte(path) > 0).astype(np.uint8)
        for path in list_frame_files(shot_directory / "matte")
    ]
    for path, frame in zip(
        plate_paths, remove_object([read_image(path) for path in plate_paths], mattes), strict=True
    ):
        write_image(output_directory / path.name, frame)
