"""The ground's motion, and the detection of shadows and reflections from an exact mask."""

import cv2
import numpy as np
import pytest
from effect_shots import SHAPE, compute_recall, count_distant_pixels, make_effect_shot
from hypothesis import given, settings
from hypothesis import strategies as st
from remove_shots import make_texture
from segment_shots import ArrayClip

import cleanplate
from cleanplate.engine.effects.detector import EffectDetector
from cleanplate.engine.effects.ground import estimate_ground_motion
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.opencv_state import isolate_opencv


class ArrayMasks:
    def __init__(self, masks):
        self.masks = masks

    def get_box(self, frame):
        return Window.from_mask(self.masks[frame])

    def sample_mask(self, frame, shape):
        return cv2.resize(self.masks[frame].astype("f"), shape[::-1]) > 0.5


@isolate_opencv()
def detect_effects(plates, objects, threads=1):
    """Return the full-size shadows and reflections, shaped (2, frames, height, width)."""
    canvas, frames = Window(0, 0, *objects.shape[:0:-1]), range(len(plates))
    shot = Shot(ArrayClip(plates), frames, canvas, canvas)
    detector = EffectDetector(shot, frames, ArrayMasks(objects), DisplayTransform(""))
    detector.predict_frames(ExecutionContext(threads))
    result = np.zeros((2, *objects.shape), np.float32)
    for frame in frames:
        if effects := detector.get_effects(frame):
            for plane, mask in zip(result, (effects.shadow, effects.reflection), strict=True):
                plane[frame][effects.window.slices] = cv2.resize(mask * 1.0, effects.window[2:])
    return result > 0.5


@settings(max_examples=8)
@given(st.floats(-4, 4), st.floats(-3, 3))
def test_the_ground_is_followed_and_not_the_distance(ground_shift, far_shift):
    first = (255 * make_texture(1, (160, 260))[..., 0]).astype(np.uint8)
    near, far = (
        cv2.warpAffine(first, np.float32([[1, 0, x], [0, 1, 0]]), (260, 160), borderMode=2)
        for x in (ground_shift, ground_shift + far_shift / 2)
    )
    mask = np.zeros(first.shape, bool)
    mask[40:100, 120:140] = True
    matrix = estimate_ground_motion(first, np.vstack([far[:80], near[80:]]), mask)
    landed = cv2.perspectiveTransform(np.float32([[[150, 115]]]), matrix)[0, 0]
    assert landed == pytest.approx([150 + ground_shift, 115], abs=0.35)


@pytest.mark.parametrize(("kind", "plane"), [("shadow", 0), ("reflection", 1)])
def test_an_effect_is_found_on_every_frame_and_named(kind, plane):
    shot = make_effect_shot(kind)
    found = detect_effects(shot.plates, shot.objects)
    recalls = map(compute_recall, found[plane][:, None], shot.effects[:, None])
    assert min(recalls) > 0.95
    assert count_distant_pixels(found.any(axis=0), shot.effects | shot.objects) < 200
    np.testing.assert_array_equal(found, detect_effects(shot.plates, shot.objects, threads=2))


def test_an_object_without_effects_gets_none():
    shot = make_effect_shot("none")
    assert not detect_effects(shot.plates, shot.objects).any()


def test_the_shadow_of_a_passer_by_stays():
    other = make_effect_shot("shadow", start_x=205, speed=-3)
    shot = make_effect_shot("shadow", start_x=25, speed=4, background=other.plates)
    found = detect_effects(shot.plates, shot.objects).any(axis=0)
    assert compute_recall(found, shot.effects) > 0.95
    assert compute_recall(found, other.effects) < 0.02


@pytest.mark.parametrize("shape", [(1, *SHAPE), (3, 2, 2), (3, 1, 40), (2, 300, 9)])
def test_degenerate_shots_have_no_effects(shape):
    objects = np.zeros(shape, bool)
    objects[0, :1, :1] = True
    assert not detect_effects(np.full((*shape, 3), 128, np.uint8), objects).any()


def test_a_shadow_outside_the_matte_stays_and_is_never_copied_into_the_fill():
    shot = make_effect_shot("shadow", start_x=160, speed=-7)
    mattes = shot.objects.copy()
    mattes[:, 80:110] |= np.roll(shot.objects[:, 50:80], -4, axis=2)  # over ground that it crosses

    def compute_error(effects):
        result = np.stack(list(cleanplate.remove(shot.plates, mattes, effects=effects)))
        np.testing.assert_array_equal(result[~mattes], shot.plates[~mattes])
        return np.sqrt(np.square(result.astype("f") - shot.ground_truth)[mattes].mean())

    assert compute_error("auto") < min(3, compute_error("off"))
