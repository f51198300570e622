"""The effects of tracked objects: detected, then corrected by the artist's strokes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cleanplate.engine.effects.detector import EffectDetector
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask, merge_masks
from cleanplate.engine.segment.mask_ops import convert_to_logits
from cleanplate.engine.segment.matting.edges import STORED_EFFECT_NAMES
from cleanplate.engine.segment.polylines import rasterise_stroke
from cleanplate.engine.segment.prompts import EFFECT_NAMES, Prompts, Stroke
from cleanplate.engine.segment.trackers.object_track import ObjectTrack


class _Erasure(NamedTuple):
    """What a subtract stroke takes from one effect, on the stroke's frame."""

    effect_name: str
    frame: int
    region: LogitMask
    is_exact: bool  # a brush erases what it paints, and a hint the regions that it touches


@dataclass(frozen=True)
class _TrackedMasks:
    """Implements ObjectMasks."""

    detections: DetectionStore
    canvas: Window

    def get_box(self, frame: int) -> Window:
        return self.detections[frame].object_mask.box

    def sample_mask(self, frame: int, shape: Sequence[int]) -> Mask:
        return self.detections[frame].object_mask.resample_logits(self.canvas, shape) > 0


class EffectTrack:
    """The effects of the object `name` in `subshot`."""

    def __init__(
        self,
        inputs: SegmentInputs,
        name: str,
        subshot: range,
        detections: Mapping[str, DetectionStore],
        strokes: Sequence[Stroke],
    ) -> None:
        self._own = detections[name]
        self._others = [store for other, store in detections.items() if other != name]
        shot, view = inputs.sampler.shot, inputs.sampler.view
        self._detector = EffectDetector(shot, subshot, _TrackedMasks(self._own, shot.canvas), view)
        self._detector.predict_frames(inputs.context)
        strokes = [
            stroke for stroke in strokes if stroke.object == name and stroke.frame in subshot
        ]
        self._erasures = [
            erasure
            for stroke in strokes
            if stroke.kind == "subtract"
            for erasure in self._create_erasures(stroke)
        ]
        self._marked = {
            effect: _track_marked_effect(inputs, f"{name}'s {effect}", subshot, marks)
            for effect in EFFECT_NAMES
            if (marks := [stroke for stroke in strokes if stroke.effect == effect])
        }

    def get_masks(self, frame: int) -> dict[str, LogitMask]:
        """Return the masks on `frame` that are not empty, by their STORED_EFFECT_NAMES."""
        masks = self._detect_masks(frame)
        for erasure in self._erasures:
            if erasure.effect_name in masks:
                name = erasure.effect_name
                masks[name] = self._apply_erasure(masks[name], erasure, frame)
        for other in self._others:
            masks = {n: mask.subtract_mask(other[frame].object_mask) for n, mask in masks.items()}
        for name, marked in self._marked.items():
            masks[name] = merge_masks([masks.get(name, EMPTY_MASK), marked[frame].object_mask])
        return {name: mask for name, mask in masks.items() if not mask.is_empty}

    def _detect_masks(self, frame: int) -> dict[str, LogitMask]:
        effects = self._detector.get_effects(frame)
        return {
            name: LogitMask.from_logits(effects.window, convert_to_logits(plane))
            for name in STORED_EFFECT_NAMES
            if effects and (plane := getattr(effects, name)).any()
        }

    def _create_erasures(self, stroke: Stroke) -> list[_Erasure]:
        """A stroke that names no effect erases any that it lies on."""
        erasures = []
        masks = self._detect_masks(stroke.frame)
        for name, mask in masks.items():
            region = rasterise_stroke(stroke, mask.window, mask.logits.shape)
            touched = select_components(mask.logits > 0, region)
            if touched.any() and stroke.effect in name:  # "shadow" includes "soft_shadow"
                logits = convert_to_logits(region if stroke.radius else touched)
                erased = LogitMask.from_logits(mask.window, logits)
                erasures.append(_Erasure(name, stroke.frame, erased, bool(stroke.radius)))
        return erasures

    def _apply_erasure(self, mask: LogitMask, erasure: _Erasure, frame: int) -> LogitMask:
        """The erased region moves with the object, through the whole subshot."""
        offset = self._own[frame].object_mask.centroid
        offset = offset - self._own[erasure.frame].object_mask.centroid
        region = erasure.region.translate_mask(offset)
        if erasure.is_exact:
            return mask.subtract_mask(region)
        is_effect = mask.logits > 0
        seeds = region.resample_logits(mask.window, mask.logits.shape) > 0
        remaining = is_effect & ~select_components(is_effect, seeds)
        return LogitMask.from_logits(mask.window, convert_to_logits(np.asarray(remaining)))


def _track_marked_effect(
    inputs: SegmentInputs, name: str, subshot: range, strokes: Sequence[Stroke]
) -> DetectionStore:
    """Return the region that outlines and add strokes mark, tracked as an object is."""
    detections = DetectionStore()
    if any(stroke.kind != "subtract" for stroke in strokes):
        prompts = Prompts(tuple(replace(stroke, object=name, effect="") for stroke in strokes))
        ObjectTrack(inputs, name, subshot, prompts).track_subshot(detections)
    return detections
