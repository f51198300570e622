"""The base of the methods that replace a propagated fill by a patch search in a video volume.

A subshot is split into overlapping temporal chunks. Each is solved from the propagated fills alone,
so a frame depends only on the one or two chunks that contain it, which are cross-faded.
"""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.inpainting.embedding import Embedding
from cleanplate.engine.inpainting.energy import Matches
from cleanplate.engine.inpainting.volume import Volume
from cleanplate.engine.remove.methods.chunk_volume import (
    ChunkVolume,
    InitialEstimate,
    VolumeOptions,
)
from cleanplate.engine.remove.methods.protocol import FillInputs
from cleanplate.engine.remove.patch import Origin
from cleanplate.engine.remove.results import Fill, Seam
from cleanplate.engine.remove.seam import measure_seam
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class ChunkParameters:
    """Temporal chunks, and the grain of their result."""

    max_frames: int = 28
    overlap_frames: int = 6
    padding_frames: int = 8  # included as sources on each side of the frames to replace
    grain_fraction: float = 0.6  # of the grain's variance in mixed patches, before restoration


PARAMETERS = ChunkParameters()


class _FillStore:
    """Fills by frame, with their images on disk."""

    def __init__(self) -> None:
        self.stubs: dict[int, Fill] = {}  # with empty images
        self._images = ScratchFile()

    def write_fill(self, frame: int, fill: Fill) -> None:
        images = fill.colour, fill.grain_fraction, fill.origin, fill.foreground_alpha
        for index, image in enumerate(images):
            self._images[frame, index] = image
        self.stubs[frame] = self._replace_images(fill, [np.empty(0)] * len(images))

    def read_fill(self, frame: int) -> Fill:
        return self._replace_images(self.stubs[frame], [self._images[frame, i] for i in range(4)])

    @staticmethod
    def _replace_images(fill: Fill, images: list[Image]) -> Fill:
        colour, grain, origin, alpha = images
        return replace(
            fill, colour=colour, grain_fraction=grain, origin=origin, foreground_alpha=alpha
        )


@dataclass(frozen=True)
class _SolvedChunk:
    """The images cover each fill's window. They are absent if there was nothing to search."""

    frames: range
    propagated: _FillStore = field(default_factory=_FillStore)
    colours: ScratchFile = field(default_factory=ScratchFile)  # the splatted patches
    covered: ScratchFile = field(default_factory=ScratchFile)  # bool: a patch contributed
    textures: ScratchFile = field(default_factory=ScratchFile)  # at the working scale
    source_frames: dict[int, list[int]] = field(default_factory=dict)


