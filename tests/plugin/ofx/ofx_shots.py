"""A small shot with a known background: a red disc that crosses a textured background."""

import json

import cv2
import numpy as np

WIDTH, HEIGHT, RADIUS = 128, 96, 11


def get_centre(index):
    return 22 + 21 * (index % 5), 36


def make_background(seed=0):
    noise = np.random.default_rng(seed).random((HEIGHT, WIDTH, 3), np.float32)
    smooth = cv2.GaussianBlur(noise, (0, 0), 2)
    image = (0.3 + 1.5 * (smooth - 0.5)) * np.float32([0.5, 1, 0.9])
    image[-3:, :3] = 4  # a highlight, as linear plates have
    return image


def make_disc(index, radius=RADIUS):
    rows, columns = np.indices((HEIGHT, WIDTH))
    x, y = get_centre(index)
    return (np.hypot(columns - x, rows - y) <= radius).astype(np.float32)


def make_plates(count=5, seed=0):
    red = np.float32([0.9, 0.05, 0.05])
    return [
        np.where(make_disc(index)[..., None] > 0, red, make_background(seed))
        for index in range(count)
    ]


def make_mattes(count=5):
    return [make_disc(index, RADIUS + 2) for index in range(count)]


def make_outline(index=0):
    x, y = get_centre(index)
    angles = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    return [(round(x + 16 * np.cos(angle)), round(y + 16 * np.sin(angle))) for angle in angles]


def make_strokes_json(frame=1001):
    stroke = {"object": "object", "frame": frame, "kind": "outline", "points": make_outline()}
    return json.dumps({"version": 1, "strokes": [stroke]})


def compute_iou(matte, ground_truth):
    matte, ground_truth = np.squeeze(matte) > 0.5, np.squeeze(ground_truth) > 0.5
    return (matte & ground_truth).sum() / (matte | ground_truth).sum()


def is_covering_matte(matte, ground_truth):
    """Return whether a matte covers all of an object, and no more than a margin round it."""
    return bool((matte[ground_truth > 0] > 0.5).all()) and compute_iou(matte, ground_truth) > 0.3


def assert_same_rgb(rendered, expected):
    """Assert that the RGB channels of two sequences are bit-identical."""
    assert len(rendered) == len(expected)
    for actual_frame, expected_frame in zip(rendered, expected, strict=True):
        np.testing.assert_array_equal(actual_frame[..., :3], expected_frame[..., :3], strict=True)
