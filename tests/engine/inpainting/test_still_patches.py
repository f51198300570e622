"""Single-frame inpainting, on images with a known ground truth."""

import cv2
import numpy as np
import pytest

from cleanplate.cl_kernels.discovery import open_device
from cleanplate.engine.image.tone import ToneCurve
from cleanplate.engine.inpainting.still import SourceFrame, StillInpainter

HOLE = np.s_[50:100, 70:115]


def make_frame(image, allowed):
    channels = np.dstack([image, np.ones_like(image[..., 0])]).astype(np.float32)
    return SourceFrame(np.where(allowed[..., None], channels, np.float32(np.nan))[None], allowed)


def inpaint_image(image, hole_slices=HOLE, source_mask=True, others=(), predict_image=None):
    hole = np.zeros(image.shape[:2], bool)
    hole[hole_slices] = True
    frames = [make_frame(image, source_mask & ~hole)]
    frames += [make_frame(other, np.ones_like(hole)) for other in others]
    inpainter = StillInpainter(
        open_device(), ToneCurve.from_samples(image), 40, predict_image, bool
    )
    result = inpainter.inpaint_image(frames, hole)[0]
    assert np.array_equal(result[~hole], frames[0].channel_groups[0][~hole], equal_nan=True)
    assert np.abs(result[hole][:, 3] - 1).max() < 1e-3
    return result[..., :3]


def make_noise_texture(seed, sigma=1.5):
    noise = np.random.default_rng(seed).standard_normal((151, 190, 1), np.float32)
    noise = cv2.GaussianBlur(noise, (0, 0), sigma)
    return 0.5 + np.dstack([0.06 * noise / noise.std()] * 3)


def test_a_periodic_texture_is_continued_in_phase():
    y, x = np.mgrid[:151, :190]
    image = np.dstack([0.5 + 0.15 * np.sin(x * np.pi / 12) + 0.15 * np.sin(y * np.pi / 10)] * 3)
    assert np.abs(inpaint_image(image) - image)[HOLE].mean() < 0.03  # a flat fill's error is 0.12


@pytest.mark.parametrize("slope", [0, 0.4])
def test_a_line_is_continued_through_the_hole(slope):
    y, x = np.mgrid[:151, :190]
    distance = np.abs(y - 75 - slope * (x - 92))
    image = np.where(distance[..., None] < 3, 0.95, make_noise_texture(0) - 0.2)
    bright = inpaint_image(image)[HOLE][..., 1] > 0.65
    assert (bright & (distance[HOLE] < 3)).any(axis=0).all()
    assert bright[distance[HOLE] > 6].mean() < 0.01


@pytest.mark.parametrize("seed", range(3))
def test_texture_keeps_its_contrast_and_follows_a_gradient(seed):
    ramp = np.linspace(-0.2, 0.2, 190)[None, :, None]
    image = make_noise_texture(seed) + ramp
    fill, ground_truth = ((x - ramp)[HOLE] for x in (inpaint_image(image), image))
    assert abs(fill.mean() - ground_truth.mean()) < 0.025
    assert 0.8 < fill.std() / ground_truth.std() < 1.25


def test_only_source_mask_pixels_are_copied():
    image, source_mask = make_noise_texture(1), np.ones((151, 190), bool)
    image[:, :40, 0] += 0.03
    source_mask[:, :40] = False
    fill = inpaint_image(image, source_mask=source_mask)[HOLE]
    assert np.abs(fill[..., 0] - fill[..., 1]).max() < 1e-4


def test_a_hole_in_the_corner_is_filled():
    corner = np.s_[110:, 150:]
    fill = inpaint_image(make_noise_texture(2), corner)[corner]
    assert abs(fill.mean() - 0.5) < 0.04 and fill.std() > 0.04


def test_lines_that_converge_to_a_vanishing_point_stay_straight():
    y, x = np.mgrid[:151, :190]
    planks = np.tanh(3 * np.sin(90 * np.arctan2(y - 70, x + 200)))
    image = make_noise_texture(0) / 4 + 0.35 + 0.2 * planks[..., None]
    assert np.abs(inpaint_image(image) - image)[HOLE].mean() < 0.04  # a flat fill's error is 0.17


def make_disc_image(*centres):
    image = make_noise_texture(3) / 4 + 0.2
    for centre in centres:
        cv2.circle(image, centre, 24, (0.8, 0.3, 0.1), 6)
    return image


def test_a_shape_that_only_another_frame_shows_whole_is_completed():
    image = make_disc_image((75, 75))
    errors = [
        np.abs(inpaint_image(image, others=others) - image)[HOLE].mean()
        for others in ([], [make_disc_image((110, 60))])
    ]
    assert errors[1] < 0.02 < errors[0] / 1.5


def test_a_guide_selects_sources_and_is_not_copied():
    image, hole = make_disc_image((32, 75), (115, 75)), np.s_[42:108, 82:148]
    blurred = cv2.GaussianBlur(ToneCurve.from_samples(image).map_values(image), (0, 0), 2)
    guided = inpaint_image(image, hole, predict_image=lambda *_: blurred)
    assert (
        np.abs(guided - image)[hole].mean()
        < np.abs(inpaint_image(image, hole) - image)[hole].mean() / 2
    )
    edges = [np.abs(np.diff(each[hole], axis=1)).max() for each in (guided, image)]
    assert edges[0] > 0.7 * edges[1]


def test_highlights_keep_their_range_and_nothing_becomes_negative():
    image = 0.02 * make_noise_texture(4)
    image[4::16, 4::16] = 400
    fill = inpaint_image(image)[HOLE]
    assert fill.min() >= 0 and 200 < fill.max() < 800


@pytest.mark.parametrize(
    "hole", [np.s_[6:-6, 6:-6], np.s_[:, 90:92], np.s_[1:], np.s_[10:140:25, 10:180:30]]
)
def test_huge_thin_and_scattered_holes_are_filled(hole):
    fill = inpaint_image(make_noise_texture(5), hole)[hole]
    assert np.isfinite(fill).all() and abs(fill.mean() - 0.5) < 0.06
