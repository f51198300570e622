"""Relighting where no frame shows the background lit."""

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate

SIZE = 128, 200
GROUND_TRUTH = render_pan(make_texture(0, finest=2), 3, (0.1, 0), SIZE)
OBJECT = make_disc_mattes(3, (60, 64), (0, 0), 3, SIZE)


def make_box(margin=0):
    box = np.zeros((3, *SIZE), bool)
    box[:, 44 - margin : 84 + margin, 30 - margin : 170 + margin] = True
    return box


@pytest.mark.parametrize(
    ("opacity", "colour", "margin"),
    [(0.5, 0, 0), (0.7, 0, 3), (0.4, 1, 0), (0.5, (0.1, 0.2, 0.8), 0)],
    ids=["black", "loose matte", "white", "blue"],
)
def test_a_translucent_box_is_undone(opacity, colour, margin):
    alpha = (opacity * make_box()[..., None]).astype(np.float32)
    plate = paint_object(GROUND_TRUTH * (1 - alpha) + alpha * np.float32(colour), OBJECT)
    result = cleanplate.remove(plate, OBJECT, shade=make_box(margin))
    assert compute_rmse(result, GROUND_TRUTH, make_box(margin) & ~OBJECT) < 0.015
    assert compute_rmse(result, GROUND_TRUTH, OBJECT) < 0.08


@pytest.mark.parametrize("is_water", [False, True])
def test_a_soft_shadow_is_relit_without_a_matching_fill(is_water):
    count = 8 if is_water else 3
    textures = [make_texture(seed * is_water, SIZE) for seed in range(count)]
    ground_truth = 0.25 + np.stack(textures) / 2
    speed = (8 * is_water, 0)
    core = make_disc_mattes(count, (70, 64), speed, 28, SIZE).astype(np.float32)
    density = np.stack([cv2.GaussianBlur(each, (0, 0), 5) for each in core])
    mattes, shade = make_disc_mattes(count, (70, 30), speed, 8, SIZE), density > 0.02
    plate = paint_object(ground_truth * (1 - 0.5 * density[..., None]), mattes)
    result = cleanplate.remove(plate, mattes, shade=shade)
    unlit_error = compute_rmse(plate, ground_truth, shade & ~mattes)
    assert compute_rmse(result, ground_truth, shade & ~mattes) < unlit_error / 5


def test_ground_that_is_only_ever_seen_in_shade_is_a_source():
    ground_truth = np.repeat(0.25 + make_texture(0, SIZE)[None] / 2, 8, axis=0)
    density = cv2.GaussianBlur(make_disc_mattes(1, (100, 64), (0, 0), 44, SIZE)[0] * 1.0, (0, 0), 5)
    mattes = make_disc_mattes(8, (80, 64), (6, 0), 8, SIZE)
    plate = paint_object(ground_truth * (1 - 0.3 * density[..., None]).astype("f"), mattes)
    result = cleanplate.remove(plate, mattes, shade=np.broadcast_to(density > 0.02, mattes.shape))
    actual, expected = (np.stack(list(each))[mattes][:, 1] for each in (result, ground_truth))
    assert np.corrcoef(actual, expected)[0, 1] > 0.9
    assert compute_rmse(result, ground_truth, mattes) < 0.025
