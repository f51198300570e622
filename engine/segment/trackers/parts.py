"""Recover the parts that SAM 2's top-ranked mask omits: limbs, held objects, lines and ropes.

A mask without its uncertain parts has the highest predicted IoU, and once it is memorised they do
not return. The other candidates and weak logits propose such parts, and motion verifies them.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.segment.local_motion import estimate_background_affine
from cleanplate.engine.segment.mask_ops import (
    Logits,
    compute_coverage,
    compute_distance,
    dilate_mask,
    select_lines,
    select_thick_parts,
)
from cleanplate.engine.segment.trackers.lines import continue_lines
from cleanplate.onnx_models.sam2.model import MaskPrediction


class PartParameters(NamedTuple):
    """The proposal and verification of parts. Cells are those of the logits."""

    iou_tolerance: float = 0.1  # a candidate this close to the top predicted IoU proposes parts
    ridge_side_cells: int = 5  # a ridge is narrower than this
    ridge_gain: float = 0.5  # the fraction of a ridge's height that is added to its logits
    max_ridge_logit: float = 2
    min_line_length_cells: int = 10  # a shorter ridge is texture
    weak_logit: float = -2  # a solid region above this is proposed, and needs motion
    weak_background_fraction: float = 0.3  # of the median logit; raises `weak_logit`
    edge_width_cells: float = 1.5  # candidates that differ within this of the mask add no part
    min_area_cells: int = 4
    max_area_fraction: float = 0.3  # of the mask; a larger part must be in the previous mask
    min_previous_coverage: float = 0.6  # a part with more in the previous mask needs no motion
    line_shift_cells: int = 4  # the distance by which a line may have moved in the previous mask
    min_motion_residual: float = 0.4  # 1 minus the correlation with the aligned background
    min_visible_fraction: float = 0.3  # of a part, where the background shows in both frames
    parallax_pixels: int = 2  # the misalignment that the background may have
    texture_sigma_pixels: float = 3  # structure coarser than this is ignored, at half resolution
    noise_variance: float = 8  # in squared 8-bit levels


PARTS = PartParameters()


def recover_parts(
    prediction: MaskPrediction,
    index: int,
    previous_mask: Mask,
    image: Image,
    read_previous_frame: Callable[[], tuple[Image, Mask]],
) -> Logits:
    """Return the logits of candidate `index`, raised on each verified part that adjoins it.

    `image` is the uint8 crop of `prediction`. `read_previous_frame` returns the same crop of the
    last tracked frame, and the object on it. `previous_mask` is that, aligned with the candidate.
    A part is verified if it was in that mask, or if it does not move with the background.
    """
    logits, ious = prediction.logits[index], prediction.predicted_ious
    mask = logits > 0
    union = prediction.logits[ious >= ious[index] - PARTS.iou_tolerance].max(axis=0)
    is_outside = compute_distance(mask) > PARTS.edge_width_cells
    weak_logit = max(PARTS.weak_logit, PARTS.weak_background_fraction * min(np.median(union), 0))
    is_weak = select_thick_parts(is_outside & (union > weak_logit)) & (union <= 0)
    is_weak = dilate_mask(is_weak, PARTS.edge_width_cells)
    proposal = np.where(is_weak, union - weak_logit, _raise_ridges(union))
    additions = select_components(proposal > 0, mask | previous_mask) & is_outside
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(additions.view(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    get_comparison = cache(
        lambda: _BackgroundComparison(image, proposal > 0, *read_previous_frame())
    )
    persistent = previous_mask | dilate_mask(select_lines(previous_mask), PARTS.line_shift_cells)
    verified = np.zeros_like(mask)
    for label in (1 + np.flatnonzero(areas[1:] >= PARTS.min_area_cells)).tolist():
        part: Mask = labels == label
        if statistics[label, 2:4].max() < PARTS.min_line_length_cells and (union[part] < 0).any():
            continue
        if compute_coverage(persistent & ~is_weak, part) > PARTS.min_previous_coverage:
            verified |= part
        elif areas[label] < PARTS.max_area_fraction * np.count_nonzero(mask):
            verified |= part & get_comparison().is_moving(part)
    logits = np.where(dilate_mask(verified, PARTS.edge_width_cells), proposal, logits)
    return continue_lines(logits, union, previous_mask)


def _raise_ridges(logits: Logits) -> Logits:
    """Return `logits` with narrow negative maxima raised, which is how a thin line appears."""
    kernel = np.ones((PARTS.ridge_side_cells,) * 2, np.uint8)
    ridges = cv2.morphologyEx(np.minimum(logits, 0), cv2.MORPH_TOPHAT, kernel)
    gains: Logits = PARTS.ridge_gain * ridges
    return np.asarray(logits + gains.clip(max=PARTS.max_ridge_logit))


class _BackgroundComparison:
    """Compares `image` with `other_image`, aligned by the background outside the object's `mask`.

    `other_mask` is the object in `other_image`. Masks are in cells, and textures at twice that.
    """

    def __init__(self, image: Image, mask: Mask, other_image: Image, other_mask: Mask) -> None:
        size = 2 * mask.shape[1], 2 * mask.shape[0]
        first, second = (
            cv2.resize(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA)
            for rgb in (image, other_image)
        )
        affine = estimate_background_affine(first, second, _upsample_mask(~dilate_mask(mask, 4)))
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        is_visible = _upsample_mask(~dilate_mask(other_mask, 1)).view(np.uint8)
        self._is_visible = cv2.warpAffine(is_visible, affine, size, None, flags) > 0
        second = cv2.warpAffine(second, affine, size, None, flags, cv2.BORDER_REPLICATE)
        self._texture, other_texture = (
            grey - cv2.GaussianBlur(grey, (0, 0), PARTS.texture_sigma_pixels)
            for grey in (first.astype(np.float32), second.astype(np.float32))
        )
        padded = np.pad(other_texture, PARTS.parallax_pixels, mode="edge")
        self._windows = sliding_window_view(padded, (2 * PARTS.parallax_pixels + 1,) * 2)

    def is_moving(self, part: Mask) -> bool:
        """Return whether no small shift of the background explains the texture of `part`.

        Background that the object has just uncovered always differs, so it is no evidence.
        """
        pixels = _upsample_mask(part)
        if compute_coverage(self._is_visible, pixels) < PARTS.min_visible_fraction:
            return False
        pixels &= self._is_visible
        texture, shifted = self._texture[pixels][:, None, None], self._windows[pixels]
        errors = np.square(texture - shifted).sum(axis=0)
        energies = (texture**2 + shifted**2 + PARTS.noise_variance).sum(axis=0)
        return bool((errors > PARTS.min_motion_residual * energies).all())


def _upsample_mask(mask: Mask) -> Mask:
    return mask.repeat(2, axis=0).repeat(2, axis=1)
