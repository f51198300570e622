"""Reconstruct the colour and alpha of a foreground layer: a kept object or a moving occluder."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.poisson import CONSTRAINT_WEIGHT, interpolate_field
from cleanplate.engine.remove.results import FusedLayer, PackedImage
from cleanplate.engine.remove.sampling.region import FillRegion


class RingWeights(NamedTuple):
    """The influence of the nearby ring on the foreground's alpha."""

    vote_weight: float  # of the ring's log error ratio, against the sources' labels
    radius: float  # working pixels
    smooth_penalty: float  # the factor on the ring error of a smooth interpolation


@dataclass(frozen=True)
class ForegroundParameters:
    """A keep matte gives an exact outline; an occluder's is only estimated from flow."""

    kept: RingWeights = RingWeights(1.5, 2, 8)  # noqa: RUF009 - immutable
    occluder: RingWeights = RingWeights(4, 3.5, 1.5)  # noqa: RUF009
    mislabelled_fraction: float = 0.2  # of the ring, at which the ring gets its full vote


PARAMETERS = ForegroundParameters()


def reconstruct_foreground(
    region: FillRegion, plate: PackedImage, background: Image, ring: Mask, layer: FusedLayer
) -> tuple[PackedImage, Mask]:
    """Return the foreground's colour and alpha. All images cover `region.window`.

    `background` (height, width, 4) is the fill behind it, and `ring` (bool) where that can be
    compared with `plate`. Where `layer` is missing or fits badly, the plate is interpolated.
    """
    space = region.space
    weights = PARAMETERS.kept if space.has_keep_matte else PARAMETERS.occluder
    known = np.isfinite(plate[0, ..., 0])
    labels = region.images.compute_labels(region.frame, region.window)
    values = np.concatenate([np.nan_to_num(plate), np.zeros_like(plate[:1])])
    if labels is not None:
        values[-1, ..., 0] = labels[..., 0] / np.float32(255)
    constraints = np.repeat(CONSTRAINT_WEIGHT * known[None], len(values), axis=0)
    values = interpolate_field(region.images.device, values, constraints)
    smooth, label = values[:-1], values[-1, ..., 0]

    box = (2 * round(1.2 * (space.scale * weights.radius + region.images.margin / 2)) + 1,) * 2
    slope = np.square(space.tone.compute_slope(smooth[0, ..., 1]))

    def blur_image(image: Image) -> Image:
        return cv2.blur(cv2.blur(image, box), box)  # approximates a Gaussian of any size

    def compute_ring_error(colour: Image, mask: Mask) -> tuple[Image, Mask]:
        """Return the local mean squared error on `mask`, and its support from 0 to 1."""
        difference, mask = smooth[0] - colour, mask.astype(np.float32)
        squared = cv2.transform(difference * difference, np.array([[1, 1, 1, 0]]) / 3)
        density = blur_image(mask)
        error = np.maximum(blur_image(squared * slope * mask), 0) / np.maximum(density, 1e-4)
        return error + 10, density / (density + 0.05)

    background_error, support = compute_ring_error(background, ring)
    error = weights.smooth_penalty * compute_ring_error(blur_image(smooth[0]), known)[0]
    colour, coverage = smooth, label
    if layer.source_frames:
        layer_error, layer_support = compute_ring_error(layer.colour[0], ring & layer.valid)
        squared = np.square(layer_error)
        fraction = layer.valid * (1 - layer_support * squared / (squared + np.square(error)))
        colour = smooth + fraction[..., None] * (layer.colour - smooth)
        error += fraction * layer_support * (layer_error - error)
        coverage = np.where(layer.observed, layer.coverage, label)
        if space.has_keep_matte:  # sources that match the visible outline overrule the ring
            mismatch = np.where(layer.observed, np.abs(coverage - label), np.float32(1))
            mismatch = blur_image(known * mismatch)
            mismatch /= np.maximum(blur_image(known.astype(np.float32)), 1e-4)
            mismatch = np.minimum(mismatch / PARAMETERS.mislabelled_fraction, 1)
            support *= np.where(layer.observed, mismatch, 1)
    logit = 8 * (coverage - 0.5) + weights.vote_weight * support * np.log(background_error / error)
    alpha = np.clip(1.1 / (1 + np.exp(-logit.clip(-20, 20))) - 0.05, 0, 1)
    target = region.grid.upsample_field(region.target_cells.astype(np.float32), region.window)
    return colour, alpha * np.clip(2 * target - 1, 0, 1)
