"""Relight the `shade` matte: a shadow or a translucent overlay, under which detail survives.

Its density is first measured in the plate alone, as a function of the depth inside the matte. The
fill refines that only where its detail matches the plate's, so inpainting and water add no error.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_float
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.remove.working_space import WorkingSpace
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class ShadeParameters:
    """Lengths are in working pixels. A density is the natural logarithm of a lit/shaded ratio."""

    context_radius: int = 32  # of the lit surroundings that are measured
    max_samples: int = 60_000  # of one component
    min_samples: int = 12  # at one depth
    min_depth_fraction: float = 0.25  # of the outline's samples, at a depth that is measured
    max_tint: float = 0.15  # of one channel's density, relative to the mean
    amplitude_sigma: float = 20.0  # over which a shadow's density may vary along its outline
    amplitude_deviation: float = 0.2  # the expected relative size of that variation
    trimmed_fraction: float = 0.15  # at each end of the samples of one depth
    max_edge_depth: int = 6  # at which a hard edge may lie inside a loose matte
    min_edge_density: float = 0.03
    min_edge_prominence: float = 4.0  # of a hard edge's slope over the median slope beside it
    min_edge_agreement: float = 0.6  # the fraction of the outline that shows a hard edge
    max_affine_error_ratio: float = 0.8  # to a pure gain's, at which an overlay has its own colour
    residual_sigmas: tuple[float, ...] = (12, 6, 3)
    residual_significance: float = 2.0  # times the variance of the lit surroundings
    fill_sigma: float = 3.0  # over which plate and fill are compared
    match_sigma: float = 8.0  # over which the match of their detail is pooled
    match_noise_floor: float = 4.0  # squared tone-mapped values
    match_loss_range: tuple[float, float] = (0.35, 0.7)  # from a full match to none
    thin_radius: int = 5  # an inpainted part this thin is interpolated from the relit plate


PARAMETERS = ShadeParameters()


class RelitPlate:
    """The plate of `space` with its shade removed, as measured in each frame alone.

    Implements Clip. It lets shaded ground be a source where no frame shows that ground lit.
    """

    def __init__(self, space: WorkingSpace) -> None:
        self._space, self._images = space, ScratchFile()

    def read_window(self, frame: int, window: Window) -> Image:
        """Return `window` of the relit plate at `frame`."""
        space = self._space
        plate, shade = space.plate.read_window(frame, window), space.masks.shade.get_window(frame)
        if (shared := shade & window).is_empty:
            return plate
        if frame not in self._images:  # threads that race here store the same pixels
            self._images[frame] = self._relight_frame(frame, shade)
        relit = convert_to_float(plate).copy()
        relit[shared.get_slices_in(window)] = self._images[frame][shared.get_slices_in(shade)]
        return relit

    def _relight_frame(self, frame: int, window: Window) -> Image:
        space = self._space
        radius, offset = PARAMETERS.context_radius * space.scale, space.black_offset / 16
        outer = space.masks.hole.get_window(frame).expand_window(radius) & space.canvas
        plate, image, known = _read_background(space, frame, outer)
        hole = space.masks.hole.read_mask(frame, outer) > 0
        shade = (space.masks.shade.read_mask(frame, outer) > 0) & known
        _, labels, stats, _ = cv2.connectedComponentsWithStats(hole.view(np.uint8))
        shade_labels = np.unique(labels[shade])
        for label in map(int, shade_labels):
            box = Window(*stats[label, :4].tolist()).expand_window(radius)
            part = (box & Window(0, 0, *outer[2:])).slices
            inside = labels[part] == label
            region = _ShadedRegion(inside, known[part], hole[part], space.scale, offset)
            image[part] = region.relight_image(image[part])
        relit = plate.copy()
        np.copyto(relit[..., : space.colour_count], image, where=shade[..., None])
        return relit[window.get_slices_in(outer)]


def refine_shade(
    space: WorkingSpace, frame: int, window: Window, fill: Image, is_inpainted: Mask
) -> tuple[Image, Image]:
    """Return the plate matched to `fill`, and `fill` with its inpainted parts joined to that.

    The plate of `space` must be a RelitPlate. All arrays cover `window`, the frame's hole, and the
    images have the plate's channels.
    """
    colours = np.s_[..., : space.colour_count]
    outer = window.expand_window(PARAMETERS.context_radius * space.scale) & space.canvas
    inner = window.get_slices_in(outer)
    plate, image, known = _read_background(space, frame, outer)
    alpha, shade = (m.read_mask(frame, outer) > 0 for m in (space.masks.alpha, space.masks.shade))
    reference = crop_or_pad(np.ascontiguousarray(fill[colours]), window, outer)
    is_inpainted = crop_or_pad(is_inpainted, window, outer)
    if (comparable := shade & known & ~is_inpainted).any():
        image = _match_fill(space, image, reference, comparable)
    if (inpainted := alpha & is_inpainted).any():
        bounds = Window.from_mask(inpainted).expand_window(4 * PARAMETERS.thin_radius * space.scale)
        part = (bounds & Window(0, 0, *outer[2:])).slices
        arrays = [each[part] for each in (image, reference, known, shade, inpainted)]
        reference, fill = reference.copy(), fill.copy()
        reference[part] = _join_inpainted(space, *arrays)
        fill[colours] = reference[inner]
    relit = plate[inner].copy()
    np.copyto(relit[colours], image[inner], where=known[inner][..., None])
    return relit, fill


def _read_background(space: WorkingSpace, frame: int, window: Window) -> tuple[Image, Image, Mask]:
    """Return the plate, its colours with zero where no background shows, and where it does."""
    plate, masks = convert_to_float(space.plate.read_window(frame, window)), space.masks
    colours = plate[..., : space.colour_count]
    covered = masks.alpha.read_mask(frame, window) | masks.keep.read_mask(frame, window)
    known = (covered == 0) & np.isfinite(colours).all(axis=-1)
    return plate, np.where(known[..., None], colours, np.float32(0)), known


@dataclass(frozen=True)
class _ShadedRegion:
    """One connected part of the hole. The masks are bool, over it and its surroundings."""

    inside: Mask
    known: Mask  # the plate shows the background, lit or not
    hole: Mask  # all parts
    scale: int
    black_offset: float

    def relight_image(self, image: Image) -> Image:
        """Return `image` (height, width, colours), with the density of this part removed."""
        if self.inside.all():
            return image
        depth = compute_distance_map(~self.inside)
        normals = np.stack(np.gradient(cv2.blur(np.pad(depth, 1, "edge"), (3, 3))))[:, 1:-1, 1:-1]
        lengths: Image = np.hypot(*normals)
        normals /= lengths.clip(1e-6)
        if (relit := self._undo_hard_edge(image, depth, normals)) is not None:
            return relit
        logarithm = self._compute_logarithm(image)
        density = self._measure_profile(logarithm, depth, normals)
        density *= self._measure_amplitude(logarithm, density, normals)
        density += self._measure_residual((logarithm + density).mean(axis=-1))[..., None]
        return np.asarray(image + (np.abs(image) + self.black_offset) * np.expm1(density))

    def _compute_logarithm(self, image: Image) -> Image:
        return np.asarray(np.log(np.abs(image) + np.float32(self.black_offset)))

    def _sample_rays(
        self, image: Image, starts: Mask, normals: Image, offsets: list[int]
    ) -> tuple[Image, tuple[Image, Image]]:
        """Return (rays, offsets, colours) along inward normals, and each ray's row and column."""
        points = np.argwhere(starts)
        points = points[:: 1 + len(points) // PARAMETERS.max_samples].T
        rays = points[..., None] + normals[:, *points, None] * np.array(offsets)
        rays, limits = np.rint(rays).astype(int), np.array(starts.shape)[:, None, None]
        valid = ((rays >= 0) & (rays < limits)).all(axis=(0, 2))
        valid[valid] = self.known[*rays[:, valid]].all(axis=1)
        return image[*rays[:, valid]], (points[0, valid], points[1, valid])

    def _undo_hard_edge(self, image: Image, depth: Image, normals: Image) -> Image | None:
        """Return `image` without a uniform overlay, or None if the outline shows no step."""
        scale, max_depth = self.scale, (PARAMETERS.max_edge_depth + 6) * self.scale
        max_depth = min(max_depth, int(depth.max()))
        outline = (depth > 0) & (depth <= 1)
        rays, _ = self._sample_rays(image, outline, normals, list(range(-3 * scale, max_depth)))
        if len(rays) < PARAMETERS.min_samples:
            return None
        logarithm = self._compute_logarithm(rays)
        steps = np.median(-np.diff(logarithm, axis=1), axis=0)  # (offsets - 1, colours)
        slopes = np.abs(steps).mean(axis=-1)
        first = last = peak = int(slopes.argmax())
        threshold = slopes[peak] / (2 * PARAMETERS.min_edge_prominence)
        while first > max(0, peak - 2 * scale) and slopes[first - 1] > threshold:
            first -= 1
        while last < min(len(slopes) - 1, peak + 2 * scale) and slopes[last + 1] > threshold:
            last += 1
        others = slopes[last + 1 :]
        jumps = logarithm[:, first] - logarithm[:, last + 1]
        jump = np.median(jumps, axis=0)
        if (
            len(others) < scale
            or peak >= (PARAMETERS.max_edge_depth + 3) * scale
            or np.abs(jump).max() < PARAMETERS.min_edge_density
            or slopes[peak] < PARAMETERS.min_edge_prominence * np.median(others)
            or np.sum(others) > np.abs(jump).mean() / 2
            or np.mean(jumps @ jump > jump @ jump / 2) < PARAMETERS.min_edge_agreement
        ):
            return None
        lit, shaded = rays[:, first], rays[:, last + 1]
        gain, lift = _fit_overlay(lit, shaded, self.black_offset)
        # Each pixel across an anti-aliased edge has its own opacity.
        opacity = np.cumsum(
            [0, *np.median(-np.diff(rays, axis=1), axis=0)[first : last + 1] @ jump]
        )
        depths = np.arange(first, last + 2) + 1 - 3 * scale
        steps_inside: Image = np.ceil(depth - 0.5)
        profile: Image = opacity / (opacity[-1] or 1)
        opacity = np.interp(steps_inside, depths, profile).clip(0, 1)
        opacity = (opacity * self.inside).astype(np.float32)[..., None]
        return np.asarray((image - opacity * lift) / (1 + opacity * (gain - 1)), np.float32)

    def _measure_profile(self, logarithm: Image, depth: Image, normals: Image) -> Image:
        """Return the density (height, width, colours) as a monotonic function of `depth`."""
        step = 2 * self.scale
        rays, points = self._sample_rays(logarithm, self.inside, normals, [-step, 0])
        differences, bins = rays[:, 0] - rays[:, 1], np.ceil(depth[points] / step)
        increments = np.zeros((int(depth.max() / step) + 2, logarithm.shape[2]))
        min_samples = PARAMETERS.min_depth_fraction * np.count_nonzero(bins == 1)
        min_samples = max(min_samples, PARAMETERS.min_samples)
        for index in range(1, len(increments)):
            samples = np.sort(differences[bins == index], axis=0)
            if len(samples) >= min_samples:
                trimmed = int(len(samples) * PARAMETERS.trimmed_fraction)
                mean = samples[trimmed:-trimmed].mean(axis=0)
                # Neighbouring samples are correlated over about `step` on each axis.
                uncertainty = samples.var(axis=0).mean() * step**2 / len(samples)
                power = np.square(mean).mean()
                increments[index] = mean * power / (power + uncertainty + 1e-12)
        profile = np.maximum.accumulate(np.cumsum(increments.mean(axis=1)))
        peak = increments[: profile.argmax() + 1].sum(axis=0)
        tint = (peak / max(profile[-1], 1e-6)).astype(np.float32)
        tint = tint.clip(1 - PARAMETERS.max_tint, 1 + PARAMETERS.max_tint)
        density = np.interp(depth / step + 0.5, np.arange(len(profile)), profile)
        density = cv2.blur(density.astype(np.float32), (step + 1, step + 1))
        return np.asarray((density * self.inside)[..., None] * tint)

    def _measure_amplitude(self, logarithm: Image, density: Image, normals: Image) -> Image:
        """Return the smooth factor (height, width, 1) on `density` that best fits its penumbra."""
        step, sigma = 2 * self.scale, PARAMETERS.amplitude_sigma * self.scale
        pair = np.stack([density.mean(axis=-1), (logarithm + density).mean(axis=-1)], axis=-1)
        rays, points = self._sample_rays(pair, self.inside, normals, [-step, 0])
        if len(rays) < PARAMETERS.min_samples:
            return np.ones_like(pair[..., :1])
        slope, error = (rays[:, 1] - rays[:, 0]).T
        deviation = 1.5 * np.median(np.abs(error)) + 1e-4
        products = np.zeros_like(pair)
        error = error.clip(-2 * deviation, 2 * deviation)
        products[points] = np.stack([-slope * error, slope * slope], axis=-1)
        products *= 1 + np.count_nonzero(self.inside) // PARAMETERS.max_samples
        means, _ = _blur_weighted(products, self.inside, sigma)
        independent_count = 4 * np.pi * (sigma / (2 * step)) ** 2
        prior = (deviation / PARAMETERS.amplitude_deviation) ** 2 / independent_count
        return np.asarray(1 + means[..., :1] / (means[..., 1:] + prior), np.float32).clip(0.5, 1.5)

    def _measure_residual(self, logarithm: Image) -> Image:
        """Return the density that remains in grey `logarithm`, beyond the ground's variation."""
        lit, shaded = self.known & ~self.hole, self.known & self.inside
        density = np.zeros_like(logarithm)
        if not lit.any():
            return density
        sigma = max(PARAMETERS.context_radius * self.scale, min(lit.shape) / 4)
        deviation = _extend_image(logarithm[..., None], lit, sigma)[..., 0] - logarithm
        for sigma in PARAMETERS.residual_sigmas:
            remaining = (deviation - density)[..., None]
            natural = _blur_masked(remaining, lit, sigma * self.scale)[lit]
            residual = _blur_masked(remaining, shaded, sigma * self.scale)[..., 0]
            ratio = np.square(natural).mean() / (np.square(residual[shaded]).mean() + 1e-12)
            density += max(1 - PARAMETERS.residual_significance * ratio, 0) * residual * shaded
        return density


def _fit_overlay(lit: Image, shaded: Image, black_offset: float) -> tuple[Image, Image]:
    """Return each colour's gain and lift, from pairs (count, colours) across an overlay's edge."""
    gain = np.median((np.abs(shaded) + black_offset) / (np.abs(lit) + black_offset), axis=0)
    lift = np.median(shaded - gain * lit, axis=0)
    errors = np.abs(shaded - gain * lit - lift).mean(axis=1)
    inliers = np.ones(len(lit), bool)
    for _ in range(3):  # the ratio of deviations, unlike a regression, is not biased by texture
        slope = np.sqrt(
            shaded[inliers].var(axis=0).sum() / (lit[inliers].var(axis=0).sum() + 1e-20)
        )
        intercept = np.median(shaded - slope * lit, axis=0)
        affine_errors = np.abs(shaded - slope * lit - intercept).mean(axis=1)
        inliers = affine_errors <= 3 * np.median(affine_errors)
    is_affine = np.median(affine_errors) < PARAMETERS.max_affine_error_ratio * np.median(errors)
    is_correlated = np.median(affine_errors) < np.abs(shaded - shaded.mean(axis=0)).mean() / 2
    if is_affine and is_correlated and slope > 0.02:
        return np.full_like(intercept, slope), intercept
    return gain, lift


def _match_fill(space: WorkingSpace, image: Image, fill: Image, mask: Mask) -> Image:
    """Return `image` with the local mean of `fill`, where their detail matches within `mask`."""
    sigma, offset = PARAMETERS.fill_sigma * space.scale, space.black_offset / 16
    shaded, lit = _blur_masked(image, mask, sigma), _blur_masked(fill, mask, sigma)
    matched = lit + (image - shaded) * (np.abs(lit) + offset) / (np.abs(shaded) + offset)
    first, second = (
        space.tone.compute_slope(lit[..., :1]) * _blur_masked(detail, mask, space.scale)
        for detail in ((each - lit).mean(axis=-1, keepdims=True) for each in (matched, fill))
    )
    energies = np.concatenate([np.square(first - second), first * first + second * second], -1)
    energies = _blur_masked(energies, mask, PARAMETERS.match_sigma * space.scale)
    loss = energies[..., 0] / (energies[..., 1] + PARAMETERS.match_noise_floor)
    low, high = PARAMETERS.match_loss_range
    weight = np.clip((high - loss) / (high - low), 0, 1) * mask
    return np.asarray(image + weight[..., None] * (matched - image))


def _join_inpainted(
    space: WorkingSpace, relit: Image, fill: Image, known: Mask, shade: Mask, inpainted: Mask
) -> Image:
    """Return `fill`, whose `inpainted` pixels were synthesised without seeing the shaded ones."""
    radius, border = PARAMETERS.thin_radius * space.scale, shade & known
    if not border.any():
        return fill
    proximity = np.clip(2 - compute_distance_map(border) / radius, 0, 1)[..., None]
    thick = dilate_mask(compute_distance_map(~inpainted) > radius, radius + space.scale)
    difference = _extend_image(relit - fill, border, space.scale)
    joined = np.where(thick[..., None], fill + difference, _extend_image(relit, known, space.scale))
    joined = np.where(fill < 0, joined, np.maximum(joined, 0))
    return np.asarray(fill + inpainted[..., None] * proximity * (joined - fill))


def _blur_weighted(image: Image, mask: Mask, sigma: float) -> tuple[Image, Image]:
    """Return the blurs of `image` within `mask` and of `mask`, at a constant cost per pixel."""
    weight, box = mask.astype(np.float32)[..., None], (2 * round(sigma) + 1,) * 2
    total = np.concatenate([image * weight, weight], axis=-1)
    for _ in range(3 if sigma > 1 else 1):
        total = cv2.blur(total, box)
    return total[..., :-1], np.maximum(total[..., -1:], 0)


def _blur_masked(image: Image, mask: Mask, sigma: float) -> Image:
    """Return the local mean of `image` (height, width, channels) within `mask` (bool)."""
    total, weight = _blur_weighted(image, mask, sigma)
    return np.asarray(total / np.maximum(weight, 1e-5))


def _extend_image(image: Image, mask: Mask, sigma: float) -> Image:
    """Return `_blur_masked`, continued by wider blurs to the pixels that are far from `mask`."""
    total, weight = _blur_weighted(image, mask, sigma)
    if sigma < max(mask.shape) and weight.min() < 0.1:
        wider = _extend_image(image, mask, 3 * sigma)
    else:
        wider = image[mask].mean(axis=0)
    return np.asarray((total + 0.02 * wider) / (weight + 0.02))
