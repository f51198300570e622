"""The sources stage: for each frame, the frames that show its hole, and the warp to each.

For each layer, a forward and a backward sweep pass a short candidate list from frame to frame. Each
frame composes the candidates' warps with one step of motion and drops those it does not need, so a
pixel is sampled once, at a cost that is independent of the source's distance.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.grid import dilate_mask
from cleanplate.engine.motion.warp import Warp
from cleanplate.engine.remove import fidelity
from cleanplate.engine.remove.frame_cache import FrameCache
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.results import (
    DIRECTIONS,
    Fidelity,
    MotionLayer,
    SourceKind,
    SourceLists,
    Sources,
)
from cleanplate.engine.remove.visibility import Candidate, LayerVisibility
from cleanplate.engine.storage.scratch import ScratchFile


@dataclass(frozen=True)
class SourceParameters:
    """The density and number of candidates."""

    dense_frames: int = 3  # all frames this near are candidates; beyond, the stride doubles
    max_candidates: int = 24
    min_contribution_cells: int = 2
    max_foreground_distance: int = 12  # frames
    grainy_variance_fraction: float = 0.7  # above this `Grain.variance_fraction`...
    grainy_source_count: int = 3  # ...this many sources are averaged in each direction


PARAMETERS = SourceParameters()


def select_sources(
    images: FrameCache,
    grey: GreyFrames,
    layers: Sequence[MotionLayer],
    grain: Grain,
    allowed_frames: Collection[int],
    source_count: int,
    context: ExecutionContext,
) -> Sources:
    """Return the sources of every layer, from `allowed_frames` and the clean plates.

    `source_count` is the number of background sources for each pixel in each direction, unless
    the grain is strong enough to require averaging.
    """
    if grain.variance_fraction > PARAMETERS.grainy_variance_fraction:
        source_count = PARAMETERS.grainy_source_count
    sweeps, fidelities = {}, fidelity.measure_fidelity(grey, layers[0], context)
    for layer in layers:
        visibility = LayerVisibility(images, grey, layer)
        count, clean_frames = (
            (source_count, images.clean_plates) if layer.is_background else (1, {})
        )
        for direction in DIRECTIONS:
            sweep = _Sweep(visibility, direction, count, allowed_frames, clean_frames, fidelities)
            sweeps[layer.index, direction] = sweep
    iterators = [sweep.iterate_frames() for sweep in sweeps.values()]
    context.run_iterators("Finding sources", iterators, len(images.space.frames))
    missing = ScratchFile()
    for frame in images.space.hole_frames:
        missing[frame] = sweeps[0, -1].missing[frame] & sweeps[0, 1].missing[frame]
    return Sources(
        {key: sweep.lists for key, sweep in sweeps.items()}, source_count, missing, fidelities
    )


@dataclass(frozen=True)
class _Sweep:
    """Finds the sources of one layer that lie in `direction` from each frame."""

    visibility: LayerVisibility
    direction: int
    required_count: int
    allowed_frames: Collection[int]
    clean_frames: Collection[int]
    fidelities: dict[int, Fidelity]
    lists: SourceLists = field(default_factory=SourceLists)
    missing: ScratchFile = field(default_factory=ScratchFile)

    def iterate_frames(self) -> Iterator[None]:
        """Fill `lists` and `missing` as far as the last hole frame, yielding once per frame."""
        space, layer = self.visibility.space, self.visibility.layer
        max_distance = PARAMETERS.max_foreground_distance
        candidates: list[Candidate] = []
        frames = space.frames[:: -self.direction]
        for frame in frames[: frames.index(space.hole_frames[:: -self.direction][-1]) + 1]:
            yield
            upcoming = range(frame, frame - self.direction * max_distance, -self.direction)
            if not (layer.is_background or any(other in layer.coverage for other in upcoming)):
                candidates = []
                continue
            if (neighbour := frame + self.direction) in space.frames:
                step = layer.compute_warp(frame, neighbour)
                candidates = [candidate.prepend_warp(step) for candidate in candidates]
                if neighbour in self.allowed_frames:
                    candidates.insert(0, Candidate(neighbour, SourceKind.PLATE, step))
            if frame in self.clean_frames:
                identity = Warp.from_homography(space.get_grid(frame))
                candidates.insert(0, Candidate(frame, SourceKind.CLEAN_PLATE, identity))
            if not layer.is_background:
                candidates = [c for c in candidates if abs(c.frame - frame) <= max_distance]
            if frame in layer.coverage:
                candidates = self._select_candidates(frame, candidates)
            else:
                candidates = [
                    c for c in candidates if self._is_on_stride(frame, c) or c is candidates[-1]
                ][: PARAMETERS.max_candidates]

    def _select_candidates(self, frame: int, candidates: list[Candidate]) -> list[Candidate]:
        """Record the sources that `frame` needs, and return the candidates for the next frame."""
        layer, min_cells = self.visibility.layer, PARAMETERS.min_contribution_cells
        hole = layer.read_coverage(frame)
        # Cells that are masked next to the hole may be inside it a few frames later.
        if layer.is_background:
            target = hole | (np.add(*self.visibility.read_masking(frame)) > 0.5)
        else:
            target = dilate_mask(hole, 2)
        visibilities = [self.visibility.compute_visibility(source) for source in candidates]
        on_stride = [self._is_on_stride(frame, source) for source in candidates]
        comparisons = [(self.fidelities, frame, source.frame, source.kind) for source in candidates]
        degraded = [layer.is_background and fidelity.is_degraded(*each) for each in comparisons]
        clear, unmasked = np.zeros((2, *hole.shape), bool)
        for visible, is_on_stride, is_degraded in zip(
            visibilities, on_stride, degraded, strict=True
        ):
            if is_on_stride and not is_degraded:
                clear |= visible.clear
        counts, retained = np.zeros(hole.shape, np.uint8), []
        max_detail = np.full(hole.shape, -np.inf, np.float32)  # of the nearer sources
        for index, (source, visible) in enumerate(zip(candidates, visibilities, strict=True)):
            if fidelity.is_unusable(*comparisons[index]):
                retained += [source] if on_stride[index] else []
                continue
            detail = self.fidelities[source.frame].detail
            is_better = max_detail < detail - fidelity.PARAMETERS.min_detail_gain
            useful = visible.partial & (counts < self.required_count)
            useful &= ~(visible.occluded & unmasked)
            if degraded[index]:
                useful &= is_better
            # Off the stride, a candidate is retained only while no other shows the same cells.
            contribution = visible.clear & ~clear
            if on_stride[index]:
                contribution = useful | (visible.clear & is_better)
            if np.count_nonzero(target & contribution) < min_cells:
                continue
            shows_new_cells = (hole & visible.unmasked & ~unmasked).any()
            if shows_new_cells or np.count_nonzero(hole & useful) >= min_cells:
                if layer.is_background:
                    source = self.visibility.correct_drift(frame, source)
                self.lists.append_source(frame, source.create_map(useful))
                supplied = visible.clear
                unmasked |= visible.unmasked
            else:
                supplied = visible.clear & ~hole
            retained.append(source)
            np.maximum(max_detail, detail, out=max_detail, where=supplied)
            if not degraded[index]:
                counts += supplied
                clear |= visible.clear
        self.missing[frame] = hole & ~unmasked
        dense = PARAMETERS.dense_frames
        while len(retained) > PARAMETERS.max_candidates:
            spans = [abs(a.frame - b.frame) for a, b in zip(retained, retained[2:], strict=False)]
            del retained[1 + dense + int(np.argmin(spans[dense:]))]
        return retained

    def _is_on_stride(self, frame: int, source: Candidate) -> bool:
        """Return whether `source` is in the regularly thinned set, which seldom changes."""
        frames, distance = self.visibility.space.frames, abs(source.frame - frame)
        stride = 1 << (max(distance - 1, 0) // PARAMETERS.dense_frames).bit_length()
        is_pinned = source.kind == SourceKind.CLEAN_PLATE or source.frame == frames[-1]
        return is_pinned or not (source.frame - frames[0]) % stride
