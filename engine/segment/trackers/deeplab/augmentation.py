"""Synthesise training samples from keyframes (Le 2019, 3.3.3)."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from cleanplate.engine.image.arrays import GridField, Image, Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.mask_ops import (
    Vector,
    compute_distance,
    create_pixel_grid,
    sample_image,
)
from cleanplate.onnx_models.deeplab.model import OUTPUT_STRIDE_PIXELS

SAMPLE_SIDE_PIXELS = 224


class AugmentationParameters(NamedTuple):
    """Distributions of the samples. Pairs are uniform ranges; sigmas are Gaussian."""

    border_width_pixels: int = 3  # of the border class
    keyframe_probability: float = 0.25  # of a view of the keyframe, with its true background
    object_probability: float = 0.85  # that a composite contains the objects
    occluder_probability: float = 0.25
    occluder_width_pixels: tuple[int, int] = 6, 40
    blur_probability: float = 0.3
    keyframe_rotation_radians: float = 0.3
    object_rotation_radians: float = 0.4
    background_rotation_radians: float = 0.8
    log_scale: tuple[float, float] = -0.4, 0.35
    shear_sigma: float = 0.07
    translation: tuple[float, float] = -0.25, 0.25  # fractions of the sample's side
    box_position: tuple[float, float] = 0.1, 0.9  # of a random point, as fractions of a mask's box
    deformation_sigma_pixels: float = 7
    alpha_sigma_pixels: float = 0.6  # the blur of a composited object's edge
    log_gain: tuple[float, float] = -0.3, 0.3  # of saturation and value, times a jitter strength
    log_tint_sigma: float = 0.05  # times a jitter strength
    object_jitter: float = 0.5
    background_jitter: float = 1.5
    sample_jitter: float = 0.6
    no_prior_probability: float = 0.3
    prior_deformation_cells: tuple[float, float] = 0.5, 3
    prior_shift_sigma_cells: float = 1.5
    prior_blur_cells: tuple[float, float] = 0.3, 1.5
    prior_threshold: tuple[float, float] = 0.3, 0.7


AUGMENTATION = AugmentationParameters()


class Example(NamedTuple):
    """A keyframe at the network's resolution."""

    image: Image  # uint8 sRGB
    masks: Mask  # (objects, rows, columns) of bool
    background: Image  # `image` with the objects inpainted


def create_example(image: Image, masks: Mask) -> Example:
    """Return an example with its background inpainted by Telea's method, at half resolution."""
    hole = compute_distance(np.asarray(masks.any(axis=0))) <= 4
    reduced = [cv2.resize(array, None, fx=0.5, fy=0.5) for array in (image, hole.view(np.uint8))]
    fill = cv2.resize(cv2.inpaint(reduced[0], reduced[1], 3, cv2.INPAINT_TELEA), hole.shape[::-1])
    return Example(image, masks, np.where(hole[..., None], fill, image))


