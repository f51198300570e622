"""PatchMatch search, voting and splatting over a volume of frames."""

from enum import IntEnum
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray, KernelArgument
from cleanplate.cl_kernels.ops.common import INT, INT2, INT4, Rect

_VOLUME_LAYOUT = Struct("4i f 12x")
_LATTICE = Struct("4i i i 8x")
_OFFSET_PENALTIES = Struct("f f f f")
_SEARCH_PASS = Struct("i i i i i")
_SPLAT_SOURCE = Struct("4i 2f i i f 12x")
_SPLAT_TARGET = Struct("4i 4i 2i i i")


class VoxelFlag(IntEnum):
    """The bits of `DeviceVolume.flags`."""

    HOLE = 1
    FOREGROUND = 2
    SOURCE_CORNER = 4  # the patch with this top left corner may be copied
    SOURCE_FRAME = 8  # other frames may copy from this one


class DeviceVolume(NamedTuple):
    """Frames as uint8 arrays (frames, height, width, ...) in device memory."""

    voxels: DeviceArray  # (..., 8): colour (3), texture (3), and flow (2) with zero at 128
    flags: DeviceArray
    weights: DeviceArray  # of each target voxel in a match cost
    flow_scale: float  # voxels per level of the flow components


class Lattice(NamedTuple):
    """The target patches (slices, rows, columns) and their current matches."""

    offsets: DeviceArray  # int32 (..., 4): x, y, frames, 0 from each patch to its source
    costs: DeviceArray  # float32: negative outside the hole, infinite without a source
    stride: int  # in voxels; slices are 2 frames apart
    temporal_radius: int  # frames of a patch on each side of its middle frame


class OffsetPenalties(NamedTuple):
    """Relative increases of a match cost."""

    spatial: float  # for each neighbour in the frame that has another offset
    temporal: float  # for each neighbour in time that has another offset
    distance: float  # for each voxel of offset; y counts twice
    other_frame: float


class SearchPass(NamedTuple):
    """The schedule of one search iteration."""

    jump: int  # in lattice nodes, to the distant neighbours; odd, so that their parity differs
    radius: int  # of the random search, in voxels
    random_search_period: int  # one patch in this many searches beyond a radius of 1
    seed: int  # only nodes for which slice + row + column + seed is even are updated


class VotePrior(NamedTuple):
    """The initial estimate that a vote is blended towards."""

    voxels: DeviceArray
    weight: DeviceArray  # uint8 (frames, height, width)
    base_blend: NDArray[Any]  # (8,): the blend factor of each component
    weighted_blend: NDArray[Any]  # (8,): added to that at a `weight` of 255


class SplatChoices(NamedTuple):
    """The sources (rows, columns, choices, ...) of a window of one frame's lattice."""

    nodes: Rect  # in lattice nodes, which are 4 voxels apart
    offsets: DeviceArray  # int32 (..., 4): x, y in voxels, the source frame, 0
    weights: DeviceArray  # float32 (..., 2): for the colour, and for the total (0 for no choice)


class SplatSource(NamedTuple):
    """One full-size source frame."""

    channel_groups: DeviceArray  # float32 (groups, height, width, 4); NaN where masked
    window: Rect
    frame_index: int
    shift: tuple[float, float]  # in pixels, from the target frame's origin to this frame's
    black_offset: float  # above 0, interpolation compresses scene-linear highlights


class SplatTarget(NamedTuple):
    """One full-size target frame, and its float32 accumulators."""

    colours: DeviceArray  # (groups, height, width, 4)
    totals: DeviceArray  # (height, width)
    window: Rect
    frame_index: int
    origin: tuple[int, int]  # the canvas position of the frame's first voxel
    scale: int  # pixels per voxel


def search_patches(
    device: Device,
    volume: DeviceVolume,
    lattice: Lattice,
    slices: range,
    search_pass: SearchPass,
    penalties: OffsetPenalties,
    reuse_penalty: DeviceArray,
) -> None:
    """Improve the offsets and costs in `slices` of `lattice`, in place.

    `reuse_penalty` (float32, the lattice's shape) is the relative penalty of a source at each node.
    """
    _, row_count, column_count = lattice.costs.shape
    device.launch_kernel(
        "search_patches",
        (column_count, row_count, len(slices)),
        *bind_volume(volume),
        *(_pack_lattice(lattice), lattice.offsets, lattice.costs),
        *(_OFFSET_PENALTIES.pack(*penalties), reuse_penalty),
        _SEARCH_PASS.pack(slices.start, *search_pass),
    )


def vote_patches(
    device: Device,
    volume: DeviceVolume,
    lattice: Lattice,
    window: Rect,
    frames: range,
    vote_weights: DeviceArray,
    prior: VotePrior,
) -> None:
    """Set each hole voxel in `window` of `frames` to the weighted mean of its sources, in place.

    `vote_weights` is float32 with the lattice's shape, and 0 for a patch without a source.
    """
    x, y, width, height = window
    device.launch_kernel(
        "vote_patches",
        (width, height, len(frames)),
        *(volume.voxels, volume.flags, pack_volume_size(volume), INT4.pack(x, y, frames.start, 0)),
        *(_pack_lattice(lattice), lattice.offsets, vote_weights, prior.voxels, prior.weight),
        *(blend.astype(np.float32).tobytes() for blend in (prior.base_blend, prior.weighted_blend)),
    )


def splat_patches(
    device: Device,
    flags: DeviceArray,
    choices: SplatChoices,
    nodes: Rect,
    source: SplatSource,
    target: SplatTarget,
) -> None:
    """Add the patches that `choices` takes from `source` to `target`, in place.

    `flags` are the volume's. `nodes` bounds the lattice nodes that have a choice in `source`.
    """
    x, y, width, height = nodes
    indices = source.frame_index, target.colours.shape[0]
    volume_size = *flags.shape[::-1], 0
    device.launch_kernel(
        "splat_patches",
        (width + 1, height + 1),
        source.channel_groups,
        _SPLAT_SOURCE.pack(*source.window, *source.shift, *indices, source.black_offset),
        flags,
        _SPLAT_TARGET.pack(
            *target.window, *volume_size, *target.origin, target.frame_index, target.scale
        ),
        *(INT2.pack(x, y), INT4.pack(*choices.nodes), choices.offsets, choices.weights),
        *(INT.pack(choices.offsets.shape[2]), target.colours, target.totals),
    )


def bind_volume(volume: DeviceVolume) -> tuple[KernelArgument, ...]:
    """Return the kernel arguments voxels, flags, weights and VolumeLayout."""
    layout = _VOLUME_LAYOUT.pack(*volume.flags.shape[::-1], 0, volume.flow_scale)
    return volume.voxels, volume.flags, volume.weights, layout


def pack_volume_size(volume: DeviceVolume) -> bytes:
    """Return the int4 (width, height, frames, 0)."""
    return INT4.pack(*volume.flags.shape[::-1], 0)


def _pack_lattice(lattice: Lattice) -> bytes:
    return _LATTICE.pack(*lattice.costs.shape[::-1], 1, lattice.stride, lattice.temporal_radius)
