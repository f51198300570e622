"""Argument types that several kernels share, and the probe kernel.

A `Struct` format lists the members of the OpenCL struct of the same name, with its tail padding.
"""

from struct import Struct

import numpy as np

from cleanplate.cl_kernels.device import Device, DeviceArray

type Rect = tuple[int, int, int, int]  # x, y, width, height
type Size = tuple[int, int]  # width, height

INT, INT2, INT4, FLOAT = Struct("i"), Struct("2i"), Struct("4i"), Struct("f")


def compute_squares(device: Device, count: int) -> DeviceArray:
    """Return the int32 squares of 0 to `count` - 1, as a test that `device` runs kernels."""
    squares = device.allocate_array((count,), np.int32)
    device.launch_kernel("compute_squares", (count,), squares)
    return squares
