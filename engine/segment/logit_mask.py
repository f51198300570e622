"""An object's mask on one frame, as logits at the resolution of the model that predicted it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import cv2
import numpy as np

from cleanplate.engine.image.window import EMPTY_WINDOW, Window
from cleanplate.engine.segment.mask_ops import CERTAIN_LOGIT, Logits, Vector
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.store import Record

MAX_LOGIT = 2 * CERTAIN_LOGIT
MAX_COMMON_GRID_CELLS = 1024  # on each axis
MAX_OVERLAP_GRID_CELLS = 96  # on each axis
PREFILTER_STEP_CELLS = 1.5  # resampling at a longer step averages first, against aliasing


@dataclass(frozen=True)
class LogitMask:
    """A grid of logits that spans `window` of the canvas. The object is absent outside it."""

    window: Window
    logits: Logits  # float16, so that a cached mask equals a computed one

    @staticmethod
    def from_logits(window: Window, logits: Logits) -> "LogitMask":
        """Return a mask of `logits`, clipped to MAX_LOGIT and rounded to float16."""
        return LogitMask(window, np.clip(logits, -MAX_LOGIT, MAX_LOGIT).astype(np.float16))

    @staticmethod
    def from_record(record: Record, prefix: str = "") -> "LogitMask":
        """Return the mask that `to_record` stored under `prefix`."""
        return LogitMask(Window(*record[f"{prefix}window"].tolist()), record[f"{prefix}logits"])

    def to_record(self, prefix: str = "") -> Record:
        """Return the stored arrays, with `prefix` before each key."""
        return {f"{prefix}window": np.array(self.window), f"{prefix}logits": self.logits}

    @cached_property
    def content_hash(self) -> str:
        """A cache key for the window and the logits."""
        return f"{tuple(self.window)}{hash_array(self.logits)}"

    @property
    def cell_size(self) -> tuple[float, float]:
        """The width and height of one logit, in canvas pixels."""
        return self.window.width / self.logits.shape[1], self.window.height / len(self.logits)

    @cached_property
    def box(self) -> Window:
        """The bounding window of the positive logits."""
        return self.compute_bounds(0)

    @property
    def box_centre(self) -> Vector:
        """The centre of `box`, in canvas pixels."""
        x, y, width, height = self.box
        return np.array([x + width / 2, y + height / 2])

    @property
    def is_empty(self) -> bool:
        """Whether no logit is positive."""
        return self.box.is_empty

    @cached_property
    def area(self) -> float:
        """The area of the positive logits, in canvas pixels."""
        return float(np.count_nonzero(self.logits > 0) * np.prod(self.cell_size))

    @cached_property
    def centroid(self) -> Vector:
        """The centroid of a non-empty mask, in canvas pixels."""
        rows, columns = np.nonzero(self.logits > 0)
        cells = np.array([columns.mean(), rows.mean()]) + 0.5
        return np.asarray(self.window[:2] + cells * self.cell_size)

    @cached_property
    def size_to_thickness_ratio(self) -> float:
        """The perimeter, times the geometric mean of the box's sides, over the area.

        It is about 5 for a ball and 50 for a bicycle.
        """
        mask = np.pad(self.logits > 0, 1)
        edges = np.count_nonzero(np.diff(mask, axis=0)), np.count_nonzero(np.diff(mask, axis=1))
        perimeter = float(np.dot(edges, self.cell_size))
        return perimeter * math.sqrt(self.box.width * self.box.height) / max(self.area, 1)

    def translate_mask(self, offset: Vector) -> "LogitMask":
        """Return the mask moved by `offset`, rounded to canvas pixels."""
        x, y = np.rint(offset).astype(int).tolist()
        return LogitMask(self.window.translate_window(x, y), self.logits)

    def subtract_mask(self, other: "LogitMask") -> "LogitMask":
        """Return this mask without the region of `other`, on this mask's grid."""
        if self.is_empty or other.is_empty:
            return self
        other_logits = other.resample_logits(self.window, self.logits.shape)
        return LogitMask.from_logits(self.window, np.minimum(self.logits, -other_logits))

    def compute_bounds(self, threshold: float) -> Window:
        """Return the canvas window that contains every logit above `threshold`."""
        cells = Window.from_mask(self.logits > threshold)
        if cells.is_empty:
            return EMPTY_WINDOW
        width, height = self.cell_size
        x, y = int(cells.x * width), int(cells.y * height)
        right = math.ceil((cells.x + cells.width) * width)
        bottom = math.ceil((cells.y + cells.height) * height)
        return Window(x, y, right - x, bottom - y).translate_window(*self.window[:2]) & self.window

    def resample_logits(self, window: Window, shape: Sequence[int] | None = None) -> Logits:
        """Return float32 logits over `window`, on `shape` (rows, columns; default: its pixels)."""
        rows, columns = shape or window.shape
        if self.window.is_empty or (self.window & window).is_empty:
            return np.full((rows, columns), -CERTAIN_LOGIT, np.float32)
        logits: Logits = self.logits.astype(np.float32)
        if window == self.window and logits.shape == (rows, columns):
            return logits
        step = np.array([window.width / columns, window.height / rows])
        if (step > PREFILTER_STEP_CELLS * np.array(self.cell_size)).any():
            size = np.ceil(np.array(self.window[2:]) / np.maximum(step, self.cell_size)).astype(int)
            logits = cv2.resize(logits, size.tolist(), interpolation=cv2.INTER_AREA)
        cell_size = np.array(self.window[2:]) / logits.shape[::-1]
        start = (np.subtract(window[:2], self.window[:2]) + step / 2) / cell_size - 0.5
        matrix = np.column_stack([np.diag(step / cell_size), start])
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        result = cv2.warpAffine(logits, matrix, (columns, rows), None, flags, cv2.BORDER_REPLICATE)
        for axis, count in enumerate((columns, rows)):
            centres = start[axis] + 0.5 + np.arange(count) * step[axis] / cell_size[axis]
            is_outside = (centres < 0) | (centres > logits.shape[1 - axis])
            np.moveaxis(result, 1 - axis, 0)[is_outside] = -CERTAIN_LOGIT
        return result


