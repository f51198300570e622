"""The fill against the ground truth, where other frames show it."""

import cv2
import numpy as np
import pytest
from remove_shots import compute_rmse, make_disc_mattes, make_texture, paint_object, render_pan

import cleanplate
from cleanplate import CleanplateError

BACKGROUND = make_texture(0)
GROUND_TRUTH = render_pan(BACKGROUND, 12)
MATTES = make_disc_mattes(12)
PLATE = paint_object(GROUND_TRUTH, MATTES)


def test_a_pan_recovers_the_background():
    assert compute_rmse(cleanplate.remove(PLATE, MATTES), GROUND_TRUTH, MATTES) < 0.004


@pytest.mark.parametrize("quality", ["draft", "best"])
def test_every_quality_recovers_the_background(quality):
    assert (
        compute_rmse(cleanplate.remove(PLATE, MATTES, quality=quality), GROUND_TRUTH, MATTES)
        < 0.006
    )


def test_a_fast_pan_recovers_the_background():
    ground_truth, mattes = render_pan(BACKGROUND, 10, (24, 3)), make_disc_mattes(10, speed=(0, 0))
    assert (
        compute_rmse(
            cleanplate.remove(paint_object(ground_truth, mattes), mattes), ground_truth, mattes
        )
        < 0.006
    )


def test_a_source_sixty_frames_away_is_used_without_drift():
    ground_truth = render_pan(BACKGROUND, 64, (0.7, 0.2))
    mattes = make_disc_mattes(64, (100, 55), (-0.7, -0.2))
    mattes[0] = False
    result = cleanplate.remove(paint_object(ground_truth, mattes), mattes)
    assert compute_rmse(result[-1:], ground_truth[-1:], mattes[-1:]) < 0.008


def test_two_depths_keep_their_own_motion():
    ground_truth = np.concatenate(
        [
            render_pan(BACKGROUND, 12, (1, 0))[:, :64],
            render_pan(make_texture(1), 12, (7, 0))[:, 64:],
        ],
        1,
    )
    mattes = make_disc_mattes(12, (50, 62), (2, 0), 10)
    result = cleanplate.remove(paint_object(ground_truth, mattes), mattes)
    assert compute_rmse(result, ground_truth, mattes) < 0.04
    is_far = np.abs(np.arange(96) - 63.5)[:, None] > 3  # the boundary is interpolated
    assert compute_rmse(result, ground_truth, mattes & is_far) < 0.008


@pytest.mark.parametrize(
    ("encode", "tolerance"),
    [
        (lambda linear: linear, 0.02),
        (lambda linear: linear ** (1 / 2.2), 0.008),
        (lambda linear: 0.4 + 0.09 * np.log2(linear / 0.18), 0.004),
    ],
    ids=["linear", "display", "log"],
)
def test_fade_flicker_and_moving_shade_are_matched(encode, tolerance):
    time = np.arange(12, dtype=np.float32)[:, None, None, None]
    x = np.arange(160, dtype=np.float32)[:, None]
    stops = -time / 10 + 0.15 * np.sin(2 * time) - 0.4 * np.exp(-(((x - 14 * time) / 90) ** 2))
    ground_truth = encode(4 * GROUND_TRUTH**3 * 2**stops).astype(np.float32)
    assert (
        compute_rmse(
            cleanplate.remove(paint_object(ground_truth, MATTES), MATTES), ground_truth, MATTES
        )
        < tolerance
    )


def test_distant_sources_match_across_a_wide_hole_under_a_vignette():
    y, x = np.indices((200, 320), np.float32)
    vignette = 1 - 0.6 * np.square(np.hypot(x - 160, y - 100) / 190)[..., None]
    ground_truth = render_pan(BACKGROUND, 24, (6, 0), (200, 320)) * vignette
    mattes = make_disc_mattes(24, (190, 100), (0, 0), 60, (200, 320))
    assert (
        compute_rmse(
            cleanplate.remove(paint_object(ground_truth, mattes), mattes), ground_truth, mattes
        )
        < 0.017
    )


