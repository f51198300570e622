"""Exhaustive comparison of image tiles at every offset in a range."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops.common import INT, INT2, Rect


class TileTargets(NamedTuple):
    """The voxels of a target image, sorted by tile."""

    points: NDArray[Any]  # (count, 2): x and y
    features: NDArray[Any]  # (count, 7)
    starts: NDArray[Any]  # (tiles + 1,): the index of each tile's first point, then the count


def compare_tiles(
    device: Device,
    sources: NDArray[Any],
    targets: TileTargets,
    offsets: Rect,
    bias_tolerance: NDArray[Any],
) -> DeviceArray:
    """Return float32 (tiles, sources, *offsets' shape): each tile's mean squared difference.

    `sources` is (sources, height, width, 8): seven features, then 1 if the voxel may be copied and
    otherwise 0. `bias_tolerance` (7,) is the fraction of each feature's squared mean difference
    that is ignored. The cost is -1 where under 70% of a tile may be copied.
    """
    x, y, width, height = offsets
    tile_count = len(targets.starts) - 1
    costs = device.allocate_array((tile_count, len(sources), height, width))
    features = np.pad(targets.features, ((0, 0), (0, 1)), constant_values=1)
    device.launch_kernel(
        "compare_tiles",
        (width, height, len(sources)),
        device.upload_array(sources, np.float32),
        *(INT2.pack(*sources.shape[2:0:-1]), INT2.pack(x, y)),
        device.upload_array(targets.points, np.int32),
        device.upload_array(features, np.float32),
        *(device.upload_array(targets.starts, np.int32), INT.pack(tile_count)),
        *(np.append(bias_tolerance, 0).astype(np.float32).tobytes(), costs),
    )
    return costs
