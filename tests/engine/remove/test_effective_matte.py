"""Grow, feather, shadow and shade."""

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate

GROUND_TRUTH = render_pan(make_texture(0), 14, (0.5, 0))
MATTES = make_disc_mattes(14, (22, 36), (9, 0), 9)
PLATE = paint_object(GROUND_TRUTH, MATTES)


@pytest.mark.parametrize(("aspect", "width"), [(1, 35), (2, 27), (0.5, 51)])
def test_grow_is_circular_at_any_pixel_aspect(aspect, width):
    matte = cleanplate.remove(PLATE, MATTES, grow=8, pixel_aspect=aspect, view="matte")[6]
    assert cv2.boundingRect(matte.astype(np.uint8))[2:] == pytest.approx((width, 35), abs=2)


def test_feather_fades_outwards_only():
    row = cleanplate.remove(PLATE, MATTES, feather=6, view="matte")[6][36, 76:]
    assert (row[:10] == 1).all()
    assert (np.diff(row[9:17]) < 0).all()
    assert not row[16:].any()


def test_the_patch_over_the_plate_is_the_result():
    patch = cleanplate.remove(PLATE, MATTES, feather=6, view="patch")[6]
    result = cleanplate.remove(PLATE, MATTES, feather=6)[6]
    assert patch[..., :3] + PLATE[6] * (1 - patch[..., 3:]) == pytest.approx(result, abs=1e-6)


def make_shadowed_plate():
    shadow = make_disc_mattes(14, (30, 58), (9, 0), 9)
    density = np.stack([cv2.GaussianBlur(frame, (0, 0), 2) for frame in shadow.astype(np.float32)])
    return paint_object(GROUND_TRUTH * (1 - 0.4 * density[..., None]), MATTES), shadow


def test_shadow_removes_an_offset_shadow_and_nothing_else():
    plate, shadow = make_shadowed_plate()
    assert compute_rmse(cleanplate.remove(plate, MATTES), GROUND_TRUTH, shadow) > 0.1
    result = np.stack(list(cleanplate.remove(plate, MATTES, shadow=32)))
    assert compute_rmse(result, GROUND_TRUTH, shadow | MATTES) < 0.01
    assert np.array_equal(result[:, :20], plate[:, :20])


def test_shade_is_relit_and_keeps_the_plate_detail():
    plate, shadow = make_shadowed_plate()
    plate[6, 58, 84] *= 1.5  # a highlight that only this frame has
    result = cleanplate.remove(plate, MATTES, shade=make_disc_mattes(14, (30, 58), (9, 0), 14))
    assert compute_rmse(result, GROUND_TRUTH, shadow) < 0.045  # a fifth of the shadow's density
    assert result[6][58, 84] == pytest.approx(1.5 * GROUND_TRUTH[6, 58, 84], rel=0.1)