EMPTY_MASK = LogitMask.from_logits(EMPTY_WINDOW, np.full((1, 1), -CERTAIN_LOGIT))


def resample_to_common_grid(masks: Sequence[LogitMask]) -> tuple[Window, list[Logits]]:
    """Return the union of the masks' windows, and each mask over it at the finest cell size."""
    defined = [mask for mask in masks if not mask.window.is_empty]
    window = reduce(or_, (mask.window for mask in defined))
    cells = np.array(window[2:]) / np.min([mask.cell_size for mask in defined], axis=0)
    columns, rows = np.clip(np.rint(cells), 1, MAX_COMMON_GRID_CELLS).astype(int).tolist()
    return window, [mask.resample_logits(window, (rows, columns)) for mask in masks]


def merge_masks(masks: Sequence[LogitMask]) -> LogitMask:
    """Return the union of `masks`: the maximum of their logits."""
    masks = [mask for mask in masks if not mask.is_empty]
    if len(masks) < 2:
        return masks[0] if masks else EMPTY_MASK
    window, logits = resample_to_common_grid(masks)
    return LogitMask.from_logits(window, np.max(logits, axis=0))


def estimate_overlap(first: LogitMask, second: LogitMask) -> float:
    """Return the area of the intersection in canvas pixels, sampled on a coarse grid."""
    window = first.box & second.box
    if window.is_empty:
        return 0
    shape = [min(side, MAX_OVERLAP_GRID_CELLS) for side in window.shape]
    both = (first.resample_logits(window, shape) > 0) & (second.resample_logits(window, shape) > 0)
    return float(both.mean()) * window.width * window.height


def estimate_iou(first: LogitMask, second: LogitMask) -> float:
    """Return the intersection over union, from `estimate_overlap`; 1 if both masks are empty."""
    intersection = estimate_overlap(first, second)
    union = first.area + second.area - intersection
    return min(1, intersection / union) if union > 0 else 1
