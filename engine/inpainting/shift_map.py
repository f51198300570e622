"""Divide a hole into a few large regions, each copied from one place with one transform."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import compute_distance_map
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.alignment import Transforms, convert_offsets, rescale_transforms
from cleanplate.engine.inpainting.candidates import Candidates, Guide, find_candidates
from cleanplate.engine.inpainting.descriptors import FEATURE_COUNT, TEXTURE_FEATURES
from cleanplate.engine.inpainting.labelling import label_hole
from cleanplate.engine.inpainting.tiles import Tiles, divide_into_tiles
from cleanplate.engine.inpainting.volume import compute_padded_window
from cleanplate.engine.poisson import interpolate_field


@dataclass(frozen=True)
class ShiftMapParameters:
    """The extent of the search. Lengths are in voxels."""

    search_depths: float = 6  # the search radius, in depths of the hole
    search_margin: int = 24  # added to that
    max_search_costs: int = 16_000_000  # tiles times offsets; the radius shrinks to keep to this
    overlap: int = 3  # by which a region extends beyond its feather, with a negligible weight


PARAMETERS = ShiftMapParameters()


class Region(NamedTuple):
    """One part of a hole, in pixels."""

    window: Window
    weight: Mask  # float32 over `window`; only its ratio to the other regions' weights matters
    source_index: int
    transform: NDArray[np.float64]  # (2, 3): from a position in the hole to one in the source
    displacement: Image | None = None  # (height, width, 2), added to the transformed positions


@dataclass(frozen=True)
class ShiftMap:
    """The arrays have an element for each voxel of the searched image."""

    labels: NDArray[np.intp]  # an index of `transforms`; -1 outside the hole or without a source
    source_indices: NDArray[np.intp]
    transforms: Transforms  # in voxels
    consensus: Image  # the expected descriptors
    # By label: a window of voxels, and the displacement (rows, columns, 2) over it.
    displacements: Mapping[int, tuple[Window, Image]] = field(default_factory=dict)

    def list_regions(self, scale: int, feather: float) -> Iterator[Region]:
        """Yield the regions for voxels of `scale` pixels, blurred by `feather` voxels."""
        transforms, bounds = rescale_transforms(self.transforms, scale), self.labels.shape[::-1]
        radius = PARAMETERS.overlap + round(2 * feather)
        for label in np.unique(self.labels[self.labels >= 0]).tolist():
            window = Window.from_mask(self.labels == label).expand_window(radius)
            mask = crop_or_pad(self.labels, Window(0, 0, *bounds), window, -1) == label
            core, overlap = (
                cv2.GaussianBlur(mask.astype(np.float32), (2 * radius + 1,) * 2, sigma)
                for sigma in (feather, radius / 2)
            )
            weight = np.square(cv2.resize(core + 1e-3 * overlap, None, fx=scale, fy=scale))
            displacement = None
            if label in self.displacements:
                data_window, voxels = self.displacements[label]
                voxels = scale * crop_or_pad(voxels, data_window, window)
                displacement = cv2.resize(voxels, None, fx=scale, fy=scale)
            window, index = Window(*(scale * n for n in window)), int(self.source_indices[label])
            yield Region(window, weight, index, transforms[label], displacement)


def measure_depth(hole: Mask) -> float:
    """Return the greatest distance from a pixel of the bool `hole` to one outside it."""
    known = ~hole[compute_padded_window(hole, 1).slices]
    return float(compute_distance_map(known).max()) if known.any() else max(hole.shape)


def select_scale(hole: Mask, hole_side: int) -> int:
    """Return the voxel size, in pixels, at which `hole` has about `hole_side` squared voxels."""
    return max(1, round(math.sqrt(np.count_nonzero(hole)) / hole_side))


def compute_search_radius(depth: float, scale: int) -> int:
    """Return how far sources are sought for a hole of `depth`. All three are in pixels."""
    return round(PARAMETERS.search_depths * depth + PARAMETERS.search_margin * scale)


def solve_shift_map(
    device: Device,
    sources: Image,
    source_penalties: Sequence[float],
    hole: Mask,
    guide: Guide | None,
    align_candidates: Callable[[Candidates, Tiles], Transforms] | None,
    check_cancelled: Callable[[], None],
) -> ShiftMap | None:
    """Return the shift map of the bool `hole`, or None if nothing around it may be copied.

    `sources` is (count, rows, columns, 8): descriptors, then 1 where a voxel may be copied. The
    hole is in the first. `source_penalties` raise the cost of each by a fraction. Without
    `align_candidates`, regions are translated by whole voxels.
    """
    target, known = sources[0, ..., :FEATURE_COUNT], sources[0, ..., FEATURE_COUNT] > 0
    tiles = divide_into_tiles(np.ascontiguousarray(target[..., 0]), hole, known)
    if tiles is None:
        return None
    if guide:  # an estimate is smoother than the truth, so its texture is only a lower bound
        descriptors, crop = (
            guide.descriptors.copy(),
            Window(*cv2.boundingRect(tiles.points.astype(np.int32))).slices,
        )
        texture = descriptors[*crop, TEXTURE_FEATURES]
        expected = interpolate_field(device, target[*crop, TEXTURE_FEATURES], 0.1 * known[crop])
        np.maximum(texture, expected, out=texture)
        guide = Guide(descriptors, guide.confidence)
    max_radius = np.sqrt(PARAMETERS.max_search_costs / (len(tiles.sizes) * len(sources))) / 2
    radius = min(compute_search_radius(tiles.depth, 1), int(max_radius))
    check_cancelled()
    candidates = find_candidates(device, tiles, target, sources, source_penalties, guide, radius)
    check_cancelled()
    transforms = convert_offsets(candidates.offsets)
    if align_candidates:
        transforms = align_candidates(candidates, tiles)
    indices = candidates.source_indices
    labelling = label_hole(tiles, target, sources, indices, transforms, guide, check_cancelled)
    labels, consensus = np.full(hole.shape, -1), target.copy()
    x, y = tiles.points[tiles.ring_point_count :].T
    labels[y, x], consensus[y, x] = labelling
    return ShiftMap(labels, indices, transforms, consensus) if labels.max() >= 0 else None
