"""Shapes that are carried along instead of tracked, for a wake or dust that is no object.

A `follow` shape moves and scales with its object. A `pin` shape stays on the background.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from cleanplate.engine.effects.ground import estimate_ground_motion
from cleanplate.engine.image.arrays import Points
from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask, merge_masks
from cleanplate.engine.segment.mask_ops import convert_to_logits
from cleanplate.engine.segment.polylines import compute_stroke_bounds, rasterise_stroke
from cleanplate.engine.segment.prompts import Stroke


@dataclass(frozen=True)
class CarryParameters:
    motion_side_pixels: int = 854  # the longer side of the images in which a pin is followed
    mask_side_cells: int = 384  # at most, of a shape's mask
    size_radius_frames: int = 6  # an object's size is the median over this many on each side
    max_zoom: float = 4  # of a follow shape, in either direction


PARAMETERS = CarryParameters()


class CarriedShapes:
    """The `follow` and `pin` strokes of one object, on every frame of `subshot`.

    Between two frames that have shapes of one kind, both apply; beyond them, the nearest frame's.
    """

    def __init__(
        self,
        inputs: SegmentInputs,
        subshot: range,
        track: DetectionStore,
        strokes: Sequence[Stroke],
    ) -> None:
        self._inputs, self._subshot, self._track = inputs, subshot, track
        self._shapes: dict[int, list[Stroke]] = {frame: [] for frame in subshot}
        strokes = [stroke for stroke in strokes if stroke.frame in subshot]
        for stroke in strokes:
            keyframes = {each.frame for each in strokes if each.kind == stroke.kind}
            start = max((n + 1 for n in keyframes if n < stroke.frame), default=subshot.start)
            stop = min((n for n in keyframes if n > stroke.frame), default=subshot.stop)
            carry = self._follow_object if stroke.kind == "follow" else self._follow_background
            for frames in range(stroke.frame, stop), range(stroke.frame, start - 1, -1):
                for frame, points in carry(stroke, frames):
                    self._shapes[frame].append(_replace_points(stroke, points))

    def add_masks(self, frame: int, effects: Mapping[str, LogitMask]) -> dict[str, LogitMask]:
        """Return an object's `effects` on `frame`, each with the shapes that are drawn on it."""
        merged = dict(effects)
        for shape in dict.fromkeys(self._shapes[frame]):
            window = (
                compute_stroke_bounds([shape]).expand_window(2) & self._inputs.sampler.shot.canvas
            )
            if not window.is_empty:
                step = -(-max(window[2:]) // PARAMETERS.mask_side_cells)
                cells = rasterise_stroke(shape, window, [-(-side // step) for side in window.shape])
                mask, name = LogitMask.from_logits(window, convert_to_logits(cells)), shape.effect
                name = name or "remainder"
                merged[name] = merge_masks([merged.get(name, EMPTY_MASK), mask])
        return merged

    def _follow_object(self, stroke: Stroke, frames: range) -> Iterator[tuple[int, Points]]:
        """Yield the shape on those of `frames` that have the object."""
        present = [frame for frame, size in self._sizes.items() if size]
        if not present:
            return
        anchor = min(present, key=lambda frame: abs(frame - stroke.frame))
        offsets = np.add(stroke.points, 0.5) - self._track[anchor].object_mask.centroid
        for frame in filter(self._sizes.get, frames):
            limit = PARAMETERS.max_zoom
            zoom = np.clip(self._sizes[frame] / self._sizes[anchor], 1 / limit, limit)
            yield frame, self._track[frame].object_mask.centroid + zoom * offsets - 0.5

    @cached_property
    def _sizes(self) -> dict[int, float]:
        """The smoothed square root of the object's area by frame, or 0 where it is absent."""
        areas = np.array([self._track[frame].object_mask.area for frame in self._subshot])
        radius, sizes = PARAMETERS.size_radius_frames, {}
        for index, frame in enumerate(self._subshot):
            nearby = areas[max(index - radius, 0) : index + radius + 1]
            sizes[frame] = float(np.median(nearby[nearby > 0]) ** 0.5) if areas[index] else 0
        return sizes

    def _follow_background(self, stroke: Stroke, frames: range) -> Iterator[tuple[int, Points]]:
        """Yield the shape on `frames`, moved by the homography of the background around it."""
        shot, view = self._inputs.sampler.shot, self._inputs.sampler.view
        zoom = min(PARAMETERS.motion_side_pixels / max(shot.canvas[2:]), 1)
        shape = [max(1, round(side * zoom)) for side in shot.canvas.shape]
        scale = np.divide(shape[::-1], shot.canvas[2:])
        points, previous = np.array(stroke.points, float), None
        for frame in self._inputs.context.iterate_steps("Carrying a shape", frames):
            image = view.convert_to_srgb(shot.plate.read_window(frame, shot.canvas), shape)
            grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            if previous is not None:
                # What the shape covers may move by itself, so it is left out of the fit.
                mask = rasterise_stroke(_replace_points(stroke, points), shot.canvas, shape)
                matrix = estimate_ground_motion(previous, grey, mask)
                moved = cv2.perspectiveTransform(((points + 0.5) * scale - 0.5)[None], matrix)[0]
                points = (moved + 0.5) / scale - 0.5
            previous = grey
            yield frame, points


def _replace_points(stroke: Stroke, points: Points) -> Stroke:
    limited = np.nan_to_num(points).clip(-1e6, 1e6)  # a shape far out of view can diverge
    return replace(stroke, points=tuple(map(tuple, limited.tolist())))
