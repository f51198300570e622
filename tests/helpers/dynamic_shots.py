"""Small shots of dynamic texture, and metrics for their fills."""

import os
import tempfile

import cv2
import numpy as np

import cleanplate

SHAPE = 112, 176
BOX = np.s_[:, 40:76, 68:108]
CYAN, MAGENTA = (0, 1, 1), (1, 0, 1)


def make_water(frame_count, seed=0, correlation=0.6):
    """Return ripples with the given `correlation` between consecutive frames."""
    random, frames = np.random.default_rng(seed), []
    for _ in range(frame_count):
        noise = cv2.GaussianBlur(random.standard_normal(SHAPE, np.float32), (0, 0), 2.5, None, 1.5)
        noise /= noise.std()
        frames.append(
            correlation * frames[-1] + (1 - correlation**2) ** 0.5 * noise if frames else noise
        )
    return (np.float32([0.3, 0.45, 0.55]) + 0.07 * np.stack(frames)[..., None]).astype(np.float32)


def make_rock(frame_count, seed=1):
    return make_water(frame_count, seed, correlation=1)


def make_matte(frame_count, region=BOX):
    mattes = np.zeros((frame_count, *SHAPE), bool)
    mattes[region] = True
    return mattes


def remove_uncached(ground_truth, mattes, **controls):
    """Paint an object under `mattes` and remove it, with an empty cache."""
    os.environ["CLEANPLATE_CACHE"] = tempfile.mkdtemp(dir=os.environ["CLEANPLATE_CACHE"])
    return remove_cached(ground_truth, mattes, **controls)


def remove_cached(ground_truth, mattes, **controls):
    plate = ground_truth.copy()
    plate[mattes] = plate.max()
    return np.stack(list(cleanplate.remove(plate, mattes, **controls)))


def measure_contrast(frames):
    return frames[BOX][..., 1].std(axis=(1, 2))


def measure_change(frames):
    return np.diff(frames[BOX][..., 1], axis=0).std(axis=(1, 2))


def compute_fraction(origin, colour):
    return (origin == colour).all(axis=-1).mean()
