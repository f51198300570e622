"""Correct a fill from a view stack: outvote its ghosts, and composite the rigid layers over it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.cl_kernels.ops import stack
from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.image.window import Window, crop_or_pad
from cleanplate.engine.motion.rigid_parts import RigidLayer
from cleanplate.engine.motion.view_stack import ViewStack, create_pixel_points
from cleanplate.engine.motion.warp import Homography, compute_bounding_window
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.results import PackedImage
from cleanplate.engine.remove.sampling.region import FillRegion
from cleanplate.engine.remove.views import ViewReader


@dataclass(frozen=True)
class ConsensusParameters:
    """A view has 1 / (4 + its distance in frames) votes. Lengths are in working pixels."""

    cover_radius: int = 1  # around a layer, in which a view does not show the background
    covered_weight: float = 0.02  # of such a sample
    unlocated_weight: float = 0.5  # of a view in which a layer was lost
    occluder_penalty: float = 0.8  # the fraction of its votes that a moving occluder loses
    majority: float = 1.1  # the ratio of votes by which the consensus must beat the fill
    vote_floor: float = 0.03
    replacement_gain: float = 6.0
    unseen_votes: float = 0.005  # with fewer, a layer covers the pixel in every view
    max_unseen_radius: int = 7  # of such a region; a wider one would be a visible blur
    min_difference: float = 6.0  # tone-mapped; a layer that differs less from the fill is not used
    min_weight: float = 0.02  # of a view at a pixel, relative to all views


PARAMETERS = ConsensusParameters()
_REMAP_WIDTH = 1024  # OpenCV limits the sides of a map


class Overlay(NamedTuple):
    """An image to composite over a fill. The arrays cover the fill region's window."""

    colour: PackedImage
    alpha: Mask
    grain_fraction: Mask
    source_frames: list[int]


