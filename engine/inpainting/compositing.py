"""Composite the regions of a shift map at full size, and blend them in the gradient domain."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.cl_kernels.device import Device
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.grid import Grid
from cleanplate.engine.image.tone import MIN_ILLUMINATION_GAIN, ToneCurve
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.inpainting.shift_map import Region
from cleanplate.engine.motion.warp import compute_bounding_window
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, solve_poisson

# Returns channel groups (groups, height, width, 4) and the bool mask of what may be copied, over
# any window, even one that extends past the image.
ReadSource = Callable[[Window], tuple[Image, Mask]]
LANCZOS_RADIUS = 4
_Slices = tuple[slice, slice]
_NEIGHBOURS = (np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:])  # in y, then in x


@dataclass(frozen=True)
class CompositingParameters:
    """The domain in which regions are blended, and the restoration of their contrast."""

    display_knee: float = 4  # times the median: values that are not scene-linear blend additively
    # Of cross-faded regions, in compressed values. More would turn a reflection grey.
    max_estimate_change: float = 0.04
    max_seam_gradient: float = 0.02  # that is removed; spreading a stronger edge would smudge
    contrast_offset: float = 1e-6  # added to both variances, in squared compressed values


PARAMETERS = CompositingParameters()


def compress_colour(colour: Image, knee: float) -> Image:
    """Return float32 values that are linear below `knee` and logarithmic above, for blending."""
    magnitude: Image = np.abs(colour) * np.float32(1 / knee) + 1
    return np.asarray(np.copysign(np.log(magnitude), colour))


def expand_colour(compressed: Image, knee: float) -> Image:
    """The inverse of `compress_colour`."""
    magnitude: Image = np.exp(np.abs(compressed))
    magnitude -= 1
    magnitude *= knee
    return np.asarray(np.copysign(magnitude, compressed))


class Composite:
    """The weighted mean of regions over `window`. Colour is compressed until the end.

    By default seams are narrow, and blending removes their gradients. With a `detail_side` they are
    wide cross-fades instead, in which detail finer than that many pixels keeps its contrast.
    """

    def __init__(
        self, window: Window, group_count: int, tone: ToneCurve, detail_side: int = 0
    ) -> None:
        self._window, self._detail_side = window, detail_side
        self._knee = tone.knee * (1 if tone.is_scene_linear else PARAMETERS.display_knee)
        self._sums = np.zeros((group_count, *window.shape, 4), np.float32)
        self._total, self._energy = np.zeros((2, *window.shape), np.float32)
        # The weighted differences of the colour along each axis; their weight is the 4th component.
        self._gradients = np.zeros((0 if detail_side else 2, *window.shape, 4), np.float32)

    @property
    def coverage(self) -> Mask:
        """The pixels (bool) to which a region contributes."""
        return np.asarray(self._total > 0)

    def add_region(self, region: Region, read_source: ReadSource) -> None:
        """Warp the source of `region` and add it."""
        window = region.window & self._window
        if window.is_empty:
            return
        groups, is_valid = self._warp_source(region, window, read_source)
        weight: Mask = crop_or_pad(region.weight, region.window, window) * is_valid
        rows, columns = window.get_slices_in(self._window)
        weights, colour = _repeat_channels(weight), groups[0]
        for sums, group in zip(self._sums, groups, strict=True):
            weighted: Image = group * weights
            sums[rows, columns] += weighted
        self._total[rows, columns] += weight
        for gradients, (head, tail) in zip(self._gradients, _NEIGHBOURS, strict=False):
            difference: Image = _compute_difference(colour, head, tail)
            difference[..., 3] = 1
            first: Image = weights[head]
            second: Image = weights[tail]
            difference *= np.minimum(first, second)
            pairs: Image = gradients[rows, columns]
            pairs[head] += difference
        if self._detail_side:
            detail = self._extract_detail(cv2.extractChannel(colour, 1), is_valid)
            energy: Mask = weight * np.square(detail)
            self._energy[rows, columns] += energy

    def blend_into(
        self, device: Device, plate: Image, known: Mask, estimate: Image, blur_sigma: float
    ) -> Image:
        """Return channel groups that continue the colour `plate` (height, width, 4) where `known`.

        Away from those pixels, the colour tends to `estimate` (height, width, 3; NaN if unknown) at
        scales above about `blur_sigma` pixels. The result is 0 outside `coverage`.
        """
        inverse: Mask = 1 / np.maximum(self._total, 1e-20)
        groups, coverage = self._sums * _repeat_channels(inverse), self.coverage
        colour, other_channel = groups[0], groups[0, ..., 3].copy()
        divergence = self._compute_divergence(colour)
        if self._detail_side:
            self._restore_contrast(colour, self._energy * inverse)
        is_fixed: Mask = known & coverage
        target = compress_colour(cv2.cvtColor(estimate, cv2.COLOR_RGB2RGBA), self._knee)
        has_target: Mask = np.isfinite(target[..., 0]) & coverage
        change = _average_valid(target - colour, has_target, round(5 * blur_sigma))
        if self._detail_side:
            change = change.clip(-PARAMETERS.max_estimate_change, PARAMETERS.max_estimate_change)
        cv2.copyTo(compress_colour(plate, self._knee) - colour, is_fixed.view(np.uint8), change)
        weights: Mask = has_target * np.float32((3 * blur_sigma) ** -2) + np.float32(1e-8)
        weights[is_fixed] = CONSTRAINT_WEIGHT
        diagonal = _repeat_channels(weights)
        right_hand_side = device.upload_array(diagonal * change + divergence)
        solution = solve_poisson(device, device.upload_array(diagonal), None, right_hand_side, 2)
        blended = expand_colour(_limit_darkening(colour + solution, colour), self._knee)
        groups[0] = _mask_image(blended, coverage)
        groups[0, ..., 3] = other_channel
        return np.asarray(groups)

    def _restore_contrast(self, colour: Image, expected_energy: Image) -> None:
        """Amplify the detail of `colour`, in place, to the mean energy of its regions' detail."""
        detail = self._extract_detail(colour, self.coverage)
        expected, actual = (
            cv2.blur(energy, (self._detail_side,) * 2) + PARAMETERS.contrast_offset
            for energy in (expected_energy, np.square(detail[..., 1]))
        )
        ratio: Image = cv2.divide(expected, actual)
        gain: Image = np.sqrt(ratio.clip(1))
        colour += detail * _repeat_channels(gain - 1)

    def _warp_source(
        self, region: Region, window: Window, read_source: ReadSource
    ) -> tuple[Image, Mask]:
        """Return the finite channel groups over `window`, and where they are valid."""
        grid = Grid(window, 1).nodes
        positions = cv2.transform(grid, region.transform)
        if region.displacement is not None:
            positions += region.displacement[window.get_slices_in(region.window)]
        shift = np.rint(positions[0, 0] - grid[0, 0])
        is_exact = np.array_equal(positions, grid + shift)
        bounds = compute_bounding_window(positions, LANCZOS_RADIUS)
        bounds = window.translate_window(*shift.astype(int).tolist()) if is_exact else bounds
        groups, is_valid = read_source(bounds)
        groups = np.stack([_mask_image(group, is_valid) for group in groups])
        other_channel = groups[0, ..., 3].copy()
        groups[0] = compress_colour(groups[0], self._knee)
        groups[0, ..., 3] = other_channel
        if is_exact:
            return groups, is_valid
        positions -= np.array(bounds[:2], np.float32)

        def warp_image(image: Image, interpolation: int) -> Image:
            return cv2.remap(image, positions, None, interpolation)

        # Only colour is interpolated, and only away from masked pixels.
        warped = np.stack([warp_image(group, cv2.INTER_NEAREST) for group in groups])
        interior = cv2.erode(is_valid.view(np.uint8), np.ones((2 * LANCZOS_RADIUS - 1,) * 2))
        colour = _limit_darkening(warp_image(groups[0], cv2.INTER_LANCZOS4), warped[0])
        colour[..., 3] = warped[0, ..., 3]
        cv2.copyTo(colour, warp_image(interior, cv2.INTER_NEAREST), warped[0])
        return warped, warp_image(is_valid.view(np.uint8), cv2.INTER_NEAREST).view(bool)

    def _compute_divergence(self, colour: Image) -> Image:
        """Return the right-hand side that cancels the gradients which seams add to `colour`."""
        divergence = np.zeros_like(colour)
        for gradients, (head, tail) in zip(self._gradients, _NEIGHBOURS, strict=False):
            sums: Image = gradients[head]
            weight: Image = sums[..., 3:].repeat(4, axis=2)
            excess: Image = sums - _compute_difference(colour, head, tail) * weight
            excess /= np.maximum(weight, 1e-20)
            excess = excess.clip(-PARAMETERS.max_seam_gradient, PARAMETERS.max_seam_gradient)
            divergence[head] -= excess
            divergence[tail] += excess
        divergence[..., 3] = 0
        return divergence

    def _extract_detail(self, image: Image, is_valid: Mask) -> Image:
        return _mask_image(image - _average_valid(image, is_valid, self._detail_side), is_valid)


