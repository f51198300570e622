"""Refine each candidate offset to an affine transform, so that lines meet in perspective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.inpainting.candidates import Candidates
from cleanplate.engine.inpainting.descriptors import blur_known, pad_to_multiple
from cleanplate.engine.inpainting.tiles import Tiles

Transforms = NDArray[np.float64]  # (count, 2, 3): from a position in the hole to its source


@dataclass(frozen=True)
class AlignmentParameters:
    """Lengths are in voxels."""

    samples_per_voxel: int = 2  # on each axis, at most
    blur_sigmas: tuple[float, ...] = 0.7, 0.3  # coarse to fine
    step_count: int = 3  # of Gauss-Newton, at each blur
    outlier_difference: float = 12.0  # in tone-mapped values
    translation_stiffness: float = 0.1  # the cost of a voxel, relative to the mean squared residual
    linear_stiffness: float = 40.0  # the same for a unit change of the linear part
    max_linear_change: float = 0.25


PARAMETERS = AlignmentParameters()


class SourceGradients(NamedTuple):
    """Each source's blurred luma, its x and y derivatives, and 1 where it is known."""

    zoom: int  # pixels of these images for each voxel
    levels: list[list[Image]]  # by blur, coarse to fine, then by source; the first has the hole


def convert_offsets(offsets: NDArray[Any]) -> Transforms:
    """Return the transforms that translate by `offsets` (count, 2)."""
    return np.concatenate([np.tile(np.eye(2), (len(offsets), 1, 1)), offsets[..., None]], axis=2)


def rescale_transforms(transforms: Transforms, scale: float) -> Transforms:
    """Return `transforms` for images that are `scale` times as large."""
    result, centre = transforms.copy(), (scale - 1) / 2
    result[..., 2] = scale * transforms[..., 2] + centre * (1 - transforms[..., :2].sum(axis=-1))
    return result


def sample_sources(
    sources: Sequence[Image], source_indices: NDArray[Any], transforms: Transforms, points: Image
) -> Image:
    """Return (transforms, points, channels), interpolated bilinearly; 0 outside a source."""
    x, y = points.astype(np.float32).T
    matrices = transforms.astype(np.float32)[..., None]
    positions = matrices[:, :, 0] * x + matrices[:, :, 1] * y + matrices[:, :, 2]
    samples = np.empty((len(transforms), len(points), sources[0].shape[2]), np.float32)
    for index in np.unique(source_indices):
        is_selected = source_indices == index
        for start in range(0, len(points), 1 << 14):  # remap limits the width of its map
            columns = slice(start, start + (1 << 14))
            x_map, y_map = (
                np.ascontiguousarray(positions[is_selected, axis, columns]) for axis in (0, 1)
            )
            samples[is_selected, columns] = cv2.remap(
                sources[index], x_map, y_map, cv2.INTER_LINEAR
            )
    return samples


def differentiate_sources(
    lumas: Sequence[Image], known_masks: Sequence[Mask], scale: int
) -> SourceGradients:
    """Return the images for alignment, from full-size `lumas` and voxels of `scale` pixels."""
    zoom = min(scale, PARAMETERS.samples_per_voxel)
    size = [-(-length // scale) * zoom for length in lumas[0].shape[::-1]]

    def resize_image(image: Image) -> Image:
        return cv2.resize(pad_to_multiple(image, scale), size, interpolation=cv2.INTER_AREA)

    pairs = [
        (resize_image(luma), resize_image(known) > 0.999)
        for luma, known in zip(lumas, known_masks, strict=True)
    ]
    sigmas = PARAMETERS.blur_sigmas
    return SourceGradients(
        zoom, [[_compute_gradients(*p, s * zoom) for p in pairs] for s in sigmas]
    )


def align_candidates(
    gradients: SourceGradients, candidates: Candidates, tiles: Tiles
) -> Transforms:
    """Return the transforms, in voxels, that best match each anchor's ring."""
    zoom = gradients.zoom
    ring_starts, sizes = tiles.starts[: tiles.ring_tile_count], tiles.sizes[: tiles.ring_tile_count]
    voxels = tiles.points[: tiles.ring_point_count]
    # Two samples a voxel, at diagonal positions.
    points = (np.repeat(voxels, 2, axis=0) + np.tile([[0.25], [0.75]], (len(voxels), 1))) * zoom
    points = np.floor(points).astype(np.float32)
    ring_starts, sizes = 2 * ring_starts, 2 * sizes
    anchor = np.repeat(candidates.ring_weights / sizes, sizes, axis=1).astype(np.float32) + 1e-9
    anchor /= anchor.sum(axis=1, keepdims=True)
    centres = np.einsum("kn,nd->kd", anchor, points)
    relative = points - centres[:, None]
    transforms = rescale_transforms(convert_offsets(candidates.offsets), zoom)
    row = [PARAMETERS.linear_stiffness] * 2 + [PARAMETERS.translation_stiffness / zoom**2]
    stiffness, change = np.tile(row, 2), np.zeros((len(transforms), 6))
    identity, current = convert_offsets(np.zeros((1, 2))), transforms

    for sources in gradients.levels:
        target = sample_sources(sources, np.zeros(1, int), identity, points)
        for _ in range(PARAMETERS.step_count):
            samples = sample_sources(sources, candidates.source_indices, current, points)
            is_valid = samples[..., 3] * target[..., 3] > 0.999
            residual = (target[..., 0] - samples[..., 0]) * is_valid
            counts = np.add.reduceat(is_valid, ring_starts, axis=1, dtype=np.float32) + 1e-6
            means = np.add.reduceat(residual, ring_starts, axis=1) / counts
            residual -= np.repeat(means, sizes, axis=1)
            weight = anchor * is_valid / (1 + np.square(residual / PARAMETERS.outlier_difference))
            dx, dy = ((samples[..., axis] + target[..., axis]) / 2 for axis in (1, 2))
            x, y = relative[..., 0], relative[..., 1]
            jacobian = np.stack([dx * x, dx * y, dx, dy * x, dy * y, dy], axis=1)
            weighted = jacobian * weight[:, None]
            prior = (np.sum(weight * residual * residual, axis=1, keepdims=True) + 1) * stiffness
            hessian = weighted @ jacobian.transpose(0, 2, 1) + prior[:, None] * np.eye(6)
            gradient = np.einsum("kin,kn->ki", weighted, residual) - prior * change
            change += np.linalg.solve(hessian, gradient[..., None])[..., 0]
            update = change.reshape(-1, 2, 3)
            limit = PARAMETERS.max_linear_change
            update[..., :2] = update[..., :2].clip(-limit, limit)
            current = transforms + update
            current[..., 2] -= np.einsum("kij,kj->ki", update[..., :2], centres)
    return rescale_transforms(current, 1 / zoom)


def _compute_gradients(luma: Image, known: Mask, sigma: float) -> Image:
    """Return (height, width, 4): the blurred `luma`, its x and y derivatives, and `known`."""
    smooth = blur_known(luma, known, sigma)
    dx, dy = (cv2.Scharr(smooth, cv2.CV_32F, *order, scale=1 / 32) for order in ((1, 0), (0, 1)))
    return cv2.merge([smooth, dx, dy, known.astype(np.float32)])
