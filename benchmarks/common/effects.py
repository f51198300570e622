"""Add an object's shadow or reflection to a background.

Images are display-referred float32 (height, width, 3), and `alpha` (height, width) is the object's
coverage. The keyword parameters are the fields of a ShotSpec's "shadow" or "reflection".
"""

import cv2
import numpy as np

GAMMA = 2.2
SHADOW_ATTENUATION_RGB = np.float32([1.0, 0.96, 0.86])  # skylight leaves a shadow bluish


def cast_shadow(
    background: np.ndarray,
    alpha: np.ndarray,
    *,
    direction: list[float],
    opacity: float,
    penumbra: float,
    gap: float = 0,
) -> np.ndarray:
    """Return `background` darkened by the silhouette, sheared onto the ground plane.

    A point h pixels above the ground lands at h * `direction` (x, y) from its foot. The ground is
    `gap` pixels below the object. The blur's sigma grows from 1 there to `penumbra` pixels at the
    top, and the umbra loses the fraction `opacity` of its linear light.
    """
    (height, width), (top, bottom) = alpha.shape, _find_row_extent(alpha)
    ground, (x, y) = bottom + gap, direction
    shear = np.float32([[1, -x, x * ground], [0, -y, (1 + y) * ground]])
    elevation = (ground - np.arange(height, dtype=np.float32)[:, None]) / (ground - top)
    elevation = elevation.clip(0, 1).astype(np.float32)

    def project_layer(weight: np.ndarray, sigma: float) -> np.ndarray:
        layer = cv2.warpAffine(alpha * weight, shear, (width, height))
        return cv2.GaussianBlur(layer, (0, 0), sigma)

    shadow = (project_layer(1 - elevation, 1) + project_layer(elevation, penumbra)).clip(0, 1)
    transmission = 1 - opacity * shadow[..., None] * SHADOW_ATTENUATION_RGB
    return background * transmission ** (1 / GAMMA)


def cast_reflection(
    background: np.ndarray,
    colour: np.ndarray,
    alpha: np.ndarray,
    frame_index: int,
    *,
    opacity: float,
    ripple: float,
) -> np.ndarray:
    """Return `background` under the object's mirror image, flipped about its bottom row.

    `opacity` (0 to 1) applies in linear light. Waves displace it by up to `ripple` pixels in x.
    """
    rows, columns = np.indices(alpha.shape, np.float32)
    wave = np.sin(0.35 * rows - 0.6 * frame_index + 2 * np.sin(0.05 * columns + 0.11 * rows))
    flipped_rows = np.float32(2 * _find_row_extent(alpha)[1]) - rows
    layer = np.dstack([colour**GAMMA * alpha[..., None], alpha])
    layer = cv2.remap(layer, columns + ripple * wave, flipped_rows, cv2.INTER_LINEAR)
    layer_colour, layer_alpha = np.dsplit(opacity * cv2.GaussianBlur(layer, (0, 0), 1.2), [3])
    return (background**GAMMA * (1 - layer_alpha) + layer_colour) ** (1 / GAMMA)


def _find_row_extent(alpha: np.ndarray) -> np.ndarray:
    """Return the first and last row in which `alpha` exceeds 0.5."""
    return np.flatnonzero(alpha.max(axis=1) > 0.5)[[0, -1]]