class StackSampler:
    """Samples the views of `views` over `region.window`, at full size."""

    def __init__(
        self, region: FillRegion, reader: ViewReader, views: ViewStack, grain: Grain
    ) -> None:
        self._region, self._views, self._grain = region, views, grain
        space = region.space
        self._padded = region.grid.window  # of whole working pixels, unlike `region.window`
        window = space.convert_to_working(self._padded)
        self._window = window.translate_window(-views.window.x, -views.window.y)
        self._from_canvas = np.linalg.inv(reader.get_canvas_matrix(views.window))
        self._to_canvas = reader.get_canvas_matrix(Window(0, 0, 0, 0)) @ views.to_frames
        self._target = self._reduce_image(
            region.grid.upsample_field(region.target_cells.astype(np.float32), region.window)
        )

    def outvote_background(self, fill: Image, layers: Sequence[RigidLayer]) -> tuple[Overlay, Mask]:
        """Return the background where most views contradict `fill` (height, width, 4).

        Also returns the pixels (bool) of narrow regions that `layers` cover in every view.
        """
        views, points = self._views, create_pixel_points(self._window)
        priors = np.empty((len(views.times), *self._window.shape), np.float32)
        priors[0], priors[1:] = 0, self._target > 0
        covers = [dilate_mask(layer.alpha, PARAMETERS.cover_radius) for layer in layers]
        for index in range(1, len(priors)):
            positions = views.map_background(index, points)
            priors[index] *= 1 - PARAMETERS.occluder_penalty * self._sample_occlusion(
                index, positions
            )
            for layer, cover in zip(layers, covers, strict=True):
                if not layer.is_located[index]:
                    priors[index] *= PARAMETERS.unlocated_weight
                    continue
                in_target = cv2.perspectiveTransform(positions, np.linalg.inv(layer.warps[index]))
                covered = cv2.remap(cover, in_target, None, cv2.INTER_LINEAR)
                priors[index] *= 1 - (1 - PARAMETERS.covered_weight) * covered
        consensus = stack.find_consensus(
            views.following_background, None, self._window, priors, self._map_tones(fill)
        )
        lead: Image = consensus.votes - PARAMETERS.majority * consensus.estimate_votes
        lead = cv2.blur(lead / (consensus.total_votes + PARAMETERS.vote_floor), (3, 3))
        lead = cv2.GaussianBlur(dilate_mask(lead, 1), (0, 0), 1.5)
        alpha: Image = np.clip(PARAMETERS.replacement_gain * lead, 0, 1)
        unseen: Mask = (consensus.total_votes > 0) & (
            consensus.total_votes < PARAMETERS.unseen_votes
        )
        radius = PARAMETERS.max_unseen_radius
        unseen &= ~dilate_mask(~dilate_mask(~unseen, radius), 2 * radius)
        unseen = self._enlarge_image(unseen.astype(np.float32)) > 0.5
        return self._sample_views(None, consensus.weights, alpha), unseen

    def sample_layer(self, layer: RigidLayer, fill: Image) -> Overlay:
        """Return `layer` where it differs from `fill` (height, width, 4), which is behind it."""
        alpha: Image = crop_or_pad(layer.alpha, self._views.bounds, self._window) * self._target
        priors: Image = np.multiply.outer(layer.qualities.astype(np.float32), alpha > 0)
        priors[0], estimate = 0, self._map_tones(fill)
        consensus = stack.find_consensus(
            self._views.following_camera, layer.warps, self._window, priors, estimate
        )
        # The fill has dense motion and matched sharpness, so it is better where they nearly agree.
        difference: Image = consensus.colour - estimate[..., :3]
        squared: Image = cv2.transform(difference * difference, np.ones((1, 3)) / 3)
        squared = cv2.blur(
            dilate_mask(cv2.blur(squared * alpha * (consensus.votes > 0), (5, 5)), 3), (7, 7)
        )
        alpha = alpha * np.clip(np.sqrt(np.abs(squared)) / PARAMETERS.min_difference - 1, 0, 1)
        return self._sample_views(layer.warps, consensus.weights, alpha)

    def enlarge_alpha(self, layers: Sequence[RigidLayer], radius: int) -> Mask:
        """Return the union of `layers`, dilated by `radius` working pixels, over the region."""
        union: Image = np.max([layer.alpha for layer in layers], axis=0)
        union = cv2.dilate(union, np.ones((2 * radius + 1,) * 2, np.uint8))
        return self._enlarge_image(crop_or_pad(union, self._views.bounds, self._window))

    def _sample_occlusion(self, index: int, positions: Points) -> Image | float:
        """Return the occlusion (0 to 1) that flow has found at stabilised `positions` of a view."""
        images, frame = self._region.images, self._views.frame + int(self._views.times[index])
        if frame not in images.occluders.occlusion:
            return 0
        positions = cv2.perspectiveTransform(positions, self._to_canvas[index])
        return images.space.canvas_grid.sample_field(images.occluders.occlusion[frame], positions)

    def _sample_views(self, warps: Homography | None, weights: Image, alpha: Image) -> Overlay:
        """Return the mean of the views under `weights` (views, height, width; working scale)."""
        region, views = self._region, self._views
        images, shape = region.images, region.window.shape
        colour = np.zeros((len(images.channel_order), shape[0] * shape[1], 4), np.float32)
        total, noise = np.zeros((2, shape[0] * shape[1]), np.float32)
        sums: Image = np.maximum(weights.sum(axis=0), np.float32(1e-12))
        weights = weights * ((alpha > 0) / sums)
        source_frames, pixels = [], create_pixel_points(region.window).reshape(-1, 2)
        for index in np.flatnonzero(weights.max(axis=(1, 2)) > PARAMETERS.min_weight).tolist():
            weight = self._enlarge_image(weights[index]).ravel()
            if not len(selected := np.flatnonzero(weight > PARAMETERS.min_weight)):
                continue
            positions = self._map_pixels(warps, index, pixels[selected])
            frame = views.frame + int(views.times[index])
            image = images.load_image(frame, compute_bounding_window(positions, 4))
            samples = images.sample_groups(image, positions)
            is_valid: Mask = np.isfinite(samples[0, :, 0])
            selected, samples = selected[is_valid], samples[:, is_valid]
            slope = region.space.tone.compute_slope(samples[0, :, :3])
            samples[0, :, :3] += views.views.offsets[index] / slope
            weight = weight[selected]
            colour[:, selected] += weight[:, None] * samples
            total[selected] += weight
            fraction = self._grain.compute_resampled_fraction(positions[None, ::64])
            noise[selected] += weight * weight * fraction
            source_frames.append(frame)
        inverse = np.divide(1, total, out=np.zeros_like(total), where=total > 0)
        colour *= inverse[:, None]
        return Overlay(
            colour.reshape(-1, *shape, 4),
            self._enlarge_image(alpha) * (total > 0).reshape(shape),
            (noise * inverse * inverse).reshape(shape),
            source_frames,
        )

    def _map_pixels(self, warps: Homography | None, index: int, pixels: Points) -> Points:
        """Return the canvas positions in view `index` of canvas `pixels` (count, 2)."""
        points = np.resize(pixels, (-(-len(pixels) // _REMAP_WIDTH), _REMAP_WIDTH, 2))
        points = cv2.perspectiveTransform(points, self._from_canvas)
        matrix = self._to_canvas[index]
        if warps is None:
            points = self._views.map_background(index, points)
        else:
            matrix = matrix @ warps[index]
        return cv2.perspectiveTransform(points, matrix).reshape(-1, 2)[: len(pixels)]

    def _map_tones(self, fill: Image) -> Image:
        return self._region.space.tone.map_values(self._reduce_image(fill)).clip(0, 255)

    def _reduce_image(self, image: Image) -> Image:
        padded = crop_or_pad(image, self._region.window, self._padded)
        return cv2.resize(padded, self._window[2:], interpolation=cv2.INTER_AREA)

    def _enlarge_image(self, image: Image) -> Image:
        return crop_or_pad(cv2.resize(image, self._padded[2:]), self._padded, self._region.window)