def test_a_halo_outside_a_tight_matte_is_not_sampled():
    halo = make_disc_mattes(12, radius=16)
    result = cleanplate.remove(
        paint_object(GROUND_TRUTH + 0.4 * halo[..., None].astype("f"), MATTES), MATTES
    )
    assert compute_rmse(result, GROUND_TRUTH, MATTES) < 0.015


def test_a_blurred_frame_gets_a_blurred_fill():
    ground_truth = GROUND_TRUTH.copy()
    ground_truth[6] = cv2.blur(ground_truth[6], (7, 1))
    unmatched = compute_rmse(GROUND_TRUTH[6:7], ground_truth[6:7], MATTES[6:7])
    result = cleanplate.remove(paint_object(ground_truth, MATTES), MATTES)
    assert compute_rmse(result[6:7], ground_truth[6:7], MATTES[6:7]) < unmatched / 2


def test_nothing_is_sampled_from_a_moving_occluder():
    ground_truth, mattes = (
        render_pan(BACKGROUND, 16, (0.3, 0)),
        make_disc_mattes(16, (30, 48), (4, 0), 9),
    )
    occluder = make_disc_mattes(16, (54, 48), (4, 0), 12)
    surface = make_texture(2)[:96, :160] * np.float32([2, 1, 0.3])
    surface = np.stack([np.roll(surface, 4 * index, axis=1) for index in range(16)])
    plate = paint_object(np.where(occluder[..., None], surface, ground_truth), mattes)
    assert compute_rmse(cleanplate.remove(plate, mattes), ground_truth, mattes) < 0.04


def test_a_kept_object_is_complete_behind_the_hole_and_unchanged_beside_it():
    occluder = make_disc_mattes(16, (40, 48), (5, 0), 18)
    surface = make_texture(2)[:96, :160] * np.float32([2, 0.3, 0.3])
    surface = np.stack([np.roll(surface, 5 * index, axis=1) for index in range(16)])
    ground_truth = np.where(occluder[..., None], surface, render_pan(BACKGROUND, 16, (2, 0)))
    post, loose = np.zeros((2, *occluder.shape), bool)
    post[..., 74:86] = loose[..., 71:89] = True
    plate = paint_object(ground_truth, post)
    result = np.stack(list(cleanplate.remove(plate, loose, keep=occluder & ~post)))
    assert np.array_equal(result[occluder & ~post], plate[occluder & ~post])
    assert (
        compute_rmse(result, ground_truth, make_disc_mattes(16, (40, 48), (5, 0), 15) & post) < 0.05
    )


@pytest.mark.parametrize("in_front", [True, False])
def test_a_wire_is_removed_where_it_crosses_in_front_of_a_kept_actor(in_front):
    actor = make_disc_mattes(10, (62, 48), (4, 0), 26)
    surface = make_texture(2, finest=2)[:96, :160] * np.float32([1, 0.5, 0.5])
    surface = np.stack([np.roll(surface, 4 * index, axis=1) for index in range(10)])
    ground_truth = np.where(actor[..., None], surface, render_pan(BACKGROUND, 10, (2, 0)))
    wire, matte = np.zeros((2, *actor.shape), bool)
    wire[..., 79:81] = matte[..., 77:83] = True
    plate = paint_object(ground_truth, wire if in_front else wire & ~actor, (1, 1, 1))
    result = np.stack(list(cleanplate.remove(plate, matte, keep=actor)))
    assert compute_rmse(result, ground_truth, wire) < 0.08
    assert np.array_equal(result[actor], plate[actor]) != in_front


def test_nothing_crosses_a_cut_and_a_flash_is_not_a_cut():
    ground_truth = np.concatenate(
        [GROUND_TRUTH[:8], render_pan(make_texture(5) * np.float32([1, 0.3, 0.3]), 4)]
    )
    ground_truth[3] = ground_truth[3] * 2 + 0.3
    plate = paint_object(ground_truth, MATTES)
    result = cleanplate.remove(plate, MATTES)
    assert np.array_equal(list(result)[:8], list(cleanplate.remove(plate[:8], MATTES[:8])))
    assert np.array_equal(list(result), list(cleanplate.remove(plate, MATTES, cuts=[8])))


