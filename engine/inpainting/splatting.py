"""Composite a frame from the full-size pixels of its matched patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device, DeviceArray
from cleanplate.cl_kernels.ops import patch
from cleanplate.engine.image.arrays import Image, Mask, Points
from cleanplate.engine.image.window import Window
from cleanplate.engine.inpainting.volume import CELL_SIDE_VOXELS, PATCH_SIDE_VOXELS


class PatchChoices(NamedTuple):
    """The sources of each patch of one frame, as arrays (rows, columns, choices, ...)."""

    offsets: NDArray[np.int32]  # (..., 4): x and y in voxels, the source's frame index, 0
    weights: NDArray[np.float32]  # (..., 2): of the colour, and of the total that normalises it

    @property
    def is_valid(self) -> Mask:
        """Whether each choice (rows, columns, choices) has a source."""
        return np.asarray(self.weights[..., 1] != 0)

    @property
    def source_frames(self) -> NDArray[np.int32]:
        """The sorted indices of the volume's frames that are copied from."""
        return np.unique(self.offsets[..., 2][self.is_valid])


@dataclass(frozen=True)
class PatchSplatter:
    """The mapping from a volume's voxels to the pixels of its full-size frames.

    `fetch_source(frame_index, window)` returns that frame's channel groups and their window, which
    must contain every pixel of `window` that may be copied.
    """

    device: Device
    flags: DeviceArray  # of the volume
    origins: Points  # (frames, 2): the canvas position of each frame's first voxel
    scale: int  # pixels per voxel
    fetch_source: Callable[[int, Window], tuple[DeviceArray, Window]]
    black_offset: float = 0.0  # above 0, interpolation compresses scene-linear highlights

    def splat_patches(
        self,
        frame_index: int,
        choices: PatchChoices,
        window: Window,
        group_count: int,
        check_cancelled: Callable[[], None],
    ) -> tuple[Image, Mask]:
        """Return channel groups (group_count, height, width, 4) over `window`, and their coverage.

        The bool coverage (height, width) is false, and the colour 0, where no patch contributes.
        """
        device, origin, is_valid = self.device, self.origins[frame_index], choices.is_valid
        colours = device.allocate_zeros((group_count, *window.shape, 4))
        totals = device.allocate_zeros(window.shape)
        x, y = np.rint(origin).astype(int)
        target = patch.SplatTarget(colours, totals, window, frame_index, (x, y), self.scale)
        node_window = Window.from_mask(np.asarray(is_valid.any(axis=-1)))
        if not node_window.is_empty:
            device_choices = patch.SplatChoices(
                node_window,
                device.upload_array(choices.offsets[node_window.slices], np.int32),
                device.upload_array(choices.weights[node_window.slices], np.float32),
            )
            nodes, offsets = np.argwhere(is_valid)[:, 1::-1], choices.offsets[is_valid]
            for source_index in choices.source_frames.tolist():
                check_cancelled()
                is_selected = offsets[:, 2] == source_index
                corners = nodes[is_selected] * CELL_SIDE_VOXELS + offsets[is_selected, :2]
                bounds = _bound_points(corners * self.scale + self.origins[source_index])
                pixels, data_window = self.fetch_source(
                    source_index, bounds.expand_window(PATCH_SIDE_VOXELS * self.scale)
                )
                dx, dy = self.origins[source_index] - origin
                source = patch.SplatSource(
                    pixels, data_window, source_index, (dx, dy), self.black_offset
                )
                source_nodes = _bound_points(nodes[is_selected])
                patch.splat_patches(
                    device, self.flags, device_choices, source_nodes, source, target
                )
                device.finish_queue()  # so that the source's buffer can be released
        total = device.download_array(totals)
        coverage = total > 0
        return device.download_array(colours) / np.where(coverage, total, 1)[..., None], coverage


def _bound_points(points: Points) -> Window:
    return Window(*cv2.boundingRect(np.ascontiguousarray(points, np.int32)))
