"""Fill a volume by motion-compensated neighbour embedding (Ebdelli, Guillemot and Le Meur)."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops.embed import embed_patches
from cleanplate.engine.image.arrays import GridField, Mask
from cleanplate.engine.inpainting.splatting import PatchChoices
from cleanplate.engine.inpainting.volume import CELL_SIDE_VOXELS, Volume

PATCHES_PER_LAUNCH = 4096  # cancellation is checked between launches


@dataclass(frozen=True)
class EmbeddingParameters:
    """The weights of voxels in a match cost, and the order in which patches are filled."""

    known_weight: int = 16
    filled_weight: int = 4
    estimated_weight: int = 2
    foreground_priority: float = 100.0  # relative to the background's
    batch_priority_fraction: float = 0.5  # of a frame's highest priority, to join the batch


PARAMETERS = EmbeddingParameters()


@dataclass(frozen=True)
class Embedding:
    """The neighbours of each patch that overlaps the hole."""

    lattice_shape: tuple[int, int]  # rows, columns
    nodes: NDArray[np.intp]  # (patches, 3): frame, row and column; sorted
    offsets: NDArray[np.int32]  # (patches, neighbours, 4), as in PatchChoices
    weights: NDArray[np.float32]  # (patches, neighbours, 2), as in PatchChoices

    def get_choices(self, frame_index: int) -> PatchChoices:
        """Return the sources of every patch of the volume's frame `frame_index`."""
        patches = slice(*np.searchsorted(self.nodes[:, 0], [frame_index, frame_index + 1]))
        offsets = np.zeros(self.lattice_shape + self.offsets.shape[1:], np.int32)
        weights = np.zeros(self.lattice_shape + self.weights.shape[1:], np.float32)
        rows, columns = self.nodes[patches, 1:].T
        offsets[rows, columns], weights[rows, columns] = (
            self.offsets[patches],
            self.weights[patches],
        )
        return PatchChoices(offsets, weights)


def embed_neighbours(
    device: Device, volume: Volume, neighbour_count: int, check_cancelled: Callable[[], None]
) -> Embedding:
    """Return up to `neighbour_count` (1 to 12) weighted sources for each patch in the hole.

    Patches are solved in order of priority, in batches that do not overlap.
    """
    missing, foreground = (_compute_cell_means(mask) for mask in (volume.hole, volume.foreground))
    confidence = 1 - missing
    row_pairs = missing[:, 1:] + missing[:, :-1]
    nodes = np.argwhere(row_pairs[..., 1:] + row_pairs[..., :-1] > 0)
    quadrants = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]])
    cells = np.ravel_multi_index(
        tuple((nodes + quadrants[:, None]).transpose(2, 0, 1)), missing.shape
    )
    is_foreground = foreground.take(cells).mean(axis=0) > 0.5
    layer_priority = 1 + PARAMETERS.foreground_priority * is_foreground
    targets = np.pad(nodes[:, ::-1] * (CELL_SIDE_VOXELS, CELL_SIDE_VOXELS, 1), ((0, 0), (0, 1)))
    offsets = np.zeros((len(nodes), neighbour_count, 4), np.int32)
    weights = np.zeros((len(nodes), neighbour_count, 2), np.float32)
    voxel_weights = volume.make_weights(PARAMETERS.known_weight, PARAMETERS.estimated_weight)
    device_volume = volume.upload_volume(device, voxel_weights)

    parities = nodes[:, 1] % 2 * 2 + nodes[:, 2] % 2  # patches of equal parity do not overlap
    pending_by_parity = [np.flatnonzero(parities == parity) for parity in range(4)]
    for parity in cycle(range(4)):
        if not any(map(len, pending_by_parity)):
            break
        pending = pending_by_parity[parity]
        patch_confidence = confidence.take(cells[:, pending]).mean(axis=0)
        priority, frames = patch_confidence * layer_priority[pending], nodes[pending, 0]
        max_priority = np.zeros(len(missing))  # per frame, so that frames progress independently
        np.maximum.at(max_priority, frames, priority)
        is_selected = priority >= PARAMETERS.batch_priority_fraction * max_priority[frames]
        batch, pending_by_parity[parity] = pending[is_selected], pending[~is_selected]
        for start in range(0, len(batch), PATCHES_PER_LAUNCH):
            check_cancelled()
            indices = batch[start : start + PATCHES_PER_LAUNCH]
            results = embed_patches(
                device, device_volume, targets[indices], neighbour_count, PARAMETERS.filled_weight
            )
            offsets[indices], weights[indices] = map(device.download_array, results)
        filled_cells = cells[:, batch]
        confidence.flat[filled_cells] += missing.take(filled_cells) * patch_confidence[is_selected]
        missing.flat[filled_cells] = 0
    return Embedding((missing.shape[1] - 1, missing.shape[2] - 1), nodes, offsets, weights)


def _compute_cell_means(masks: Mask) -> GridField:
    size = masks.shape[2] // CELL_SIDE_VOXELS, masks.shape[1] // CELL_SIDE_VOXELS
    return np.stack(
        [cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) for mask in masks]
    )
