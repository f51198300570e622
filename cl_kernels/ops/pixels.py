"""Convert plate pixels of any supported type to the float layouts that the kernels read."""

from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops.common import INT

PIXEL_TYPES = [np.dtype(name) for name in ("uint8", "uint16", "float16", "float32")]
_PIXEL_FORMAT = Struct("i i")
_TONE = Struct("3f 4x")


def pack_colour(
    device: Device, image: NDArray[Any], channel_order: NDArray[Any], occlusion_mask: NDArray[Any]
) -> DeviceArray:
    """Return `image` (height, width, channels) as float32 (groups, height, width, 4).

    `channel_order` (groups, 4) is the channel index of each component. A pixel is NaN where the
    bool `occlusion_mask` (height, width) is set, and in group 0 where its colour is not finite.
    """
    height, width, _ = image.shape
    channel_groups = device.allocate_array((len(channel_order), height, width, 4))
    device.launch_kernel(
        "pack_colour",
        (width, height, len(channel_order)),
        *_upload_pixels(device, image),
        device.upload_array(channel_order, np.int32),
        device.upload_array(occlusion_mask, bool),
        channel_groups,
    )
    return channel_groups


def downsample_to_grey(device: Device, image: NDArray[Any], scale: int) -> DeviceArray:
    """Return the mean luma of each `scale` x `scale` block of `image` (height, width, channels).

    The result is float32 (height // scale, width // scale), and NaN where it is not finite.
    """
    height, width, _ = image.shape
    grey = device.allocate_array((height // scale, width // scale))
    arguments = *_upload_pixels(device, image), INT.pack(width), INT.pack(scale), grey
    device.launch_kernel("pack_grey", grey.shape[::-1], *arguments)
    return grey


def downsample_to_tone_mapped(
    device: Device, image: NDArray[Any], scale: int, knee: float, black: float, contrast: float
) -> DeviceArray:
    """Return `(arcsinh(mean / knee) - black) * contrast` of each `scale` x `scale` block's colour.

    The result is uint8 (height // scale, width // scale, 4): RGB and 255, or zero where the mean
    is not finite. A grey `image` (height, width, channels) gives equal RGB.
    """
    height, width, _ = image.shape
    colour = device.allocate_array((height // scale, width // scale, 4), np.uint8)
    sizes, tone = (INT.pack(width), INT.pack(scale)), _TONE.pack(1 / knee, black, contrast)
    arguments = *_upload_pixels(device, image), *sizes, tone, colour
    device.launch_kernel("pack_tone_mapped", colour.shape[1::-1], *arguments)
    return colour


def _upload_pixels(device: Device, image: NDArray[Any]) -> tuple[DeviceArray, bytes]:
    pixel_format = _PIXEL_FORMAT.pack(PIXEL_TYPES.index(image.dtype), image.shape[2])
    return device.upload_array(image), pixel_format
