"""Holes that no frame shows: inpainting, clean plates and grain."""

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate

BACKGROUND = make_texture(0)


def make_fixed_object_shot(frame_count, speed):
    return render_pan(BACKGROUND, frame_count, speed), make_disc_mattes(
        frame_count, (110, 56), (-speed[0], -speed[1]), 14
    )


def test_inpainted_texture_is_sharp_and_locked_to_the_scene():
    ground_truth, mattes = make_fixed_object_shot(60, (1, 0))
    result = cleanplate.remove(paint_object(ground_truth, mattes), mattes)
    first, last = result[0][48:64, 102:118], result[59][48:64, 43:59]
    assert np.abs(first - last).mean() < 0.01
    detail = [np.diff(image, axis=1).std() for image in (first, ground_truth[0][48:64, 102:118])]
    assert 0.6 < detail[0] / detail[1] < 1.4


def test_the_origin_view_distinguishes_inpainted_clean_plate_and_propagated():
    ground_truth, mattes = make_fixed_object_shot(6, (1, 0))
    plate = paint_object(ground_truth, mattes)
    assert cleanplate.remove(plate, mattes, view="origin")[3][56, 107].tolist() == [1, 0, 0]
    origin = cleanplate.remove(plate, mattes, clean={0: ground_truth[0]}, view="origin")
    assert origin[3][56, 107].tolist() == [0, 0, 1]
    assert cleanplate.remove(ground_truth, make_disc_mattes(6, speed=(9, 0)), view="origin")[3][
        48, 77
    ].tolist() == [
        0,
        1,
        0,
    ]


def test_a_clean_plate_follows_the_motion_and_the_illumination():
    ground_truth, mattes = make_fixed_object_shot(16, (2.3, 0.4))
    ground_truth *= np.linspace(1, 0.5, 16, dtype=np.float32)[:, None, None, None]
    result = cleanplate.remove(
        paint_object(ground_truth, mattes), mattes, clean={4: ground_truth[4]}
    )
    assert compute_rmse(result, ground_truth, mattes) < 0.01


def test_two_clean_plates_cross_fade():
    ground_truth, mattes = make_fixed_object_shot(11, (0, 0))
    dot = make_disc_mattes(1, (110, 56), radius=4)[0]
    clean = {
        0: paint_object(ground_truth[0], dot, (0, 0, 0)),
        10: paint_object(ground_truth[10], dot, (1, 1, 1)),
    }
    result = cleanplate.remove(paint_object(ground_truth, mattes), mattes, clean=clean)
    assert [frame[56, 110, 1] for frame in result] == pytest.approx(np.linspace(0, 1, 11), abs=0.05)


def add_grain(clean, seed=0):
    noise = np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    noise = np.stack([cv2.GaussianBlur(frame, (0, 0), 0.6) for frame in noise])
    return clean + noise / noise.std() * np.float32([0.02, 0.01, 0.03]) * np.sqrt(clean)


@pytest.mark.parametrize("speed", [(0, 0), (9, 0)], ids=["inpainted", "propagated"])
def test_grain_matches_by_channel_and_brightness_and_is_new_on_every_frame(speed):
    ramp = np.geomspace(0.1, 0.9, 128, dtype=np.float32)[:, None, None]
    clean = np.repeat((ramp * (0.9 + 0.2 * make_texture(3, (128, 192), 3)))[None], 10, axis=0)
    ground_truth, mattes = add_grain(clean), make_disc_mattes(10, (55, 64), speed, 30, (128, 192))
    result = np.stack(list(cleanplate.remove(paint_object(ground_truth, mattes), mattes)))
    overlap = mattes[1:] & mattes[:-1]
    for rows in np.s_[:, :56], np.s_[:, 72:]:
        actual, expected = (
            np.diff(x, axis=0)[rows][overlap[rows]].std(axis=0) for x in (result, ground_truth)
        )
        assert actual / expected == pytest.approx([1, 1, 1], abs=0.17)


def test_grain_at_zero_adds_none():
    ground_truth, mattes = make_fixed_object_shot(8, (0, 0))
    plate = paint_object(add_grain(ground_truth), mattes)
    flicker = [
        np.diff(list(cleanplate.remove(plate, mattes, grain=amount)), axis=0)[mattes[1:]].std()
        for amount in (0, 1)
    ]
    assert flicker[0] < flicker[1] / 4


@pytest.mark.parametrize("kind", ["white", "coarse", "monochrome", "jpeg"])
def test_every_kind_of_grain_changes_as_much_in_the_fill_as_in_the_plate(kind):
    clean = np.repeat(0.4 + 0.2 * make_texture(3, (128, 192), 3)[None], 6, axis=0)
    noise = np.random.default_rng(1).standard_normal(clean.shape, np.float32)
    noise = noise[..., :1].repeat(3, axis=-1) if kind == "monochrome" else noise
    if kind != "white":
        sigma = 1.2 if kind == "coarse" else 0.6
        noise = np.stack([cv2.GaussianBlur(frame, (0, 0), sigma) for frame in noise])
    ground_truth = clean + noise / noise.std() * (0.003 if kind == "coarse" else 0.01)
    if kind == "jpeg":
        files = [cv2.imencode(".jpg", np.uint8(255 * frame), [1, 85])[1] for frame in ground_truth]
        ground_truth = np.stack([cv2.imdecode(file, 1) for file in files]) / np.float32(255)
    mattes = make_disc_mattes(6, (40, 64), (22, 0), 26, (128, 192))
    result = np.stack(list(cleanplate.remove(paint_object(ground_truth, mattes), mattes)))
    overlap = mattes[1:] & mattes[:-1]
    actual, expected = (np.diff(x, axis=0)[overlap].std() for x in (result, ground_truth))
    assert actual / expected == pytest.approx(1, abs=0.2 if kind == "jpeg" else 0.1)
