"""Compare frames whose bits cannot be equal: a host does not repeat the bits of a proxy."""

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, convert_to_float
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.plugin.session.host import HostImage

# A coarse signature compares two scales. A fine one compares two fetches at one scale.
COARSE_SIDE_CELLS, COARSE_TOLERANCE = 8, 0.01  # a tolerance is a fraction of the largest mean
FINE_SIDE_CELLS, FINE_TOLERANCE = 32, 1e-4
MIN_SAMPLED_ROWS = 256
BORDER_PIXELS = 2  # Natron's last row and column depend on which larger image it had cached


def compute_coarse_signature(image: HostImage, canvas: Window) -> Image | None:
    """Return the means of `image` over a coarse grid on `canvas`, or None without pixels."""
    if image.pixels is None:
        return None
    pixels = image.pixels
    if image.data_window != canvas:
        pixels = crop_or_pad(pixels, image.data_window, canvas)
    step = max(1, len(pixels) // MIN_SAMPLED_ROWS)
    return _compute_means(pixels[step // 2 :: step], COARSE_SIDE_CELLS)


def compute_fine_signature(image: HostImage) -> Image | None:
    """Return the means of `image` over a fine grid within its border, or None without pixels."""
    if image.pixels is None:
        return None
    interior = image.pixels[BORDER_PIXELS:-BORDER_PIXELS, BORDER_PIXELS:-BORDER_PIXELS]
    return _compute_means(interior if interior.size else image.pixels, FINE_SIDE_CELLS)


def matches_signature(actual: Image | None, expected: Image | None, canvas: Window) -> bool:
    """Return whether two signatures of one kind agree. `canvas` is the smaller image's."""
    if actual is None or expected is None:
        return not any(each is not None and each.any() for each in (actual, expected))
    channel_count = min(actual.shape[2], expected.shape[2])
    actual, expected = actual[..., :channel_count], expected[..., :channel_count]
    tolerance = FINE_TOLERANCE * np.abs(expected).max()
    if len(expected) == COARSE_SIDE_CELLS:  # rounding moves a proxy's cells by up to a pixel
        shift = COARSE_SIDE_CELLS / min(canvas.shape) * np.ptp(expected, axis=(0, 1))
        tolerance = shift + COARSE_TOLERANCE * np.abs(expected).max()
    return bool((np.abs(actual - expected) <= tolerance).all())


def _compute_means(pixels: Image, side_cells: int) -> Image:
    values = convert_to_float(np.ascontiguousarray(pixels))
    means = cv2.resize(values, (side_cells, side_cells), interpolation=cv2.INTER_AREA)
    return np.nan_to_num(np.atleast_3d(means), posinf=0, neginf=0)
