"""Measure what is left of the object and its effects outside the effective matte."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from cleanplate.engine.effects.detector import EffectDetector, Effects
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.masks.effects import MatteMasks
from cleanplate.engine.review.findings import Finding, scale_region

MARGIN_CELLS = 2  # of the detector, around the hole, which its own margins may cover
MIN_CONFIRMED_FRACTION = 0.04  # of a region; only the core of a soft shadow is measurable
# An effect with this fraction confirmed on one sample needs no confirmation on those nearby.
PLAIN_FRACTION, PLAIN_RADIUS_SAMPLES = 0.25, 2


def measure_leftovers(
    shot: Shot,
    frames: Sequence[int],
    holes: MaskSequence,
    view: DisplayTransform,
    context: ExecutionContext,
) -> dict[int, Finding]:
    """Return the area of the effects outside `holes`, over the hole's, by frame.

    `frames` lie between two cuts, and need not be consecutive.
    """
    detector = EffectDetector(shot, frames, MatteMasks(holes, shot.canvas), view)
    detector.predict_frames(replace(context, report_progress=lambda *_: None))
    candidates, confirmed, is_plain = {}, {}, dict.fromkeys(frames, False)
    for frame in frames:
        if (effects := detector.get_effects(frame)) is None:
            continue
        window, size = effects.window, effects.confirmed.shape[::-1]
        hole = cv2.resize(holes.read_mask(frame, window), size, interpolation=cv2.INTER_AREA)
        visible = (effects.shadow | effects.reflection) & ~dilate_mask(hole > 0, MARGIN_CELLS)
        candidates[frame] = _measure_area(visible, hole, window)
        confirmed[frame] = _measure_area(_select_confirmed(visible, effects), hole, window)
        confirmed_area = np.count_nonzero(visible & effects.confirmed)
        is_plain[frame] = bool(confirmed_area > PLAIN_FRACTION * visible.sum())
    findings = {}
    for index, frame in enumerate(frames):
        if frame in candidates:
            nearby = frames[max(index - PLAIN_RADIUS_SAMPLES, 0) : index + PLAIN_RADIUS_SAMPLES + 1]
            findings[frame] = (candidates if any(map(is_plain.get, nearby)) else confirmed)[frame]
    return findings


def _measure_area(mask: Mask, hole: Mask, window: Window) -> Finding:
    """Return the area of `mask` over that of the uint8 `hole`. Both span `window`."""
    region = scale_region(Window.from_mask(mask), window, mask.shape)
    return Finding(float(mask.sum() / max(hole.sum() / 255, 1)), region)


def _select_confirmed(visible: Mask, effects: Effects) -> Mask:
    """Return the regions of `visible` that measurably differ from other frames."""
    count, components = cv2.connectedComponents(visible.view(np.uint8))
    labels: Mask = components
    areas = np.bincount(labels.ravel(), minlength=count)
    confirmed_areas = np.bincount(labels[effects.confirmed], minlength=count)
    is_confirmed: Mask = confirmed_areas >= MIN_CONFIRMED_FRACTION * areas
    return np.asarray(visible & is_confirmed.take(labels))
