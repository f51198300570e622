"""Approximate patches by weighted sums of their nearest neighbours along the flow."""

from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops.patch import DeviceVolume, bind_volume, pack_volume_size

_EMBEDDING_OPTIONS = Struct("i i")


def embed_patches(
    device: Device,
    volume: DeviceVolume,
    targets: NDArray[Any],
    neighbour_count: int,
    filled_weight: int,
) -> tuple[DeviceArray, DeviceArray]:
    """Embed the disjoint patches at `targets` (count, 4: x, y, frame, 0), and fill them in place.

    A voxel whose weight is below `filled_weight` takes the embedded colour and that weight.
    Return offsets (count, neighbour_count, 4) and weights (count, neighbour_count, 2), as in
    `SplatChoices`. `neighbour_count` is 1 to 12.
    """
    offsets = device.allocate_array((len(targets), neighbour_count, 4), np.int32)
    weights = device.allocate_array((len(targets), neighbour_count, 2))
    options = _EMBEDDING_OPTIONS.pack(neighbour_count, filled_weight)
    arguments = device.upload_array(targets, np.int32), options, offsets, weights
    device.launch_kernel("embed_patches", (len(targets),), *bind_volume(volume), *arguments)
    outputs = volume.voxels, volume.weights, pack_volume_size(volume)
    device.launch_kernel("fill_patches", (len(targets),), *outputs, *arguments)
    return offsets, weights
