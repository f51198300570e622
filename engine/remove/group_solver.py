"""Solve the chunks of one group of holes, each from the shortest span of frames that suffices."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial

import msgspec

from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.remove import stages
from cleanplate.engine.remove.blend import blend_fills
from cleanplate.engine.remove.calibration import list_grain_pairs
from cleanplate.engine.remove.chunks import Chunk, Span, plan_chunks
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.grey import GreyFrames
from cleanplate.engine.remove.hole_masks import HoleMasks
from cleanplate.engine.remove.metadata import ChunkSummary
from cleanplate.engine.remove.pipeline import Analysis, Pipeline
from cleanplate.engine.remove.working_space import compute_working_space
from cleanplate.engine.storage.solve import get_record_name
from cleanplate.engine.storage.store import RecordStore

MAX_RETAINED_ANALYSES = 2
_SUMMARY_RECORD = "summary"  # a ChunkSummary, or null if the span does not suffice


@dataclass
class ChunkState:
    """The progress of one chunk."""

    chunk: Chunk
    hole_frames: list[int]
    level: int = 0  # the index of the span that is in use, or is tried next
    summary: ChunkSummary | None = None  # set once that span is known to suffice
    store: RecordStore | None = None  # of that span
    solved_count: int = 0  # of `hole_frames`
    requested_count: int = 0

    @property
    def span(self) -> Span:
        return self.chunk.spans[self.level]

    @property
    def is_pending(self) -> bool:
        """Whether a requested frame has no record yet."""
        return self.solved_count < self.requested_count


@dataclass
class GroupSolver:
    """One group of the sequence of `pipeline`. `indices` maps its frames to indices in the shot."""

    pipeline: Pipeline
    masks: HoleMasks
    indices: Mapping[int, int]
    # Of the spans that have chunks left, so that the next request does not analyse them again.
    analyses: dict[Span, Analysis] = field(default_factory=dict)

    def __post_init__(self) -> None:
        pipeline, shot = self.pipeline, self.pipeline.shot
        self._space = compute_working_space(
            shot, shot.frames, self.masks, pipeline.settings.quality
        )
        self._frame_hashes: dict[int, object] = {}
        self._failed_spans: set[Span] = set()
        self.states = [
            ChunkState(chunk, self._space.select_frames(chunk.frames).hole_frames)
            for chunk in plan_chunks(shot.frames, pipeline.has_distant_inputs)
        ]

    def list_pending_spans(self) -> dict[Span, list[ChunkState]]:
        """Return the chunks that the cache cannot supply, by the span that each tries next."""
        pending: dict[Span, list[ChunkState]] = {}
        for state in self.states:
            if state.is_pending:
                self._load_chunk(state)
            if state.is_pending:
                pending.setdefault(state.span, []).append(state)
        if pending:
            self._grey, self._grain  # noqa: B018 - create them before threads share them
        return pending

    def solve_span(
        self, span: Span, states: Sequence[ChunkState], context: ExecutionContext
    ) -> None:
        """Solve the requested frames of `states` from `span`, or move them to their next span."""
        pipeline = replace(self.pipeline, context=context)
        analysis = self.analyses.pop(span, None)
        if not (analysis or span in self._failed_spans):
            analysis = pipeline.analyse_span(self._space, self._grey, self._grain, span)
        if not analysis:
            self._failed_spans.add(span)
        for state in states:
            store, summary = self._open_store(state), None
            if analysis:
                areas = analysis.missing_areas.items()
                core_areas = [(self.indices[n], area) for n, area in areas if n in state.chunk.core]
                summary = ChunkSummary(analysis.grain, core_areas)
            store.write_record(_SUMMARY_RECORD, {"json": json.dumps(msgspec.to_builtins(summary))})
            if not analysis:
                state.level += 1
                continue
            frames = state.hole_frames[: state.requested_count]
            blend = partial(blend_fills, analysis.space, analysis.method, analysis.background)
            blend(frames, store, self.indices, pipeline.device, context)
            state.store, state.summary, state.solved_count = store, summary, len(frames)
        served = (state for state in self.states if span in state.chunk.spans[state.level :])
        if analysis and any(state.solved_count < len(state.hole_frames) for state in served):
            self.analyses[span] = analysis
            for oldest in list(self.analyses)[:-MAX_RETAINED_ANALYSES]:
                self.analyses.pop(oldest, None)

    @cached_property
    def _grey(self) -> GreyFrames:
        """The grey frames, which overlapping spans share."""
        return GreyFrames(self._space, self.pipeline.device)

    @cached_property
    def _grain(self) -> Grain | None:
        """The grain of all chunks, so that it cannot change between them; None for one chunk."""
        is_split = len(self.states) > 1
        return self.pipeline.measure_shared_grain(self._space, self._grey) if is_split else None

    def _load_chunk(self, state: ChunkState) -> None:
        """Advance `state` past the spans that are known to fail, and the records that exist."""
        while record := (store := self._open_store(state)).read_record(_SUMMARY_RECORD):
            summary = msgspec.convert(json.loads(str(record["json"])), ChunkSummary | None)
            if summary is None:
                state.level += 1
                continue
            state.store, state.summary = store, summary
            for frame in state.hole_frames[state.solved_count : state.requested_count]:
                if not store.read_record(get_record_name(self.indices[frame])):
                    return
                state.solved_count += 1
            return

    def _open_store(self, state: ChunkState) -> RecordStore:
        """Return the store that is named by all that `state` reads in its current span."""
        pipeline, space, span = self.pipeline, self._space, state.span
        ranges = state.chunk.core, state.chunk.frames, span.targets
        grain_pairs = list_grain_pairs(space) if len(self.states) > 1 else []
        key = stages.BLEND.compute_chained_key(
            pipeline.key_controls,
            pipeline.key_inputs,
            [self._hash_frames(frames) for frames in (span.frames, *grain_pairs)],
            [(each.start - span.frames.start, len(each)) for each in ranges],
            [span.margin, space.scale, astuple(space.tone), space.has_keep_matte],
        )
        return pipeline.context.cache.open_store("remove", key)

    def _hash_frames(self, frames: Iterable[int]) -> list[object]:
        hashes, plate_hashes = self._frame_hashes, self.pipeline.plate_hashes
        for frame in (frame for frame in frames if frame not in hashes):
            mask_hashes = [each.hash_mask(frame) for each in self.masks.get_sequences().values()]
            hashes[frame] = self.indices[frame], plate_hashes[frame], mask_hashes
        return [hashes[frame] for frame in frames]
