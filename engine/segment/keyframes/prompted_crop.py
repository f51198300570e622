"""Prompt SAM 2 on one crop of one frame. Positions and masks are in cells of its logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CELL_SIDE_PIXELS, Crop, CropSampler
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import Logits, compute_coverage
from cleanplate.engine.segment.polylines import compute_length, rasterise_stroke, resample_polyline
from cleanplate.engine.segment.prompts import Point, Stroke
from cleanplate.onnx_models.sam2 import model as sam2
from cleanplate.onnx_models.sam2.model import FOREGROUND_LABEL, Click, Sam2

MIN_CLICK_SPACING_CELLS = 4
HISTOGRAM_BIN_COUNT = 6  # for each channel


@dataclass(frozen=True)
class Candidate:
    """One of the masks that SAM 2 predicts for a prompt."""

    logits: Logits
    predicted_iou: float

    @cached_property
    def mask(self) -> Mask:
        """The cells with positive logits."""
        return self.logits > 0

    @cached_property
    def area(self) -> int:
        """The number of cells in `mask`."""
        return int(np.count_nonzero(self.mask))

    @property
    def mask_score(self) -> float:
        """The mean of the predicted IoU and the stability under a threshold change of 1 logit."""
        return (self.predicted_iou + compute_coverage(self.logits > 1, self.logits > -1)) / 2


class PromptedCrop:
    """A crop that is encoded once and decoded for any number of prompts."""

    def __init__(self, model: Sam2, sampler: CropSampler, frame: int, crop: Crop) -> None:
        self._model, self.window, self._crop = model, crop.window, crop
        self.image, self.zoom = sampler.read_image(frame, crop), crop.zoom
        self._features = model.encode_image(self.image)
        self.shape = crop.shape[0] // CELL_SIDE_PIXELS, crop.shape[1] // CELL_SIDE_PIXELS

    def predict_masks(
        self, clicks: Sequence[Click], mask_prompt: Logits | None = None
    ) -> list[Candidate]:
        """Return SAM 2's four candidates for `clicks` and an optional `mask_prompt`."""
        return predict_candidates(self._model, self._features, clicks, mask_prompt)

    def create_mask(self, logits: Logits) -> LogitMask:
        """Return `logits` positioned on the canvas."""
        return LogitMask.from_logits(self.window, logits)

    def resample_mask(self, mask: LogitMask) -> Logits:
        """Return the logits of `mask` on this crop's cells."""
        return mask.resample_logits(self.window, self.shape)

    def map_to_cells(self, points: Sequence[Point] | Points) -> Points:
        """Return `points` (count, 2) converted from canvas pixels to cells."""
        return np.asarray((self._crop.map_points(points) + 0.5) / CELL_SIDE_PIXELS - 0.5)

    def sample_clicks(self, strokes: Sequence[Stroke], max_count: int, label: int) -> list[Click]:
        """Return up to `max_count` clicks for each stroke, spaced along its part in the crop."""
        clicks = []
        for stroke in strokes:
            line = stroke.points if len(stroke.points) > 4 else resample_polyline(stroke.points, 64)
            cells = self.map_to_cells(line)
            cells = cells[((cells > -1) & (cells < self.shape[::-1])).all(axis=1)]
            capacity = 1 + int(compute_length(cells) / MIN_CLICK_SPACING_CELLS)
            count = min(max_count, capacity, len(cells))
            indices = ((np.arange(count) + 0.5) * len(cells) / max(count, 1)).astype(int)
            clicks += [(x, y, label) for x, y in cells[indices].tolist()]
        return clicks

    def rasterise_stroke(self, stroke: Stroke) -> Mask:
        """Return the cells under the brush of `stroke`, or inside it if it is an outline."""
        return rasterise_stroke(stroke, self.window, self.shape)


def predict_candidates(
    model: Sam2,
    features: sam2.ImageFeatures,
    clicks: Sequence[Click],
    mask_prompt: Logits | None = None,
) -> list[Candidate]:
    """Return the four candidates for `clicks`, in cells, on the image that has `features`."""
    side = CELL_SIDE_PIXELS
    clicks = [((x + 0.5) * side - 0.5, (y + 0.5) * side - 0.5, label) for x, y, label in clicks]
    prediction = model.decode_masks(features, None, clicks, mask_prompt)
    return list(map(Candidate, prediction.logits, prediction.predicted_ious.tolist()))


def compute_border_coverage(mask: Mask) -> float:
    """Return the fraction of its array's border that `mask` covers. It is high for a background."""
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def compare_colours(image: Image, first: Mask, second: Mask, second_gain: float = 1) -> float:
    """Return the intersection, from 0 to 1, of the colour histograms of two non-empty masks.

    The masks are on the cells of the uint8 `image`. The second histogram is multiplied by
    `second_gain`, so that a region of many colours can contain all those of `first`.
    """
    cells = cv2.resize(image, first.shape[::-1], interpolation=cv2.INTER_AREA)
    histograms = [
        np.histogramdd(cells[mask], HISTOGRAM_BIN_COUNT, [(0, 256)] * 3)[0] / mask.sum()
        for mask in (first, second)
    ]
    return float(np.minimum(histograms[0], second_gain * histograms[1]).sum())


def create_box_clicks(box: Window, inset: float = 0) -> list[Click]:
    """Return the two corner clicks of `box`, moved in by `inset` cells or a quarter of a side."""
    x, y = min(inset, box.width / 4), min(inset, box.height / 4)
    left, top = box.x - 0.5, box.y - 0.5
    right, bottom = left + box.width - x, top + box.height - y
    return [(left + x, top + y, sam2.TOP_LEFT_LABEL), (right, bottom, sam2.BOTTOM_RIGHT_LABEL)]


def create_interior_clicks(mask: Mask, count: int, label: int = FOREGROUND_LABEL) -> list[Click]:
    """Return up to `count` clicks in `mask`, far from its boundary and from each other."""
    depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1].copy()
    spacing = np.sqrt(np.count_nonzero(mask) / count)
    clicks: list[Click] = []
    while len(clicks) < count and depth.max() > 0:
        y, x = map(int, np.unravel_index(depth.argmax(), depth.shape))
        clicks.append((x, y, label))
        cv2.circle(depth, (x, y), int(max(spacing, depth[y, x])), [0], cv2.FILLED)
    return clicks