def test_only_the_source_frames_are_sampled():
    marked = GROUND_TRUTH.copy()
    spots = make_disc_mattes(12, (90, 46), (-2.3, -0.4), 4)
    marked[:9][spots[:9]] = 5
    result = cleanplate.remove(paint_object(marked, MATTES), MATTES, sources="9-11")
    assert compute_rmse(result[5:8], GROUND_TRUTH[5:8], MATTES[5:8]) < 0.02


def test_the_avoid_matte_is_never_sampled():
    spots = make_disc_mattes(12, (90, 46), (-2.3, -0.4), 4)
    plate = paint_object(paint_object(GROUND_TRUTH, spots, (5, 5, 5)), MATTES)
    assert np.stack(list(cleanplate.remove(plate, MATTES)))[MATTES].max() > 4
    assert np.stack(list(cleanplate.remove(plate, MATTES, avoid=spots)))[MATTES].max() < 1


def test_nan_and_inf_stay_where_they_are():
    plate = PLATE.copy()
    plate[:, 40:56:5, 30:130:7] = np.nan
    plate[:, 42:56:5, 33:130:7, 1] = np.inf
    plate[:, 38, 35:130:7, 2] = 3e38
    result = np.stack(list(cleanplate.remove(plate, MATTES)))
    assert np.array_equal(np.isfinite(result), np.isfinite(plate) | MATTES[..., None])
    assert compute_rmse(result, GROUND_TRUTH, MATTES) < 0.03


@pytest.mark.parametrize("channels", [1, 2, 4])
def test_every_channel_is_filled(channels):
    ground_truth = np.concatenate([GROUND_TRUTH, GROUND_TRUTH[..., :1] ** 2], axis=-1)[
        ..., :channels
    ]
    result = cleanplate.remove(np.where(MATTES[..., None], np.float32(0), ground_truth), MATTES)
    assert compute_rmse(result, ground_truth, MATTES) < 0.005


def test_a_solid_alpha_stays_exactly_solid():
    plate = np.concatenate([PLATE, np.ones_like(PLATE[..., :1])], axis=-1)
    assert (np.stack(list(cleanplate.remove(plate, MATTES)))[..., 3] == 1).all()


def test_a_hole_on_the_frame_edge_is_filled():
    mattes = make_disc_mattes(12, (0, 48), (0, 0), 16)
    ground_truth = render_pan(BACKGROUND[:, 20:], 12, (-1.8, 0))
    assert (
        compute_rmse(
            cleanplate.remove(paint_object(ground_truth, mattes), mattes)[:1],
            ground_truth[:1],
            mattes[:1],
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"sources": "40-50"}, "source frames"),
        ({"avoid": np.ones_like(MATTES)}, "may be sampled"),
        ({"cuts": "99"}, "cut at 99"),
        ({"device": "abacus"}, "abacus"),
    ],
)
def test_invalid_controls_are_named_in_the_error(controls, message):
    with pytest.raises(CleanplateError, match=message):
        cleanplate.remove(PLATE, MATTES, **controls)[0]


@pytest.mark.parametrize("speed", [(0, 0), (4, 0)], ids=["inpainted", "propagated"])
def test_a_plate_with_no_negative_value_gets_no_negative_fill(speed):
    high_contrast = np.where(make_texture(3)[..., :1] > 0.5, BACKGROUND, np.float32(0.004))
    ground_truth, mattes = (
        render_pan(high_contrast, 12, (0.37, 0)).clip(0.002),
        make_disc_mattes(12, speed=speed, radius=20),
    )
    ground_truth[6:, 48:] *= 0.2
    result = cleanplate.remove(paint_object(ground_truth, mattes), mattes, grain=0)
    assert np.min(result) >= 0


def test_nothing_is_sampled_from_the_far_side_of_a_wide_occluder():
    ground_truth, mattes = (
        render_pan(BACKGROUND, 24, (9, 0), (96, 320)),
        np.zeros((24, 96, 320), bool),
    )
    mattes[:, 36:60, 40:70] = True
    plate = paint_object(ground_truth, mattes)
    plate[:, :, 82:160] = make_texture(2)[:96, :78] * np.float32([3, 0.3, 0.3])
    result = np.stack(list(cleanplate.remove(plate, mattes)))
    assert (result[..., 0] - result[..., 2])[-3:][mattes[-3:]].max() < 0.5
