"""Conversions of pixel type, channel layout and alpha that readers and writers share."""

from collections.abc import Sequence

import cv2
import numpy as np

from cleanplate.engine.image.arrays import Image, Mask, convert_to_dtype, convert_to_float


def find_changed_pixels(before: Image, after: Image) -> Mask:
    """Return a bool (height, width) mask of where two images of one type differ in any bit."""
    bits = f"u{before.itemsize}"
    differs = before.view(bits) != after.view(bits)
    return np.asarray(np.logical_or.reduce([differs[..., n] for n in range(differs.shape[2])]))


def copy_changed_pixels(planes: Sequence[Image], before: Image, after: Image) -> None:
    """Write the pixels of `after` that differ from `before` into `planes`, one per channel."""
    changed = find_changed_pixels(before, after)
    for channel, plane in enumerate(planes):
        plane[changed] = convert_pixel_type(after[..., channel][changed], plane.dtype)


def convert_pixel_type(image: Image, dtype: np.dtype[np.generic]) -> Image:
    """Return `image` as `dtype`. NaN and Inf are preserved between float types."""
    if image.dtype == dtype:
        return image
    values = convert_to_float(image)
    if dtype.kind == "f" and dtype.itemsize >= values.itemsize:
        return values.astype(dtype)
    if dtype.kind == "f":
        return np.where(np.isinf(values), values, convert_to_dtype(values, dtype)).astype(dtype)
    return convert_to_dtype(
        np.nan_to_num(values).astype(np.float64 if dtype.itemsize > 2 else "f"), dtype
    )


def convert_channel_count(image: Image, channel_count: int) -> Image:
    """Return a Y, YA, RGB or RGBA `image` with `channel_count` channels; new alpha is opaque."""
    input_count = image.shape[2]
    if input_count == channel_count:
        return np.ascontiguousarray(image)
    is_rgba_to_rgb = (input_count, channel_count) == (4, 3)
    if is_rgba_to_rgb and image.size and image.dtype in ("u1", "u2", "f2", "f4"):
        # Much faster than a strided copy. OpenCV has no half type, but it only moves bits here.
        bits = image.view(np.uint16) if image.dtype == np.float16 else image
        return cv2.cvtColor(bits, cv2.COLOR_RGBA2RGB).view(image.dtype)
    result = np.empty((*image.shape[:2], channel_count), image.dtype)
    colour_count = 3 if channel_count >= 3 else 1
    result[..., :colour_count] = image[..., : colour_count if input_count >= 3 else 1]
    if channel_count in (2, 4):
        has_alpha = input_count in (2, 4)
        result[..., -1] = image[..., -1] if has_alpha else convert_to_dtype(np.ones(1), image.dtype)
    return result


def convert_alpha_association(image: Image, is_straight: bool, to_straight: bool) -> Image:
    """Premultiply or unpremultiply `image`, as float32. It is returned as is if neither applies."""
    if is_straight == to_straight or image.shape[2] not in (2, 4):
        return image
    values = convert_to_float(image)
    colour, alpha = values[..., :-1], values[..., -1:]
    return np.dstack([colour * alpha if is_straight else colour / np.where(alpha, alpha, 1), alpha])