def _repeat_channels(weight: Mask) -> Image:
    """Return `weight` as four channels, since numpy broadcasts slowly along a short last axis."""
    return cv2.merge([weight] * 4)


def _compute_difference(colour: Image, head: _Slices, tail: _Slices) -> Image:
    first: Image = colour[head]
    return np.asarray(colour[tail] - first)


def _limit_darkening(colour: Image, original: Image) -> Image:
    """Return `colour`, kept positive where `original` is, as in `correct_illumination`."""
    bounded: Image = np.maximum(colour, MIN_ILLUMINATION_GAIN * original)
    return np.where(original < 0, colour, bounded)


def _mask_image(image: Image, is_valid: Mask) -> Image:
    """Return a copy of `image` that is 0 outside the bool `is_valid`, even if it is NaN there."""
    return cv2.copyTo(image, np.ascontiguousarray(is_valid).view(np.uint8))


def _average_valid(image: Image, is_valid: Mask, side: int) -> Image:
    """Return the local mean of `image` over `is_valid`, weighted by a tent `side` pixels wide."""
    size = (side | 1,) * 2
    total = cv2.stackBlur(is_valid.astype(np.float32), size).clip(1e-3)
    mean = cv2.stackBlur(_mask_image(image, is_valid), size)
    return cv2.divide(mean, _repeat_channels(total) if image.ndim == 3 else total)
