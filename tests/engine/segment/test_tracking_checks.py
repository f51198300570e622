"""The checks of a tracked mask: growth, look-alikes, omitted parts and uncertain frames."""

import cv2
import numpy as np
import pytest
from segment_shots import (
    BLUE,
    RED,
    composite_layers,
    compute_iou,
    create_background,
    create_key_mask,
    create_node,
    draw_disc,
    render_mattes,
)

from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.detection import Detection, DetectionStore
from cleanplate.engine.segment.logit_mask import LogitMask
from cleanplate.engine.segment.mask_ops import convert_to_logits
from cleanplate.engine.segment.trackers.parts import recover_parts
from cleanplate.engine.segment.trackers.uncertainty import list_uncertain_frames
from cleanplate.onnx_models.sam2.model import MaskPrediction

BACKGROUND = create_background()


def compute_min_iou(frames, ground_truths, cache_directory):
    node = create_node(frames, [create_key_mask("a", 0, ground_truths[0])], cache_directory)
    return min(map(compute_iou, render_mattes(node, "a"), ground_truths))


def test_an_object_that_grows_severalfold_is_tracked_entirely(tmp_path):
    frames, ground_truths = [], []
    for index in range(7):
        body, side = np.zeros((2, *BACKGROUND.shape[:2]), bool)
        body[52:92, 50 : 90 + 14 * index] = side[60:80, 90 : 84 + 14 * index] = True
        frames.append(composite_layers(BACKGROUND, (body, RED), (side, BLUE)))
        ground_truths.append(body)
    assert compute_min_iou(frames, ground_truths, tmp_path) > 0.9


def test_a_fast_object_is_not_confused_with_identical_neighbours(tmp_path):
    ground_truths = [draw_disc(60 + 11 * index, 80, 8) for index in range(7)]
    frames = [
        composite_layers(BACKGROUND, (mask | draw_disc(35 + 9 * index, 48, 8), RED))
        for index, mask in enumerate(ground_truths)
    ]
    assert compute_min_iou(frames, ground_truths, tmp_path) > 0.7


@pytest.mark.parametrize("part_logit", [4, -1], ids=["candidate", "ridge"])
@pytest.mark.parametrize(
    ("is_moving", "was_in_mask", "predicted_iou", "expected"),
    [
        (True, False, 0.9, True),
        (False, False, 0.9, False),
        (False, True, 0.9, True),
        (True, True, 0.6, False),
    ],
)
def test_a_proposed_part_is_added_if_it_moves_or_persists(
    part_logit, is_moving, was_in_mask, predicted_iou, expected
):
    body, part = draw_disc(20, 24, 12, (48, 64)), np.zeros((48, 64), bool)
    part[23:25, 33:55] = True
    logits = np.stack([convert_to_logits(body)] * 4)
    logits[2][part] = part_logit
    prediction = MaskPrediction(logits, np.array([0, 0.95, predicted_iou, 0]), np.zeros(4), 1)
    background = create_background((192, 272))
    alpha = cv2.resize(np.float32(body | part), (256, 192))
    image = composite_layers(background[:, 8:264], (alpha, (20, 20, 20)))
    # The camera pans by 8 pixels.
    previous_alpha = np.roll(alpha, (20 * is_moving, 8), axis=(0, 1))
    previous = composite_layers(background[:, :256], (previous_alpha, (20, 20, 20)))
    aligned_mask = body | (part & was_in_mask)
    previous_mask = np.roll(aligned_mask, (5 * is_moving, 2), axis=(0, 1))
    actual = (
        recover_parts(prediction, 1, aligned_mask, image, lambda: (previous, previous_mask)) > 0
    )
    assert np.array_equal(actual, body | (part & expected))


@pytest.mark.parametrize(
    ("widths", "ious", "expected"),
    [
        ([0, 0, 2, 5, 9, 16, 30, 12, 0], {}, []),
        ([20, 20, 20, 8, 20, 20, 20, 45, 20, 20], {}, [13, 17]),
        ([20, 20, 20, 20, 0, 0, 20, 20, 20, 20], {}, [14, 15]),
        ([20, 20, 0, 0, 0, 0, 0, 20, 20], {}, []),
        ([20] * 5, {12: 0.4, 14: 0.7}, [12, 14]),
        ([0, 0], {}, []),
        ([20], {}, []),
    ],
    ids=["growth", "outliers", "dropout", "occlusion", "low iou", "absent", "one frame"],
)
def test_uncertain_frames_are_listed(widths, ious, expected):
    store, frames = DetectionStore(), range(10, 10 + len(widths))
    for frame, width in zip(frames, widths, strict=True):
        mask = LogitMask.from_logits(Window(0, 0, 50, 1), width - np.arange(50)[None])
        store[frame] = Detection(mask, ious.get(frame, 0.95))
    assert list_uncertain_frames(store, frames) == expected
