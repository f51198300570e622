"""Minimise the patch energy of a volume (Le 2019, chapter 5): search and vote, coarse to fine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.cl_kernels.device import Device
from cleanplate.cl_kernels.ops import patch
from cleanplate.engine.image.arrays import GridField
from cleanplate.engine.image.window import Window
from cleanplate.engine.inpainting.splatting import PatchChoices
from cleanplate.engine.inpainting.volume import (
    CELL_SIDE_VOXELS,
    PATCH_SIDE_VOXELS,
    TEMPORAL_STRIDE_FRAMES,
    Volume,
    apply_patch_morphology,
)

TEMPORAL_RADIUS_FRAMES = 2  # of a patch, on each side of its middle frame
HOLE_VOXELS_PER_LAUNCH = 500_000  # cancellation is checked between launches


@dataclass(frozen=True)
class EnergyParameters:
    """The tuning of the pyramid, the search and the vote. Lengths are in a level's voxels."""

    min_sources_per_frame: int = 60  # source patches that a coarser level must have
    coarsest_hole_depth: int = 8  # the pyramid ends when the hole is no deeper than this
    max_dense_hole_voxels: int = 20_000  # up to this size a coarse level's stride is halved
    known_weight: int = 16  # of a voxel outside the hole, in a match cost
    estimated_weight: int = 4  # of a voxel in the hole
    spatial_penalty: float = 0.7  # these four are the members of OffsetPenalties
    temporal_penalty: float = 0.7
    distance_penalty: float = 0.005  # for each voxel of the finest level
    other_frame_penalty: float = 0.2
    jumps: tuple[int, ...] = 3, 7, 15  # in lattice nodes; one for each iteration, in a cycle
    min_global_search_downscale: int = 16  # finer levels only refine, which keeps copies coherent
    depth_decay: float = 1.3  # divides a patch's vote weight for each voxel of depth in the hole
    max_decay_depth: int = 24
    error_exponent: float = 0.5  # a vote weight is proportional to error ** -error_exponent
    error_offset: float = 10  # added to the mean squared error first
    prior_blend: tuple[float, float, float] = 0.0, 0.2, 0.1  # of colour, texture and flow
    colour_blend: float = 0.8  # added at full prior weight, where the prior is real pixels


PARAMETERS = EnergyParameters()


@dataclass(frozen=True)
class Matches:
    """The source of each patch (slices, rows, columns) of the finest lattice."""

    offsets: NDArray[np.int32]  # (..., 4): x, y, frames, 0
    vote_weights: NDArray[np.float32]  # 0 for a patch without a source

    def get_choices(self, frame_index: int) -> PatchChoices:
        """Return the sources of the patches that span the volume's frame `frame_index`."""
        distances = np.abs(np.arange(len(self.offsets)) * TEMPORAL_STRIDE_FRAMES - frame_index)
        slices = np.flatnonzero(distances <= TEMPORAL_RADIUS_FRAMES)
        tent = (TEMPORAL_RADIUS_FRAMES + 1 - distances[slices]).astype(np.float32)
        weights = np.moveaxis(self.vote_weights[slices], 0, -1) * np.square(tent)
        offsets = np.moveaxis(self.offsets[slices], 0, -2)
        offsets[..., 2] += frame_index
        for index in range(1, len(slices)):  # merge equal offsets, so that each is splatted once
            is_equal = (offsets[:, :, index] == offsets[:, :, index - 1]).all(axis=-1)
            previous: GridField = weights[..., index - 1]
            carried: GridField = is_equal * previous
            weights[..., index] += carried
            weights[..., index - 1] *= ~is_equal
        return PatchChoices(offsets, np.stack([weights, weights], axis=-1))


