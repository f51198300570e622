"""Restore the contrast that a fill loses when overlapping patches are averaged."""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.inpainting.volume import TEXTURE_COMPONENTS, compute_features


@dataclass(frozen=True)
class ContrastParameters:
    """Each pair is for the fine and the broad band of detail."""

    band_sigmas_voxels: tuple[float, float] = 1.2, 6.0
    window_side_voxels: int = 25  # over which contrast is compared
    texture_offset: float = 0.1  # added to both sides of the contrast ratio
    max_relative_change: float = 0.3  # prevents negative undershoot beside a highlight


PARAMETERS = ContrastParameters()


def restore_contrast(
    colour: Image, tone_mapped: Image, target_texture: Image, fill_mask: Mask
) -> Image:
    """Return `colour` (height, width, 3 or 4) with its detail amplified towards `target_texture`.

    The other arrays have one element a voxel: `tone_mapped` is `colour` as uint8 RGB,
    `target_texture` holds the three texture components, and the bool `fill_mask` marks the fill.
    """
    texture = compute_features(tone_mapped, np.ones_like(fill_mask))[..., TEXTURE_COMPONENTS]
    texture_to_bands, size = np.array([[0.5, 0.5, 0], [0, 0, 1]]), colour.shape[1::-1]
    contrast, target_contrast = (
        cv2.blur(
            cv2.transform(components * fill_mask[..., None].astype(np.float32), texture_to_bands),
            (PARAMETERS.window_side_voxels,) * 2,
        )
        + PARAMETERS.texture_offset
        for components in (texture, target_texture)
    )
    # No part is amplified by more than the fill as a whole has lost.
    totals = [each[fill_mask].sum(axis=0) + 1e-6 for each in (target_contrast, contrast)]
    gains = np.clip(
        target_contrast / contrast, 1, np.maximum(totals[0] / totals[1], 1), dtype=np.float32
    )
    excess_gains, scale = cv2.resize(gains - 1, size), size[0] / fill_mask.shape[1]
    fine, broad = (  # a stack blur's radius is about 2.1 standard deviations
        cv2.stackBlur(colour, (2 * round(2.1 * sigma * scale) - 1,) * 2)
        for sigma in PARAMETERS.band_sigmas_voxels
    )
    change = excess_gains[..., :1] * (colour - fine) + excess_gains[..., 1:] * (fine - broad)
    change[..., 3:] = 0
    limit = PARAMETERS.max_relative_change * np.abs(colour)
    return np.asarray(colour + np.clip(change, -limit, limit))
