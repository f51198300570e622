"""Interpolate smooth fields from sparse, weighted values by screened Poisson equations."""

import numpy as np

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops import poisson
from cleanplate.engine.image.arrays import GridField

CONSTRAINT_WEIGHT = 100.0  # a data weight that in effect fixes a node at its value


def solve_poisson(
    device: Device,
    diagonal: DeviceArray,
    cross_term: DeviceArray | None,
    right_hand_side: DeviceArray,
    cycle_count: int = 1,
) -> GridField:
    """Return the solution (..., rows, columns, 4) of `ops.poisson.solve_poisson`, on the host."""
    solution = poisson.solve_poisson(device, diagonal, cross_term, right_hand_side, cycle_count)
    return device.download_array(solution)


def interpolate_field(
    device: Device, values: GridField, weights: GridField, cycle_count: int = 1
) -> GridField:
    """Return the float32 field u that minimises |grad u|^2 + `weights` * (u - `values`)^2.

    `values` is finite, (..., rows, columns, 1 to 4 channels); `weights` is per channel or per node.
    A uniform weight w smooths over about 1 / sqrt(w) nodes. If every weight is 0, so is the field.
    """
    channel_count = values.shape[-1]
    if weights.ndim < values.ndim:
        weights = weights[..., None]
    solution = poisson.interpolate_values(device, values, weights, cycle_count)
    return np.ascontiguousarray(device.download_array(solution)[..., :channel_count])
