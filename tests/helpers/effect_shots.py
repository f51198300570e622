"""A figure that walks over textured ground, with a shadow or a reflection of known extent."""

from typing import NamedTuple

import cv2
import numpy as np
from remove_shots import make_texture, render_pan

SHAPE = 144, 256
FOOT_ROW = 84


class EffectShot(NamedTuple):
    plates: np.ndarray  # uint8
    ground_truth: np.ndarray
    objects: np.ndarray  # bool
    effects: np.ndarray  # bool, without the objects


def draw_figure(x, phase):
    mask = np.zeros(SHAPE, np.uint8)
    cv2.circle(mask, (x, 36), 6, 1, -1)
    cv2.line(mask, (x, 46), (x, 60), 1, 13)
    for side in -1, 1:
        cv2.line(mask, (x, 62), (x + round(side * 9 * np.cos(phase)), FOOT_ROW - 2), 1, 6)
    return mask


def make_effect_shot(kind, frame_count=12, start_x=50, speed=7, opacity=0.45, background=None):
    """`kind` is "shadow", "reflection" or "none"."""
    if background is None:
        ground = 0.45 + 0.4 * make_texture(4) * np.float32([1, 0.9, 0.7])
        background = 255 * render_pan(0.8 * ground, frame_count, (0.7, 0), SHAPE)
    shear, squash = (1.0, 0.45) if kind == "shadow" else (0, 1)
    matrix = np.float32([[1, -shear, shear * FOOT_ROW], [0, -squash, (1 + squash) * FOOT_ROW]])
    objects = np.stack([draw_figure(start_x + speed * i, 0.5 * i) for i in range(frame_count)])
    cast = np.stack([cv2.warpAffine(mask.astype("f"), matrix, SHAPE[::-1]) for mask in objects])
    cast = np.stack([cv2.GaussianBlur(mask, (0, 0), 0.8) for mask in cast]) * (kind != "none")
    colour = np.float32([40, 70, 200])
    alpha = opacity * cast[..., None]
    plates = background * (1 - alpha) + alpha * colour * (kind == "reflection")
    plates = np.where(objects[..., None], colour, plates)
    images = (np.rint(each).astype(np.uint8) for each in (plates, background))
    return EffectShot(*images, objects > 0, (cast > 0.3) & (objects == 0))


def compute_recall(mattes, expected):
    return float((np.stack(list(mattes))[expected] > 0.5).mean())


def count_distant_pixels(mattes, expected, radius=14):
    """Return the number of matte pixels that are further than `radius` from `expected`."""
    kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
    is_near = np.stack([cv2.dilate(mask.view(np.uint8), kernel) for mask in expected]) > 0
    return int(np.count_nonzero((np.stack(list(mattes)) > 0) & ~is_near))
