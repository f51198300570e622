"""Measure, resample, smooth and rasterise polylines and strokes."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.mask_ops import fill_holes
from cleanplate.engine.segment.prompts import CLOSED_STROKE_KINDS, Point, Stroke

SUBPIXEL_BITS = 4


def compute_length(points: Sequence[Point] | Points) -> float:
    """Return the arc length of the polyline through `points` (count, 2)."""
    return float(np.linalg.norm(np.diff(points, axis=0), axis=1).sum())


def resample_polyline(points: Sequence[Point] | Points, count: int) -> Points:
    """Return `count` points at equal arc lengths. Columns after x and y are interpolated too."""
    line = np.asarray(points, float)
    lengths = np.concatenate([[0], np.linalg.norm(np.diff(line[:, :2], axis=0), axis=1).cumsum()])
    targets = np.linspace(0, lengths[-1], count)
    return np.column_stack([np.interp(targets, lengths, column) for column in line.T])


def compute_normals(line: Points) -> Points:
    """Return the unit normal at each point of `line` (count, 2)."""
    tangents = np.gradient(line, axis=0)
    tangents /= np.linalg.norm(tangents, axis=1, keepdims=True) + 1e-9
    return np.asarray(tangents[:, ::-1] * (-1, 1))


def smooth_samples(values: NDArray[Any], weights: NDArray[Any], smoothness: float) -> NDArray[Any]:
    """Return `values` (count, ...) after Whittaker smoothing, with data `weights` (count,).

    `smoothness` weights the squared third differences, so a parabola is not penalised.
    """
    differences = np.diff(np.eye(len(values)), 3, axis=0)
    system = np.diag(weights) + smoothness * differences.T @ differences
    return np.linalg.solve(system, (weights * values.T).T)


def compute_stroke_bounds(strokes: Sequence[Stroke]) -> Window:
    """Return the canvas window that contains `strokes`, expanded by their largest radius."""
    points = np.concatenate([stroke.points for stroke in strokes])
    box = Window(*cv2.boundingRect(np.rint(points).astype(np.int32)))
    return box.expand_window(int(max(stroke.radius for stroke in strokes)))


def rasterise_stroke(stroke: Stroke, window: Window, shape: Sequence[int]) -> Mask:
    """Return a boolean mask of `shape` over `window`: an outline filled, other strokes brushed."""
    zoom = np.divide((shape[1], shape[0]), window[2:])
    points = (np.subtract(stroke.points, window[:2]) + 0.5) * zoom - 0.5
    vertices = np.rint(points * 2**SUBPIXEL_BITS).astype(np.int32)
    mask = np.zeros(shape, np.uint8)
    if stroke.kind in CLOSED_STROKE_KINDS:
        # The even-odd rule leaves holes where an outline overlaps itself.
        return fill_holes(cv2.fillPoly(mask, [vertices], [1], shift=SUBPIXEL_BITS) > 0)
    thickness = int(np.clip(2 * stroke.radius * zoom[1], 1, 2 * max(shape)))
    cv2.polylines(mask, [vertices.repeat(2, axis=0)], False, [1], thickness, shift=SUBPIXEL_BITS)
    return mask > 0
