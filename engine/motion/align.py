"""Direct alignment of two frames on the pixels that are visible in both."""

from dataclasses import dataclass

import numpy as np

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops import align
from cleanplate.engine.image.arrays import GridField, Image
from cleanplate.engine.image.grid import PIXELS_PER_CELL
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.warp import Warp
from cleanplate.engine.poisson import solve_poisson


@dataclass(frozen=True)
class AlignmentParameters:
    """The robust weighting of the photometric error."""

    error_tolerance: float = 8.0  # the tone-mapped error at which a cell's weight is halved


PARAMETERS = AlignmentParameters()


@dataclass(frozen=True)
class GreyImage:
    """A window of a frame: tone-mapped, at the working scale, NaN where masked or off canvas."""

    window: Window  # in working pixels
    pixels: Image
    array: DeviceArray  # a copy of `pixels`


@dataclass(frozen=True)
class Aligner:
    """`target` must extend one cell beyond the grid of every warp that is passed."""

    device: Device
    target: GreyImage
    source: GreyImage

    def compute_errors(self, warp: Warp, cells: GridField) -> GridField:
        """Return the mean squared error of `cells` (bool) under `warp`; elsewhere NaN."""
        return self.device.download_array(self._build_equations(warp, cells, 1.0).errors)

    def refine_warp(self, warp: Warp, confidence: GridField, smoothness_weight: float) -> Warp:
        """Return `warp` after one Gauss-Newton step on the photometric error.

        `confidence` (rows, columns; 0 to 1) weights each cell's data term against
        `smoothness_weight`. The step is clipped to one working pixel on each axis.
        """
        diagonal, cross_term, rhs, _ = self._build_equations(warp, confidence, smoothness_weight)
        step = solve_poisson(self.device, diagonal, cross_term, rhs)[..., :2]
        return warp.add_residual(np.clip(step, -1, 1) * (warp.grid.cell_size // PIXELS_PER_CELL))

    def _build_equations(
        self, warp: Warp, confidence: GridField, smoothness_weight: float
    ) -> align.AlignmentEquations:
        origin = warp.grid.cells.x * PIXELS_PER_CELL, warp.grid.cells.y * PIXELS_PER_CELL
        return align.build_alignment_equations(
            self.device,
            align.DeviceGrey(self.target.window, self.target.array),
            align.DeviceGrey(self.source.window, self.source.array),
            align.AlignmentGrid(warp.positions, origin, warp.grid.cell_size // PIXELS_PER_CELL),
            align.AlignmentWeights(confidence, smoothness_weight, PARAMETERS.error_tolerance),
        )