class VolumetricMethod(ABC):
    """A FillMethod whose subclasses decide what is replaced and how patches are found."""

    origin: Origin

    def __init__(
        self,
        inputs: FillInputs,
        context: ExecutionContext,
        frames: list[int],
        options: VolumeOptions,
    ) -> None:
        self._inputs, self._context, self._options = inputs, context, options
        self._chunks = plan_temporal_chunks(frames, inputs.images.space.frames)
        self._solved: list[_SolvedChunk] = []  # the latest two
        self._lock = threading.Lock()

    def plan_chunks(self) -> list[list[int]]:
        """Return the runs of hole frames that lie in the same temporal chunks."""
        hole_frames = self._inputs.images.space.hole_frames
        return [list(frames) for _, frames in groupby(hole_frames, self._find_chunks)]

    def prepare_chunk(self, frames: list[int]) -> None:
        """Solve the temporal chunks that contain `frames`, and release older ones."""
        with self._lock:
            for chunk in self._find_chunks(frames[0]):
                if all(solved.frames != chunk for solved in self._solved):
                    self._solved = [*self._solved[-1:], self._solve_chunk(chunk)]

    def compute_fill(self, frame: int) -> Fill:
        """See `FillMethod`."""
        self.prepare_chunk([frame])
        fill = self._fetch_propagated(frame)
        chunks = [chunk for chunk in self._solved if frame in chunk.colours]
        return self._mix_fill(frame, self._weight_fill(frame, fill), chunks) if chunks else fill

    @abstractmethod
    def _compute_weights(self, frame: int, fill: Fill) -> tuple[Mask, Mask]:
        """Return the `replaced_fraction` and `uncertainty` of an InitialEstimate."""

    @abstractmethod
    def _search_patches(self, volume: Volume) -> Matches | Embedding:
        """Return the source patches for the hole of `volume`."""

    def _restore_detail(  # noqa: B027 - an optional hook
        self, colour: Image, texture: Image, hole: Mask, weight: Mask
    ) -> None:
        """Restore in place, by `weight` (0 to 1), the contrast that `texture` features predict."""

    def _find_chunks(self, frame: int) -> list[range]:
        return [chunk for chunk in self._chunks if frame in chunk]

    def _fetch_propagated(self, frame: int) -> Fill:
        for chunk in self._solved:
            if frame in chunk.propagated.stubs:
                return chunk.propagated.read_fill(frame)
        return self._inputs.propagate_fill(frame)

    def _weight_fill(self, frame: int, fill: Fill) -> InitialEstimate:
        fraction, uncertainty = self._compute_weights(frame, fill)
        return InitialEstimate(fill, fraction * (fill.origin != Origin.CLEAN_PLATE), uncertainty)

    def _solve_chunk(self, frames: range) -> _SolvedChunk:
        images, context, solved = self._inputs.images, self._context, _SolvedChunk(frames)

        def estimate_frame(frame: int) -> InitialEstimate | None:
            if images.space.masks.hole.get_window(frame).is_empty:
                return None
            fill = self._fetch_propagated(frame)
            solved.propagated.write_fill(frame, fill)
            return self._weight_fill(frame, fill)

        layout = ChunkVolume(self._inputs, frames, self._options)
        volume = layout.build_volume(estimate_frame, context)
        if not volume.hole.any() or not volume.source_corners.any():
            return solved
        with images.device.use_all_cores():
            matches = self._search_patches(volume)
        splatter = layout.create_splatter(volume)

        def splat_frame(frame: int) -> None:
            index, window = frame - frames[0], solved.propagated.stubs[frame].window
            choices, group_count = matches.get_choices(index), len(images.channel_order)
            solved.colours[frame], solved.covered[frame] = splatter.splat_patches(
                index, choices, window, group_count, context.check_cancelled
            )
            solved.source_frames[frame] = (frames[0] + choices.source_frames).tolist()
            solved.textures[frame] = layout.extract_texture(volume, frame, window)

        context.run_parallel("Splatting patches", splat_frame, sorted(solved.propagated.stubs))
        return solved

    def _mix_fill(self, frame: int, estimate: InitialEstimate, chunks: list[_SolvedChunk]) -> Fill:
        """Return the propagated fill mixed with the cross-faded patches of `chunks`."""
        images, (fill, requested, uncertainty) = self._inputs.images, estimate
        colour, covered = chunks[0].colours[frame], chunks[0].covered[frame]
        for later in chunks[1:]:
            overlap = range(later.frames.start - 1, chunks[0].frames.stop)
            phase, later_covered = overlap.index(frame) / len(overlap), later.covered[frame]
            smoothstep = np.float32(phase * phase * (3 - 2 * phase))
            fade: Mask = np.where(covered, smoothstep, 1)
            fade *= later_covered
            increment: Image = fade[..., None] * (later.colours[frame] - colour)
            colour += increment
            covered |= later_covered
        fraction = requested * covered
        colour = fill.colour + fraction[..., None] * (colour - fill.colour)
        hole = images.space.masks.hole.read_mask(frame, fill.window) > 0
        self._restore_detail(colour[0], chunks[0].textures[frame], hole, fraction * uncertainty)

        plate = images.download_plate(frame, fill.window)[0]
        ring = covered & np.isfinite(plate[..., 0])
        seam = measure_seam(images.space, fill.grid, fill.window, plate, colour[0], hole, ring)
        replaced = fill.grid.downsample_image(requested, fill.window) > 0.5
        seam_fields = (
            np.where(replaced if new.ndim == 2 else replaced[..., None], new, old)
            for new, old in zip(seam, fill.seam, strict=True)
        )
        grain = PARAMETERS.grain_fraction + (1 - PARAMETERS.grain_fraction) * uncertainty
        source_frames = set(fill.source_frames).union(*(c.source_frames[frame] for c in chunks))
        return replace(
            fill,
            colour=colour,
            grain_fraction=fill.grain_fraction + fraction * (grain - fill.grain_fraction),
            origin=np.where(fraction > 0.5, np.uint8(self.origin), fill.origin),
            seam=Seam(*seam_fields),
            source_frames=sorted(source_frames),
        )


def plan_temporal_chunks(requested: list[int], frames: range) -> list[range]:
    """Return chunks of `frames` that cover the sorted `requested`, at most two on any frame."""
    padding, overlap = PARAMETERS.padding_frames, PARAMETERS.overlap_frames
    breaks = [i + 1 for i, (a, b) in enumerate(pairwise(requested)) if b - a > 2 * padding]
    chunks = []
    for first, last in pairwise([0, *breaks, len(requested)] if requested else []):
        start = max(requested[first] - padding, frames.start)
        length = min(requested[last - 1] + 1 + padding, frames.stop) - start - overlap
        count = max(1, -(-length // (PARAMETERS.max_frames - overlap)))
        starts = [start + length * index // count for index in range(count + 1)]
        chunks += [range(begin, end + overlap) for begin, end in pairwise(starts)]
    return chunks
