"""A raised or noisy black is not matte, and a clean matte is returned bit for bit."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from file_helpers import convert_type, has_same_bits

from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.plugin.mattes import Matte

CANVAS = Window(0, 0, 320, 200)
DISC = cv2.circle(np.zeros(CANVAS.shape, np.uint8), (70, 80), 25, 1)
EMPTY = np.zeros_like(DISC)
RANDOM = np.random.default_rng(0).random(CANVAS.shape, np.float32)
GRADIENT = np.linspace(1, 6, CANVAS.width).astype(np.uint8)
COMPRESSED = cv2.imdecode(cv2.imencode(".jpg", DISC * 255, [cv2.IMWRITE_JPEG_QUALITY, 90])[1], 0)


def read_mattes(images, window=CANVAS, **options):
    clip = SimpleNamespace(read_window=lambda frame, window: images[frame][window.slices])
    shot = Shot(clip, range(len(images)), CANVAS, CANVAS)
    matte = Matte(clip, shot, **options)
    return [matte.read_window(frame, window) for frame in shot.frames]


def blur_disc(sigma):
    return cv2.GaussianBlur(DISC.astype(np.float32), (0, 0), sigma).clip(0, 1)


BLACK_LEVELS = {
    "one code": np.uint8(1),
    "video range": np.uint8(16),
    "16-bit video range": np.uint16(4096),
    "gradient": GRADIENT,
    "8-bit noise": (RANDOM * 5).astype(np.uint8),
    "8-bit specks": (RANDOM < 0.002).astype(np.uint8),
    "float floor": np.float32(0.02),
    "float noise": RANDOM * np.float32(1e-6),
    "one float speck": (RANDOM[:, 200:].max() == RANDOM) * np.float32(1e-7),
    "half noise": (RANDOM * 0.004).astype(np.float16),
}


@pytest.mark.parametrize("kind", BLACK_LEVELS)
def test_a_raised_black_is_zero_on_frames_with_and_without_a_shape(kind):
    black = BLACK_LEVELS[kind]
    images = [np.maximum(convert_type(mask * 0.92, black.dtype), black) for mask in (EMPTY, DISC)]
    empty, disc = read_mattes(images)
    assert not empty.any() and np.array_equal(disc > 0, DISC > 0)
    window = Window(40, 50, 20, 20)
    assert np.array_equal(read_mattes(images, window)[1], disc[window.slices])


@pytest.mark.parametrize("white", [np.uint8(254), np.uint8(235), np.float32(0.9999999)])
def test_a_lowered_white_is_zero_after_inversion(white):
    assert np.array_equal(read_mattes([(1 - DISC) * white], invert=True)[0] > 0, DISC > 0)


def test_ringing_is_removed_from_a_mask_that_was_once_a_jpeg():
    assert COMPRESSED[DISC == 0].any()
    assert np.array_equal(read_mattes([COMPRESSED])[0] > 0, DISC > 0)


CLEAN_MATTES = {
    "binary": DISC * 255,
    "labels": DISC + 2 * np.roll(DISC, 100, 1),
    "large label": 1 - DISC,
    "label beside white": DISC + 255 * np.roll(DISC, 100, 1),
    "16-bit labels": DISC.astype(np.uint16),
    "soft float": blur_disc(3),
    "wide float": blur_disc(15),
    "soft 8-bit": convert_type(blur_disc(1), "u1"),
    "wide 8-bit": convert_type(blur_disc(25), "u1"),
    "faint": blur_disc(4) * np.float32(0.05),
}


@pytest.mark.parametrize("kind", CLEAN_MATTES)
def test_a_clean_matte_is_unchanged(kind):
    assert has_same_bits(read_mattes([CLEAN_MATTES[kind]])[0], CLEAN_MATTES[kind])


@pytest.mark.parametrize("alpha", [0, 1e-7, 0.9999999])
def test_the_shape_is_in_colour_if_alpha_is_uniform_on_every_frame(alpha):
    images = [np.dstack([mask] * 3 + [EMPTY + alpha]).astype("f4") for mask in (EMPTY, DISC)]
    assert np.array_equal(read_mattes(images), [EMPTY, DISC])


def test_empty_alpha_is_the_matte_if_another_frame_has_a_shape_or_colour_is_a_photograph():
    images = [np.dstack([1 - DISC] * 3 + [mask]).astype("f4") for mask in (EMPTY, DISC)]
    assert np.array_equal(read_mattes(images), [EMPTY, DISC])
    assert not read_mattes([np.dstack([RANDOM] * 3 + [EMPTY])])[0].any()
