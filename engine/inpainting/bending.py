"""Bend each region smoothly, so that an edge which crosses a seam has no step."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.alignment import SourceGradients, rescale_transforms
from cleanplate.engine.inpainting.descriptors import blur_known, reduce_image
from cleanplate.engine.inpainting.shift_map import ShiftMap
from cleanplate.engine.poisson import solve_poisson


@dataclass(frozen=True)
class BendingParameters:
    """Lengths are in voxels."""

    band_sigma: float = 1.5  # of the band along a seam in which its two sides are compared
    bias_sigma: float = 3.0  # differences of brightness above this scale are ignored
    data_weight: float = 1.0  # relative to the smoothness of the displacement
    noise_difference: float = 12.0  # in tone-mapped values: weaker edges bend nothing
    rest_weight: float = 0.002  # draws the displacement to 0
    smoothing_sigma: float = 3.0  # of the displacement
    step_count: int = 2  # at each blur
    margin: int = 6  # round each region


PARAMETERS = BendingParameters()


def bend_regions(device: Device, shift_map: ShiftMap, gradients: SourceGradients) -> ShiftMap:
    """Return `shift_map` with displacements that align its regions and the plate."""
    zoom, labels = gradients.zoom, shift_map.labels
    transforms = rescale_transforms(shift_map.transforms, zoom)
    bounds = Window(0, 0, *labels.shape[::-1])
    extent = Window.from_mask(labels >= 0).expand_window(PARAMETERS.margin)
    regions = {}
    for label in np.unique(labels[labels >= 0]).tolist():
        voxels = Window.from_mask(labels == label).expand_window(PARAMETERS.margin)
        mask = crop_or_pad(labels, bounds, voxels, -1) == label
        regions[label] = _BentRegion(voxels, extent, mask, transforms[label], zoom)
    plate_band = _compute_band(crop_or_pad(labels, bounds, extent, 0) < 0, zoom)
    for sources in gradients.levels:
        window = Window(*(zoom * length for length in extent))
        plate = crop_or_pad(sources[0], Window(0, 0, *sources[0].shape[1::-1]), window)
        weight: Mask = plate_band * (plate[..., 3] > 0.999)
        sums: Image = plate * weight[..., None]
        for label, region in regions.items():
            sums[region.slices] += region.sample_source(sources[shift_map.source_indices[label]])
        for _ in range(PARAMETERS.step_count):
            for label, region in regions.items():
                others = sums[region.slices]
                others -= region.weighted_samples
                region.update_displacement(device, others)
                others += region.sample_source(sources[shift_map.source_indices[label]])
    displacements = {label: (r.voxels, r.displacement / zoom) for label, r in regions.items()}
    return ShiftMap(
        labels, shift_map.source_indices, shift_map.transforms, shift_map.consensus, displacements
    )


def _compute_band(mask: Mask, zoom: int) -> Mask:
    blurred = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), PARAMETERS.band_sigma)
    return cv2.resize(blurred, None, fx=zoom, fy=zoom)


class _BentRegion:
    """One region's displacement: for each voxel, in the pixels of the gradient images."""

    def __init__(
        self, voxels: Window, extent: Window, mask: Mask, transform: Image, zoom: int
    ) -> None:
        self.voxels, self._zoom, self._band = voxels, zoom, _compute_band(mask, zoom)
        window = Window(*(zoom * length for length in voxels))
        self.slices = window.translate_window(-zoom * extent.x, -zoom * extent.y).slices
        self._positions = cv2.transform(Grid(window, 1).nodes, transform)
        self.displacement: Image = np.zeros((*voxels.shape, 2), np.float32)
        self._samples: Image = np.zeros((*window.shape, 4), np.float32)
        self.weighted_samples: Image = self._samples

    def sample_source(self, source: Image) -> Image:
        """Warp `source`, and return it multiplied by its weight, which is the 4th component."""
        positions = self._positions + cv2.resize(self.displacement, self._band.shape[::-1])
        self._samples = cv2.remap(source, positions, None, cv2.INTER_LINEAR)
        weight = self._band * (self._samples[..., 3] > 0.999)
        weighted: Image = self._samples * weight[..., None]
        self.weighted_samples = weighted
        return weighted

    def update_displacement(self, device: Device, others: Image) -> None:
        """Take one Gauss-Newton step towards `others`, the sum of their weighted samples."""
        total = np.maximum(others[..., 3], 0)
        weight, mean = total * self.weighted_samples[..., 3], others / (total[..., None] + 1e-4)
        residual = mean[..., 0] - self._samples[..., 0]
        residual -= blur_known(residual, weight, PARAMETERS.bias_sigma * self._zoom)
        # Only an edge that both sides show is evidence of a displacement.
        own, other = self._samples[..., 1:3], mean[..., 1:3]
        gradient = (own + other) / 2
        dx, dy = gradient[..., 0], gradient[..., 1]
        agreement = np.einsum("yxd,yxd->yx", own, other).clip(0) / (dx * dx + dy * dy + 1e-3)
        weight *= PARAMETERS.data_weight * agreement
        weight /= PARAMETERS.noise_difference**2 + np.square(residual) / 4
        products: Sequence[Image] = dx * dx, dy * dy, dx * dy, dx * residual, dy * residual
        xx, yy, xy, x, y = (reduce_image(weight * product, self._zoom) for product in products)
        u, v = self.displacement[..., 0], self.displacement[..., 1]
        diagonal = cv2.merge([xx, yy, xx, yy]) + np.float32(PARAMETERS.rest_weight)
        right_hand_side = cv2.merge([x + xx * u + xy * v, y + xy * u + yy * v] * 2)
        system = [
            device.upload_array(array, np.float32) for array in (diagonal, xy, right_hand_side)
        ]
        solution = np.ascontiguousarray(
            solve_poisson(device, system[0], system[1], system[2])[..., :2]
        )
        self.displacement = cv2.GaussianBlur(solution, (0, 0), PARAMETERS.smoothing_sigma)
