"""Small shots with a known ground truth."""

import cv2
import numpy as np

SIZE = 96, 160


def make_texture(seed, shape=(400, 700), finest=1.2):
    """Return colour detail at several scales, between about 0.15 and 0.85."""
    random = np.random.default_rng(seed)
    total = 0
    for sigma in finest, 3, 8:
        noise = random.standard_normal((*shape, 3), np.float32)
        layer = cv2.GaussianBlur(noise + 2 * noise[..., :1], (0, 0), sigma)
        total = total + layer / layer.std()
    return 0.5 + 0.35 * np.tanh(total / 3)


def render_pan(background, frame_count, speed=(2.3, 0.4), size=SIZE):
    """Return frames of `size` that pan across `background` by `speed` pixels per frame."""
    frames = []
    for index in range(frame_count):
        translation = np.float32([[1, 0, 20 + speed[0] * index], [0, 1, 20 + speed[1] * index]])
        flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP
        frames.append(cv2.warpAffine(background, translation, size[::-1], flags=flags))
    return np.stack(frames)


def make_disc_mattes(frame_count, start=(50, 48), speed=(4, 0), radius=12, size=SIZE):
    """Return bool masks of a disc that moves from `start` by `speed` pixels per frame."""
    y, x = np.indices(size)
    centres = np.array(start) + np.outer(np.arange(frame_count), speed)
    return np.stack(
        [np.hypot(x - centre_x, y - centre_y) <= radius for centre_x, centre_y in centres]
    )


def paint_object(frames, mattes, colour=(0.1, 0.9, 0.2)):
    """Return `frames` with `colour` under `mattes`."""
    return np.where(mattes[..., None], np.float32(colour), frames)


def compute_rmse(result, ground_truth, mask):
    """Return the root mean square difference within `mask`."""
    return float(np.sqrt(np.square((np.stack(list(result)) - ground_truth)[mask]).mean()))