def synthesise_sample(examples: Sequence[Example], rng: Generator) -> tuple[Image, GridField]:
    """Return a uint8 sRGB sample, and the class coverage (classes, rows, columns) of its cells."""
    tuning, side = AUGMENTATION, SAMPLE_SIDE_PIXELS
    example = examples[int(rng.integers(len(examples)))]
    present = [index for index, mask in enumerate(example.masks) if mask.any()]
    masks = np.zeros((len(example.masks), side, side), np.float32)
    if present and rng.random() < tuning.keyframe_probability:
        centre = _sample_point(example.masks[rng.choice(present)], rng)
        warp = _sample_affine_warp(centre, rng, tuning.keyframe_rotation_radians)
        image: Image = sample_image(example.image, warp, cv2.BORDER_REFLECT).astype(np.float32)
        masks[:] = [sample_image(m.astype("f"), warp, cv2.BORDER_REFLECT) for m in example.masks]
    else:
        image = _sample_background(example, rng)
        for index in rng.permutation(present) if rng.random() < tuning.object_probability else ():
            centre = _sample_point(example.masks[index], rng)
            warp = _sample_affine_warp(centre, rng, tuning.object_rotation_radians)
            warp += _sample_deformation(rng, tuning.deformation_sigma_pixels, side)
            alpha = sample_image(example.masks[index].astype("f"), warp, cv2.BORDER_CONSTANT)
            colour = _jitter_colour(sample_image(example.image, warp), rng, tuning.object_jitter)
            soft_alpha = cv2.GaussianBlur(alpha, (0, 0), tuning.alpha_sigma_pixels)
            image += soft_alpha[..., None] * (colour - image)
            masks *= 1 - alpha
            masks[index] = alpha
        if rng.random() < tuning.occluder_probability:
            start, end = rng.integers(0, side, (2, 2)).tolist()
            width = int(rng.integers(*tuning.occluder_width_pixels))
            occluder = cv2.line(np.zeros((side, side), np.uint8), start, end, [1], width) > 0
            image[occluder], masks[:, occluder] = _sample_background(example, rng)[occluder], 0
    if rng.random() < tuning.blur_probability:
        image = cv2.blur(image, (int(rng.integers(2, 7)), int(rng.integers(1, 3))))
    objects = masks.sum(axis=0).clip(0, 1)
    border = (compute_distance(objects > 0.5) <= tuning.border_width_pixels) * (1 - objects)
    classes, size = [1 - objects - border, border, *masks], (side // OUTPUT_STRIDE_PIXELS,) * 2
    targets = np.array([cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in classes])
    return _jitter_colour(image, rng, tuning.sample_jitter).clip(0, 255).astype(np.uint8), targets


def perturb_masks(masks: GridField, rng: Generator) -> GridField:
    """Return `masks` (objects, rows, columns) with propagation errors: 1 and -1, or 0 (unknown)."""
    priors, tuning = np.zeros_like(masks), AUGMENTATION
    if rng.random() < tuning.no_prior_probability:
        return priors
    for prior, mask in zip(priors, masks, strict=True):
        sigma = rng.uniform(*tuning.prior_deformation_cells)
        warp = create_pixel_grid(mask.shape) + _sample_deformation(rng, sigma, len(mask))
        warped = sample_image(mask, warp + rng.normal(0, tuning.prior_shift_sigma_cells, 2))
        for _ in range(rng.integers(4)):  # discs of false negatives and false positives
            centre = _sample_point(warped > 0.5, rng) + rng.normal(0, 4, 2)
            radius, value = int(rng.integers(2, 9)), int(rng.integers(2))
            cv2.circle(warped, centre.astype(int).tolist(), radius, [value], cv2.FILLED)
        blurred = cv2.GaussianBlur(warped, (0, 0), rng.uniform(*tuning.prior_blur_cells))
        prior[:] = np.where(blurred > rng.uniform(*tuning.prior_threshold), 1, -1)
    return priors


def _sample_point(mask: Mask, rng: Generator) -> Vector:
    """Return a random (x, y) in the bounding box of `mask`."""
    box = Window.from_mask(mask)
    return np.asarray(box[:2] + rng.uniform(*AUGMENTATION.box_position, 2) * box[2:])


def _sample_affine_warp(centre: Vector, rng: Generator, max_angle: float) -> Points:
    """Return each sample pixel's source position near `centre`, under a random affine map."""
    angle, side = rng.uniform(-max_angle, max_angle), SAMPLE_SIDE_PIXELS
    scale = np.exp(rng.uniform(*AUGMENTATION.log_scale))
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix += rng.normal(0, AUGMENTATION.shear_sigma, (2, 2))
    matrix[:, 0] *= rng.choice([-1, 1])
    pivot = side / 2 + rng.uniform(*AUGMENTATION.translation, 2) * side
    affine = np.column_stack([matrix, centre - matrix @ pivot])
    return cv2.transform(create_pixel_grid((side, side)), affine)


def _sample_deformation(rng: Generator, sigma: float, side: int) -> Points:
    """Return a smooth random displacement (side, side, 2), of about `sigma` pixels."""
    knots = rng.normal(0, sigma, (5, 5, 2)).astype(np.float32)
    return cv2.resize(knots, (side, side), interpolation=cv2.INTER_CUBIC)


def _sample_background(example: Example, rng: Generator) -> Image:
    """Return a random float32 view of the background of `example`."""
    centre = rng.random(2) * example.background.shape[1::-1]
    warp = _sample_affine_warp(centre, rng, AUGMENTATION.background_rotation_radians)
    image = sample_image(example.background, warp, cv2.BORDER_REFLECT)
    return _jitter_colour(image, rng, AUGMENTATION.background_jitter)


def _jitter_colour(image: Image, rng: Generator, strength: float) -> Image:
    """Return `image` as float32, with a random change of saturation, value and tint."""
    saturation, value = np.exp(rng.uniform(*AUGMENTATION.log_gain, 2) * strength)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    tint = value * np.exp(rng.normal(0, AUGMENTATION.log_tint_sigma * strength, (3, 1)))
    return cv2.transform(image.astype(np.float32), mix * tint)