def minimise_patch_energy(
    device: Device, volume: Volume, iteration_count: int, check_cancelled: Callable[[], None]
) -> Matches:
    """Return a source for each patch that overlaps the hole; `volume` must have a source patch.

    The coarsest and the dense levels run twice `iteration_count` iterations, the others half.
    """
    pyramid = [volume]
    while int(volume.hole_depth.max()) > PARAMETERS.coarsest_hole_depth * pyramid[-1].downscale:
        check_cancelled()
        coarser = pyramid[-1].downsample_volume()
        source_count = np.count_nonzero(coarser.source_corners)
        if source_count < PARAMETERS.min_sources_per_frame * len(volume.hole):
            break
        pyramid.append(coarser)
    level = None
    while pyramid:
        check_cancelled()
        is_coarsest = level is None
        level = _PyramidLevel(device, pyramid.pop(), level, check_cancelled)
        if is_coarsest:
            level.initialise_inwards()
        else:
            level.vote_patches()
        is_refining = not is_coarsest and level.lattice.stride == CELL_SIDE_VOXELS
        is_global = is_coarsest or level.volume.downscale >= PARAMETERS.min_global_search_downscale
        for index in range(max(1, iteration_count // 2) if is_refining else 2 * iteration_count):
            if index:
                level.vote_patches()
            level.search_patches(max(level.volume.size) if is_global else 2)
    assert level is not None
    return Matches(device.download_array(level.lattice.offsets), level.compute_vote_weights())


class _PyramidLevel:
    """One scale of the problem, in device memory."""

    def __init__(
        self,
        device: Device,
        volume: Volume,
        coarser: "_PyramidLevel | None",
        check_cancelled: Callable[[], None],
    ) -> None:
        self.volume, self._device, self._check_cancelled = volume, device, check_cancelled
        width, height, frame_count = volume.size
        hole_size = int(np.count_nonzero(volume.hole))
        is_small = hole_size <= PARAMETERS.max_dense_hole_voxels * frame_count**0.5
        stride = CELL_SIDE_VOXELS // 2 if is_small and volume.downscale > 1 else CELL_SIDE_VOXELS
        self._nodes = tuple(slice(0, n - PATCH_SIDE_VOXELS + 1, stride) for n in (height, width))
        self._slices_per_launch = max(
            1, HOLE_VOXELS_PER_LAUNCH * frame_count // max(hole_size, 1) // TEMPORAL_STRIDE_FRAMES
        )
        self._frames = range(0, frame_count, TEMPORAL_STRIDE_FRAMES)  # of the lattice's slices
        overlaps = apply_patch_morphology(cv2.MORPH_DILATE, volume.hole)[:, *self._nodes]
        self._is_active = np.stack(
            [overlaps[max(0, frame - 1) : frame + 2].any(axis=0) for frame in self._frames]
        )
        offsets = np.zeros((*self._is_active.shape, 4), np.int32)
        if coarser:
            offsets = coarser.upsample_offsets(self._is_active.shape, stride)
        costs = np.where(self._is_active, np.float32(np.inf), np.float32(-1))
        self.lattice = patch.Lattice(
            device.upload_array(offsets), device.upload_array(costs), stride, TEMPORAL_RADIUS_FRAMES
        )
        self._prior = self._upload_prior()
        self._hole_window = Window.from_mask(np.asarray(volume.hole.any(axis=0)))
        self._seed = 0
        # Patches near the edge of the hole contain known voxels, so their votes weigh more.
        centre = PATCH_SIDE_VOXELS // 2
        depth = volume.hole_depth[::TEMPORAL_STRIDE_FRAMES, centre:, centre:][:, *self._nodes]
        depth = np.minimum(depth, PARAMETERS.max_decay_depth).astype(np.float32)
        self._confidence = np.float32(PARAMETERS.depth_decay) ** -depth
        weights = volume.make_weights(PARAMETERS.known_weight, PARAMETERS.estimated_weight)
        self._device_volume = volume.upload_volume(device, weights)
        self._patch_weights = self._sum_patch_weights(weights)
        if coarser:
            self.search_patches(radius=1)

    def initialise_inwards(self) -> None:
        """Fill the hole in layers from its edge; deeper voxels count only by their prior weight."""
        depth, estimated_weight = self.volume.hole_depth, PARAMETERS.estimated_weight
        prior_weights = np.maximum(1, self.volume.prior_weight // (255 // estimated_weight))
        max_depth = min(int(depth.max()), 4 * PATCH_SIDE_VOXELS)
        for filled_depth in [*range(0, max_depth, 1 + max_depth // PATCH_SIDE_VOXELS), 255]:
            weights = np.where(depth <= filled_depth, np.uint8(estimated_weight), prior_weights)
            weights[depth == 0] = PARAMETERS.known_weight
            self._device_volume = self._device_volume._replace(
                weights=self._device.upload_array(weights)
            )
            self._patch_weights = self._sum_patch_weights(weights)
            for _ in range(2 if filled_depth else 4):
                self.search_patches(max(self.volume.size))
            self.vote_patches()

    def search_patches(self, radius: int) -> None:
        """Improve every patch's offset once, with a random search within `radius` voxels."""
        device, volume, lattice = self._device, self._device_volume, self.lattice
        penalties = patch.OffsetPenalties(
            PARAMETERS.spatial_penalty,
            PARAMETERS.temporal_penalty,
            PARAMETERS.distance_penalty * self.volume.downscale,
            PARAMETERS.other_frame_penalty,
        )
        reuse_penalty = device.upload_array(self._compute_reuse_penalty())
        period = 2 * lattice.stride // CELL_SIDE_VOXELS
        for _ in range(2):  # once for each parity
            self._seed += 1
            jump = PARAMETERS.jumps[self._seed // 2 % len(PARAMETERS.jumps)]
            search_pass = patch.SearchPass(jump, radius, period, self._seed)
            for slices in self._split_launches(len(self._frames), self._slices_per_launch):
                patch.search_patches(
                    device, volume, lattice, slices, search_pass, penalties, reuse_penalty
                )

    def vote_patches(self) -> None:
        """Replace the hole's voxels with the weighted mean of their current sources."""
        device, volume, window = self._device, self._device_volume, self._hole_window
        weights = device.upload_array(self.compute_vote_weights())
        frames_per_launch = TEMPORAL_STRIDE_FRAMES * self._slices_per_launch
        for frames in self._split_launches(len(self.volume.hole), frames_per_launch):
            patch.vote_patches(device, volume, self.lattice, window, frames, weights, self._prior)

    def compute_vote_weights(self) -> NDArray[np.float32]:
        """Return each patch's vote weight (slices, rows, columns); 0 if it has no source."""
        costs = self._device.download_array(self.lattice.costs)
        error = np.abs(costs) / self._patch_weights + PARAMETERS.error_offset
        weights = (costs > 0) * self._confidence * (100 / error) ** PARAMETERS.error_exponent
        return np.asarray(weights, np.float32)

    def upsample_offsets(self, shape: tuple[int, ...], stride: int) -> NDArray[np.int32]:
        """Return the offsets for the next finer level's lattice of `shape` and `stride`."""
        offsets = self._device.download_array(self.lattice.offsets)
        for axis in 1, 2:
            centres = (np.arange(shape[axis]) * stride + PATCH_SIDE_VOXELS / 2) / 2
            nearest = np.floor((centres - PATCH_SIDE_VOXELS / 2) / self.lattice.stride + 0.5)
            offsets = offsets.take(nearest.astype(int), axis, mode="clip")
        return np.asarray(offsets * np.array([2, 2, 1, 0], np.int32))

    def _upload_prior(self) -> patch.VotePrior:
        volume = self.volume
        return patch.VotePrior(
            self._device.upload_array(volume.voxels),
            self._device.upload_array(volume.prior_weight),
            np.repeat(PARAMETERS.prior_blend, (3, 3, 2)),
            np.repeat((PARAMETERS.colour_blend, 0), (3, 5)),
        )

    def _compute_reuse_penalty(self) -> NDArray[np.float32]:
        """Return, for each lattice node, the local mean of source use counts in excess of 1.

        It raises the match cost, so that one low-contrast patch cannot tile the hole.
        """
        is_active, stride = self._is_active, self.lattice.stride
        offsets = self._device.download_array(self.lattice.offsets)[is_active][:, 2::-1]
        nodes = np.argwhere(is_active) + offsets // (TEMPORAL_STRIDE_FRAMES, stride, stride)
        indices = np.ravel_multi_index(tuple(nodes.T), is_active.shape, "clip")
        use_counts = np.bincount(indices, minlength=is_active.size).astype(np.float32)
        size = (PATCH_SIDE_VOXELS // stride + 1,) * 2
        means = np.stack([cv2.blur(counts, size) for counts in use_counts.reshape(is_active.shape)])
        excess: GridField = means - 1
        return excess.clip(0).astype(np.float32)

    def _sum_patch_weights(self, weights: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the sum of `weights` over each patch, as estimated from its middle frame."""
        size, radius = (PATCH_SIDE_VOXELS, PATCH_SIDE_VOXELS), TEMPORAL_RADIUS_FRAMES
        return np.stack(
            [
                cv2.boxFilter(weights[frame], cv2.CV_32F, size, None, (0, 0), False)[self._nodes]
                * len(weights[max(0, frame - radius) : frame + radius + 1])
                for frame in self._frames
            ]
        )

    def _split_launches(self, count: int, max_length: int) -> Iterator[range]:
        """Yield consecutive ranges that cover `count`, each after the last launch has completed."""
        for start in range(0, count, max_length):
            self._check_cancelled()
            yield range(start, min(start + max_length, count))
            self._device.finish_queue()
