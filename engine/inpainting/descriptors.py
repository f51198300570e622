"""The reduced images on which regions are compared: colour and texture for each voxel."""

from dataclasses import dataclass

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask

FEATURE_COUNT = 7  # luma, two of chroma, three of texture, and temporal change
COLOUR_FEATURES, TEXTURE_FEATURES = slice(0, 3), slice(3, 7)
_OPPONENT_COLOURS = np.array([[0.3, 0.55, 0.15], [0.6, -0.6, 0], [-0.25, -0.25, 0.5]])


@dataclass(frozen=True)
class DescriptorParameters:
    """The weights of texture, relative to tone-mapped colour."""

    gradient_weight: float = 2.0  # of the mean absolute difference of adjacent pixels
    contrast_weight: float = 2.0  # of the mean absolute difference of a voxel from its neighbours


PARAMETERS = DescriptorParameters()


def pad_to_multiple(image: Image, scale: int) -> Image:
    """Return `image` as float32, with its last row and column repeated to a multiple of `scale`."""
    height, width = image.shape[:2]
    border = 0, -height % scale, 0, -width % scale, cv2.BORDER_REPLICATE
    return cv2.copyMakeBorder(image.astype(np.float32, copy=False), *border)


def reduce_image(image: Image, scale: int) -> Image:
    """Return the float32 means of squares of side `scale`."""
    padded = pad_to_multiple(image, scale)
    size = padded.shape[1] // scale, padded.shape[0] // scale
    return cv2.resize(padded, size, interpolation=cv2.INTER_AREA)


def blur_known(image: Image, known: Mask, sigma: float) -> Image:
    """Return the Gaussian mean of float32 `image` over the pixels of `known` (bool, or weights)."""
    weight = known.astype(np.float32)
    total = cv2.GaussianBlur(weight, (0, 0), sigma) + 1e-12
    if image.ndim == 3:
        weight, total = weight[..., None], total[..., None]
    return np.asarray(cv2.GaussianBlur(image * weight, (0, 0), sigma).reshape(image.shape) / total)


def compute_luma(tone_mapped: Image) -> Image:
    """Return (height, width) from float32 RGB."""
    return cv2.transform(tone_mapped, _OPPONENT_COLOURS[:1])


def convert_to_rgb(descriptors: Image) -> Image:
    """Return the tone-mapped colour (rows, columns, 3) of `descriptors`."""
    colour = np.ascontiguousarray(descriptors[..., COLOUR_FEATURES])
    return cv2.transform(colour, np.linalg.inv(_OPPONENT_COLOURS))


def compute_descriptors(tone_mapped: Image, known: Mask, scale: int) -> Image:
    """Return (rows, columns, FEATURE_COUNT) for voxels of `scale` pixels, with no temporal change.

    `tone_mapped` is finite float32 RGB. Texture is measured only on the bool `known`.
    """
    colour = cv2.transform(reduce_image(tone_mapped, scale), _OPPONENT_COLOURS)
    luma, interior = compute_luma(tone_mapped), cv2.erode(known.view(np.uint8), np.ones((3, 3)))
    coverage = reduce_image(interior, scale)
    is_full = coverage > 0.999
    gradients = [
        reduce_image(np.abs(cv2.filter2D(luma, -1, stencil)) * interior, scale)
        / np.maximum(coverage, 1e-6)
        for stencil in (np.array([[-1.0, 1]]), np.array([[-1.0], [1]]))
    ]
    contrast = np.abs(colour[..., 0] - blur_known(colour[..., 0], is_full, 1.5))
    texture = np.dstack(
        [
            PARAMETERS.gradient_weight * blur_known(np.dstack(gradients), coverage, 1),
            PARAMETERS.contrast_weight * blur_known(contrast, is_full, 1.5),
        ]
    )
    return np.dstack([colour, texture, np.zeros_like(contrast)])
