"""Compare the detail and contrast of frames, so that dark and defocused sources are rejected.

Consecutive frames are compared on the same part of the scene, and the ratios are accumulated.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import GridField, Image
from cleanplate.engine.image.window import crop_or_pad
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.results import Fidelity, MotionLayer, SourceKind


@dataclass(frozen=True)
class FidelityParameters:
    """Losses and gains are in stops (log2) of amplitude."""

    noise_floor: float = 0.5  # tone-mapped; added to each amplitude
    min_cells: int = 16  # that both frames show
    min_significance: float = 3.0  # standard errors, of the gain between two frames
    max_detail_loss: float = 1.0  # beyond it, a source is used only where no better one is visible
    max_contrast_loss: float = 2.5  # beyond it, a source is not used
    min_detail_gain: float = 0.5  # for which a more distant source is retained
    min_focus_gain: float = 0.7  # of detail relative to contrast, at which a source is defocused


PARAMETERS = FidelityParameters()


def measure_fidelity(
    grey: GreyFrames, background: MotionLayer, context: ExecutionContext
) -> dict[int, Fidelity]:
    """Return the fidelity of each frame around the hole, relative to the first frame."""
    space = grey.space

    def compare_pair(frame: int) -> Image:
        positions = background.compute_warp(frame, frame + 1).positions
        grid = space.get_grid(frame + 1)
        # The nearest node, because interpolation would bias the median.
        origin = grid.nodes[0, 0]
        positions = np.rint((positions - origin) / grid.cell_size) * grid.cell_size + origin
        second = grid.sample_field(_measure_amplitudes(grey, frame + 1), positions, np.nan)
        pair = np.stack([_measure_amplitudes(grey, frame), second]).reshape(2, -1, 2)
        return np.array([_estimate_gain(*pair[..., index]) for index in range(2)])

    steps = context.map_parallel("Comparing frames", compare_pair, space.frames[:-1])
    totals = np.cumsum([np.zeros(2), *steps], axis=0).tolist()
    return {frame: Fidelity(*total) for frame, total in zip(space.frames, totals, strict=True)}


def is_degraded(
    fidelity: Mapping[int, Fidelity], target: int, source: int, kind: SourceKind
) -> bool:
    """Return whether frame `source` has much less detail than frame `target`."""
    loss = fidelity[target].detail - fidelity[source].detail
    return kind == SourceKind.PLATE and loss > PARAMETERS.max_detail_loss


def is_unusable(
    fidelity: Mapping[int, Fidelity], target: int, source: int, kind: SourceKind
) -> bool:
    """Return whether matching the contrast of `source` to `target` would mainly amplify noise."""
    loss = fidelity[target].contrast - fidelity[source].contrast
    return kind == SourceKind.PLATE and loss > PARAMETERS.max_contrast_loss


def is_sharper(fidelity: Mapping[int, Fidelity], target: int, source: int) -> bool:
    """Return whether frame `source` is in clearly better focus than frame `target`."""
    detail_gain, contrast_gain = np.subtract(fidelity[source], fidelity[target])
    return bool(detail_gain - contrast_gain > PARAMETERS.min_focus_gain)


def _estimate_gain(before: Image, after: Image) -> float:
    """Return the median gain, in stops, of the amplitudes that are above their mean."""
    totals = before + after
    if np.count_nonzero(valid := np.isfinite(totals)) < PARAMETERS.min_cells:
        return 0
    strong, floor = totals >= totals[valid].mean() * 0.999, PARAMETERS.noise_floor
    gains = np.sort(np.log2((after[strong] + floor) / (before[strong] + floor)))
    low, median, high = gains[np.arange(1, 4) * len(gains) // 4].tolist()
    # Insignificant gains are dropped, or they would accumulate as a random walk.
    uncertainty = PARAMETERS.min_significance * (high - low) / np.sqrt(len(gains))
    return float(median * (abs(median) > uncertainty))


def _measure_amplitudes(grey: GreyFrames, frame: int) -> GridField:
    """Return (rows, columns, 2) on the frame's grid: fine and coarse amplitude; NaN if masked."""
    space, grid = grey.space, grey.space.get_grid(frame)
    rows = space.convert_to_working(space.canvas_grid.window._replace(y=grid.window.y))
    window = space.convert_to_working(grid.window)
    rows = rows._replace(height=window.height) & space.convert_to_working(space.canvas_grid.window)
    image = crop_or_pad(grey.images.read_rows(frame, rows.y, rows.height), rows, window, np.nan)
    half = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    fine = cv2.resize(np.abs(cv2.Laplacian(half, -1)), grid.size, interpolation=cv2.INTER_AREA)
    means = cv2.resize(half, grid.size, interpolation=cv2.INTER_AREA)
    x_step = np.abs(means - np.roll(means, 4, axis=1))
    y_step = np.abs(means - np.roll(means, 4, axis=0))
    x_step[:, :4] = y_step[:4] = np.nan
    return cv2.merge([fine, x_step + y_step])
