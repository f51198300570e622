"""Array types, pixel type conversion and masked pixel access."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Rows run from the top. uint8, uint16, float16 or float32; integers stand for 0 to 1.
Image = NDArray[Any]  # (height, width) or (height, width, channels)
Mask = NDArray[Any]  # (height, width): bool, uint8 from 0 to 255, or float from 0 to 1
GridField = NDArray[Any]  # (rows, columns, ...): one value or vector for each node of a grid
Points = NDArray[Any]  # (..., 2): x and y in pixels


def convert_to_float(image: Image) -> NDArray[np.float32]:
    """Return `image` as float32, with integers scaled to 0 to 1. Float32 input is not copied."""
    if image.dtype.kind == "u":
        return np.multiply(image, 1 / np.iinfo(image.dtype).max, dtype=np.float32)
    return image.astype(np.float32, copy=False)


def convert_to_dtype(image: Image, dtype: DTypeLike) -> Image:
    """Return a float `image` as `dtype`, clipped only to that type's range.

    For an unsigned integer type, 0 to 1 is scaled to the full range and rounded.
    """
    target = np.dtype(dtype)
    if target.kind == "u":
        scaled: Image = np.clip(image, 0, 1) * (256**target.itemsize - 1)
        return np.asarray(np.rint(scaled), target)
    max_value = float(np.finfo(target.name).max)
    return np.asarray(np.clip(image, -max_value, max_value), target)


def gather_pixels(image: Image, mask: Mask) -> NDArray[Any]:
    """Return `image[mask]` as (count, channels), for a bool `mask` and contiguous channels."""
    items: NDArray[Any] = _view_as_pixel_items(image)[mask]
    return items[:, None].view(image.dtype)


def scatter_pixels(image: Image, mask: Mask, values: NDArray[Any]) -> None:
    """Assign `values` (count, channels) to `image[mask]`; the inverse of gather_pixels."""
    items = _view_as_pixel_items(np.ascontiguousarray(values, image.dtype))
    _view_as_pixel_items(image)[mask] = items


def _view_as_pixel_items(image: Image) -> NDArray[Any]:
    """View each pixel's channels as one opaque item, which makes masking thirty times faster."""
    return image.view(f"V{image.shape[-1] * image.itemsize}")[..., 0]
