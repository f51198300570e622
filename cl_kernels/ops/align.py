"""The normal equations of one Gauss-Newton step of direct image alignment."""

from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops.common import INT4, Rect

_ALIGNMENT_GRID, _ALIGNMENT_WEIGHTS = Struct("2i i 4x"), Struct("f f")


class DeviceGrey(NamedTuple):
    """A tone-mapped grey image at the working scale."""

    window: Rect  # in working pixels
    array: DeviceArray  # float32 (height, width); NaN where masked


class AlignmentGrid(NamedTuple):
    """A warp from the target to the source, on cells of 4 x 4 working pixels."""

    positions: NDArray[Any]  # (rows, columns, 2): each node's source position in canvas pixels
    origin: tuple[int, int]  # x and y of the first cell's corner, in working pixels
    scale: int  # canvas pixels per working pixel


class AlignmentWeights(NamedTuple):
    """The weights of the data and smoothness terms."""

    confidence: NDArray[Any]  # (rows, columns), 0 to 1; cells at 0 are skipped
    smoothness_weight: float
    error_tolerance: float  # the tone-mapped error at which a cell's weight is halved


class AlignmentEquations(NamedTuple):
    """A screened Poisson system whose solution is the step in working pixels."""

    diagonal: DeviceArray  # (rows, columns, 4)
    cross_term: DeviceArray  # (rows, columns)
    right_hand_side: DeviceArray  # (rows, columns, 4)
    errors: DeviceArray  # (rows, columns): mean squared error; NaN with under 4 valid pixels


def build_alignment_equations(
    device: Device,
    target: DeviceGrey,
    source: DeviceGrey,
    grid: AlignmentGrid,
    weights: AlignmentWeights,
) -> AlignmentEquations:
    """Return each cell's robustly weighted equation, with the local brightness offset removed.

    `target.window` must extend at least two pixels beyond the grid.
    """
    shape = grid.positions.shape[:2]
    sums = device.allocate_array((*shape, 3, 4))
    confidence = device.upload_array(weights.confidence, np.float32)
    device.launch_kernel(
        "measure_cells",
        shape[::-1],
        *(target.array, INT4.pack(*target.window), source.array, INT4.pack(*source.window)),
        *(device.upload_array(grid.positions, np.float32), confidence),
        *(_ALIGNMENT_GRID.pack(*grid.origin, grid.scale), sums),
    )
    results = [device.allocate_array(shape + components) for components in ((4,), (), (4,), ())]
    scalars = _ALIGNMENT_WEIGHTS.pack(weights.smoothness_weight, weights.error_tolerance)
    device.launch_kernel("build_cell_equations", shape[::-1], sums, confidence, scalars, *results)
    return AlignmentEquations(*results)
