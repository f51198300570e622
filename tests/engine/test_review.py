"""Each check of a review finds a known fault, on its frames and at its position."""

import cv2
import numpy as np
import pytest
from effect_shots import make_effect_shot
from segment_shots import ArrayClip

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.remove.patch import Patch
from cleanplate.engine.review.findings import Check, select_doubts
from cleanplate.engine.review.reviewer import review_frames


def find_doubts(plates, fills, holes):
    """Return the region of each doubt, by check and then by frame."""

    def read_patch(frame):
        window, hole = Window.from_mask(holes[frame]), holes[frame].astype(np.uint8)
        fill = fills[frame][window.slices] / np.float32(255)
        return Patch(window, fill, hole[window.slices].astype("f"), hole[window.slices])

    canvas, frames = Window(0, 0, *plates.shape[2:0:-1]), range(len(plates))
    shot = Shot(ArrayClip(plates), frames, canvas, canvas, 1.0, "")
    findings = review_frames(shot, frames, read_patch, DisplayTransform(""), ExecutionContext(1))
    doubts = {}
    for frame, each in findings.items():
        for check, finding in select_doubts(each).items():
            doubts.setdefault(check, {})[frame] = finding.region
    return doubts


def dilate_masks(masks, radius):
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    return np.stack([cv2.dilate(mask.view(np.uint8), kernel) for mask in masks]) > 0


def is_inside(x, y, region):
    return not (Window(int(x), int(y), 1, 1) & region).is_empty


@pytest.mark.parametrize("kind", ["shadow", "reflection"])
def test_an_effect_is_a_leftover_unless_the_matte_has_it(kind):
    shot = make_effect_shot(kind)
    whole = dilate_masks(shot.objects | shot.effects, 3)
    assert not find_doubts(shot.plates, shot.ground_truth, whole)
    doubts = find_doubts(shot.plates, shot.ground_truth, dilate_masks(shot.objects, 2))
    assert len(doubts[Check.LEFTOVER]) == len(shot.plates)
    for frame, region in doubts[Check.LEFTOVER].items():
        assert is_inside(*np.argwhere(shot.effects[frame]).mean(axis=0)[::-1], region)


def test_a_pop_is_flicker_and_a_drift_is_disagreement():
    shot = make_effect_shot("none", frame_count=8, speed=1)
    holes, fills = dilate_masks(shot.objects, 8), shot.ground_truth.copy()
    fills[4, 44:56, 48:60] //= 2
    doubts = find_doubts(shot.plates, fills, holes)
    assert list(doubts) == [Check.FLICKER] and list(doubts[Check.FLICKER]) == [4, 5]
    assert is_inside(54, 50, doubts[Check.FLICKER][4])
    fills = shot.ground_truth.copy()
    fills[:, 44:56, 48:60] -= np.arange(0, 32, 4, np.uint8)[:, None, None, None]
    assert list(find_doubts(shot.plates, fills, holes)) == [Check.DISAGREEMENT]


def test_a_line_that_the_fill_interrupts_is_found():
    shot = make_effect_shot("none", frame_count=2, speed=0)
    holes, truth = dilate_masks(shot.objects, 6), shot.ground_truth.copy()
    truth[:, 50:54] = 250
    plates = np.where(shot.objects[..., None], shot.plates, truth)
    assert not find_doubts(plates, truth, holes)
    regions = find_doubts(plates, shot.ground_truth, holes)[Check.BROKEN_LINE]
    assert is_inside(50, 52, regions[0])


def test_a_matte_that_collapses_or_balloons_is_found_but_not_an_entrance():
    truth = make_effect_shot("none", frame_count=20).ground_truth
    holes = np.zeros(truth.shape[:3], bool)
    holes[4:, 40:60, 40:60] = True
    holes[9], holes[14, 20:80, 20:80] = False, True
    assert list(find_doubts(truth, truth, holes)[Check.MATTE]) == [9, 14]
