"""Solve screened Poisson equations on a grid by full multigrid."""

import math
from struct import Struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray

_MULTIGRID = Struct("2i i i i i i 4x")


def solve_poisson(
    device: Device,
    diagonal: DeviceArray,
    cross_term: DeviceArray | None,
    right_hand_side: DeviceArray,
    cycle_count: int,
) -> DeviceArray:
    """Return u (..., rows, columns, 4) with (L + A) u = `right_hand_side`, all in float32.

    L is the grid's Laplacian. A has `diagonal` (the shape of u) on its diagonal, and `cross_term`
    (..., rows, columns) between components 0 and 1. The finest level runs `cycle_count` V-cycles.
    """
    system = diagonal, cross_term, right_hand_side
    return _run_multigrid(device, system, right_hand_side.shape[:-1], cycle_count, (4, 4))


def interpolate_values(
    device: Device, values: NDArray[Any], weights: NDArray[Any], cycle_count: int
) -> DeviceArray:
    """Return `solve_poisson` for the diagonal `weights` and the right side `weights * values`.

    Both are (..., rows, columns, 1 to 4 channels), and the last channel of each fills up to four.
    """
    weights = np.broadcast_to(weights, (*values.shape[:-1], weights.shape[-1]))
    packed = device.upload_array(np.concatenate([weights, values], axis=None, dtype=np.float32))
    channel_counts = weights.shape[-1], values.shape[-1]
    return _run_multigrid(
        device, (packed, None, None), values.shape[:-1], cycle_count, channel_counts
    )


def _run_multigrid(
    device: Device,
    system: tuple[DeviceArray, DeviceArray | None, DeviceArray | None],
    shape: tuple[int, ...],
    cycle_count: int,
    channel_counts: tuple[int, int],
) -> DeviceArray:
    *batch_shape, height, width = shape
    level_count = (max(height, width) - 1).bit_length() + 1
    node_capacity = sum((-height >> level) * (-width >> level) for level in range(level_count))
    node_capacity += node_capacity % 2
    problem_count = math.prod(batch_shape)
    solution = device.allocate_array((*shape, 4))
    workspace = device.allocate_array((problem_count, node_capacity // 2 * 9, 4))
    device.launch_work_groups(
        "solve_poisson",
        problem_count,
        *(*system, solution, workspace),
        _MULTIGRID.pack(width, height, node_capacity, level_count, cycle_count, *channel_counts),
    )
    return solution
