"""Sample source frames through warps, compare them with a target frame and accumulate them."""

from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray, KernelArgument
from cleanplate.cl_kernels.ops.common import FLOAT, INT, INT2, INT4, Rect, Size

_IMAGE_LAYOUT = Struct("4i i 12x")
_LAYER_GRID = Struct("4i 2i i i")
_ILLUMINATION = Struct("4f 4f 4i f i 8x")
_SOURCE_CONTRIBUTION = Struct("f f f")


@dataclass(frozen=True)
class DeviceImage[WindowT: Rect]:
    """A window of a frame in device memory. `WindowT` is the caller's window type."""

    window: WindowT  # in canvas pixels
    channel_groups: DeviceArray  # float32 (groups, height, width, 4); NaN where masked
    labels: DeviceArray | None  # uint8 (height, width, 2): foreground coverage, and its dilation


class LayerGrid(NamedTuple):
    """The target frame's grid, and the motion layer that is sampled on it."""

    canvas_size: Size
    cells: Rect  # in cells
    cell_size: int  # in pixels; a multiple of 4
    is_foreground: bool


class WarpedSource(NamedTuple):
    """A source frame, and the warp to it from the target frame."""

    image: DeviceImage[Any]
    positions: NDArray[Any]  # (rows, columns, 2): each LayerGrid node's position in the source


class Illumination(NamedTuple):
    """A source's correction: c = colour * gain + lift, then c + field * (|c| + black_offset)."""

    field: NDArray[Any]  # (rows, columns, 4): relative RGB change, and the source's weight
    field_cells: Rect  # the grid of `field`, in cells of twice the LayerGrid's size
    gain: Sequence[float] | NDArray[Any]  # RGB
    lift: Sequence[float] | NDArray[Any]  # RGB
    black_offset: float
    is_scene_linear: bool  # if so, interpolation compresses highlights above `black_offset`


class SourceContribution(NamedTuple):
    """Where one source is accumulated, and what it adds to `Accumulators.totals`."""

    cells: NDArray[Any]  # (count, 2): x and y, in LayerGrid cells from the canvas origin
    required_source_count: float  # a pixel whose count has reached this is skipped
    grain_fraction: float  # of the plate's grain variance that remains after resampling
    is_clean_plate: bool


class Accumulators(NamedTuple):
    """Per-pixel float32 sums over sources, with w as each source's weight."""

    window: Rect
    source_counts: DeviceArray  # (height, width)
    colours: DeviceArray  # (groups, height, width, 4): w * colour
    totals: DeviceArray  # (height, width, 4): w, w * w * grain, w * is_clean, w without labels


def sample_points(
    device: Device, images: Sequence[DeviceImage[Any]], points: NDArray[Any], canvas_size: Size
) -> DeviceArray:
    """Return Lanczos-3 samples (images, ..., 4) of channel group 0 at `points` (images, ..., 2).

    A sample is NaN if it is off the canvas or one of its four nearest pixels is masked.
    """
    values, point_count = device.allocate_array((*points.shape[:-1], 4)), points[0].size // 2
    for index, (image, image_points) in enumerate(zip(images, points, strict=True)):
        device.launch_kernel(
            "sample_points",
            (point_count,),
            *(image.channel_groups, INT4.pack(*image.window), INT2.pack(*canvas_size)),
            *(device.upload_array(image_points, np.float32), values, INT.pack(index * point_count)),
        )
    return values


def sample_groups(
    device: Device, image: DeviceImage[Any], points: NDArray[Any], canvas_size: Size, knee: float
) -> DeviceArray:
    """Return samples (groups, count, 4) at `points` (count, 2), as `sample_points` does.

    With `knee` above 0, the interpolation of group 0 compresses highlights above that value.
    """
    values = device.allocate_array((image.channel_groups.shape[0], len(points), 4))
    device.launch_kernel(
        "sample_groups",
        values.shape[1::-1],
        *(image.channel_groups, INT4.pack(*image.window), INT2.pack(*canvas_size)),
        *(FLOAT.pack(knee), device.upload_array(points, np.float32), values),
    )
    return values


def compare_cells(
    device: Device,
    target: DeviceImage[Any],
    sources: Sequence[WarpedSource],
    grid: LayerGrid,
    coarse_cells: NDArray[Any],
) -> DeviceArray:
    """Return sums (sources, 5, count, 4) over 8 pixels of each of `coarse_cells` (count, 2).

    A coarse cell is 2 x 2 cells of `grid`. With t the target and s the source, the sums are
    (t.rgb, pixel count), s, (t - s)^2, s^2 and (t - s) s, where both show the grid's layer.
    """
    sums = device.allocate_array((len(sources), 5, len(coarse_cells), 4))
    cells = device.upload_array(coarse_cells, np.int32)
    for index, source in enumerate(sources):
        device.launch_kernel(
            "compare_cells",
            (len(coarse_cells),),
            *_bind_image(target),
            *_bind_source(device, source, grid),
            *(cells, sums, INT.pack(index)),
        )
    return sums


def accumulate_source(
    device: Device,
    source: WarpedSource,
    grid: LayerGrid,
    illumination: Illumination,
    contribution: SourceContribution,
    accumulators: Accumulators,
) -> None:
    """Add the warped, illumination-corrected `source` to `accumulators`, in place."""
    cells, *scalars = contribution
    if not len(cells):
        return
    field, field_cells, gain, lift, black_offset, is_scene_linear = illumination
    device.launch_kernel(
        "accumulate_source",
        (grid.cell_size, len(cells)),
        *_bind_source(device, source, grid),
        device.upload_array(field, np.float32),
        _ILLUMINATION.pack(*gain, 1, *lift, 0, *field_cells, black_offset, bool(is_scene_linear)),
        device.upload_array(cells, np.int32),
        _SOURCE_CONTRIBUTION.pack(*scalars),
        INT4.pack(*accumulators.window),
        *(accumulators.source_counts, accumulators.colours, accumulators.totals),
    )


def filter_sharpness[WindowT: Rect](
    device: Device,
    image: DeviceImage[WindowT],
    window: WindowT,
    offsets: NDArray[Any],
    weights: NDArray[Any],
) -> DeviceImage[WindowT]:
    """Return `window` of `image`, with weighted second differences added to channel group 0.

    `offsets` (count, 2) are the differences' x and y steps in pixels; `weights` is (count,).
    No value falls by more than half of its magnitude.
    """
    *_, width, height = window
    group_count = image.channel_groups.shape[0]
    groups = device.allocate_array((group_count, height, width, 4))
    labels = device.allocate_array((height, width, 2), np.uint8) if image.labels else None
    device.launch_kernel(
        "filter_sharpness",
        (width, height, group_count),
        *_bind_image(image),
        *(device.upload_array(offsets, np.int32), device.upload_array(weights, np.float32)),
        *(INT.pack(len(weights)), INT4.pack(*window), groups, labels),
    )
    return DeviceImage(window, groups, labels)


def _bind_image(image: DeviceImage[Any]) -> tuple[KernelArgument, ...]:
    layout = _IMAGE_LAYOUT.pack(*image.window, image.channel_groups.shape[0])
    return image.channel_groups, image.labels, layout


def _bind_source(
    device: Device, source: WarpedSource, grid: LayerGrid
) -> tuple[KernelArgument, ...]:
    return (
        *_bind_image(source.image),
        device.upload_array(source.positions, np.float32),
        _LAYER_GRID.pack(*grid.cells, *grid.canvas_size, grid.cell_size, bool(grid.is_foreground)),
    )
