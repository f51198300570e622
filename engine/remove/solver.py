"""Solve a removal: all of it, or only the chunks that some frames need."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import msgspec

from cleanplate.cl_kernels.device import explain_device_errors
from cleanplate.cl_kernels.discovery import open_device
from cleanplate.engine.boundaries.thumbnails import compute_thumbnail
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Mask
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.motion.flow import create_flow_estimator
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.remove.assembly import AssembledStore, FrameRecipe
from cleanplate.engine.remove.grain import Grain
from cleanplate.engine.remove.group_solver import ChunkState, GroupSolver
from cleanplate.engine.remove.groups import split_groups
from cleanplate.engine.remove.hole_masks import MaskSequence
from cleanplate.engine.remove.inpainting_model import InpaintingModel
from cleanplate.engine.remove.inputs import RemoveInputs, RemoveSettings
from cleanplate.engine.remove.keyframes import select_keyframe
from cleanplate.engine.remove.masks.effective import read_masks
from cleanplate.engine.remove.messages import report_warnings
from cleanplate.engine.remove.metadata import RemoveMetadata, SolveWarnings, SubshotMetadata
from cleanplate.engine.remove.pipeline import Pipeline
from cleanplate.engine.remove.sequences import plan_sequences
from cleanplate.engine.remove.working_space import count_channels
from cleanplate.engine.scan import scan_plate
from cleanplate.engine.storage.hashing import hash_array
from cleanplate.engine.storage.solve import Solve, get_record_name
from cleanplate.engine.storage.store import RecordStore
from cleanplate.errors import CleanplateError


def solve_removal(
    shot: Shot, inputs: RemoveInputs, settings: RemoveSettings, context: ExecutionContext
) -> Solve:
    """Return the solve of every frame of a removal, reusing all that is cached."""
    return RemovalSolver(shot, inputs, settings, context).solve_frames(shot.frames)


class _SolvedFrame(NamedTuple):
    recipe: FrameRecipe
    sequence_index: int
    grain: Grain


class RemovalSolver:
    """Reads the mattes and scans the plate at once, and solves frames on request.

    No frame depends on which others were requested, or in which order. It is not thread-safe.
    """

    @isolate_opencv(single_threaded=True)
    def __init__(
        self, shot: Shot, inputs: RemoveInputs, settings: RemoveSettings, context: ExecutionContext
    ) -> None:
        first = shot.frames[0]
        allowed_frames = _resolve_source_frames(shot, inputs, settings)
        device = open_device(context.device, context.threads)
        context.report_status(f"Remove runs on {device.name}")
        flow = create_flow_estimator(settings.flow, context)
        model = InpaintingModel(settings.inpaint, settings.quality, device, context)

        masks, frame_hashes = read_masks(shot, inputs, settings.grow, settings.feather, context)
        read_ignored = partial(_locate_hole, masks.core, shot.display)
        plate_index = scan_plate(shot, settings.cuts, context, read_ignored)
        frame_hashes["plate"] = plate_index.frame_hashes
        clean_hashes = {
            str(frame - first): hash_array(clip.read_window(frame, shot.canvas))
            for frame, clip in inputs.clean.items()
        }
        # Keys contain neither frame numbers nor paths. The frames of a sequence imply its cuts.
        sources = settings.sources and sorted(frame - first for frame in allowed_frames)
        controls = asdict(settings) | {"flow": flow.identity, "sources": sources, "cuts": None}
        controls["inpaint"] = model.identity
        key_inputs = clean_hashes, shot.display, shot.pixel_aspect, device.name
        planes = [(plane.frame - first, plane.points) for plane in inputs.planes]
        self._pipeline = Pipeline(
            shot,
            dict(zip(shot.frames, plate_index.frame_hashes, strict=True)),
            inputs.clean,
            allowed_frames,
            settings,
            controls,
            (key_inputs, planes),
            flow,
            model,
            device,
            context,
            inputs.planes,
        )
        input_hashes = dict(enumerate(zip(*frame_hashes.values(), strict=True), first))
        self._sequences = plan_sequences(shot, plate_index, masks, input_hashes, inputs.clean)
        self._masks, self._frame_hashes, self._clean_hashes = masks, frame_hashes, clean_hashes
        self._channel_count = count_channels(shot.plate, first)
        self._groups: dict[int, list[GroupSolver]] = {}  # by index of an unfinished sequence
        self._solved: dict[int, _SolvedFrame] = {}  # by index in the shot
        self._missing_areas: dict[int, int] = {}  # likewise
        self._paint_index: int | None = None
        self._prepared: set[int] = set()  # the indices of the sequences whose warnings are known
        self._warnings = SolveWarnings([], [])  # that have not been reported

    @isolate_opencv(single_threaded=True)
    def solve_frames(self, frames: Collection[int]) -> Solve:
        """Return a solve that has the records of at least `frames` and of all earlier requests."""
        first, is_first_request = self._pipeline.shot.frames[0], not self._solved
        requested = {frame for frame in frames if frame - first not in self._solved}
        with explain_device_errors():
            for index, sequence in enumerate(self._sequences):
                if numbers := sorted(sequence.renumber_values(dict.fromkeys(requested))):
                    for group in self._prepare_sequence(index):
                        for state in group.states:
                            _request_frames(state, numbers, is_first_request)
                    self._solve_sequence(index)
        self._report_findings()
        return self._build_solve()

    @isolate_opencv(single_threaded=True)
    def cache_chunks(self, frames: Collection[int]) -> None:
        """Put in the cache the masks of the sequences, and the chunks, that start on `frames`.

        Jobs whose `frames` partition the shot share its chunks out. With no `frames`, only the
        masks are cached, of every sequence.
        """
        with explain_device_errors():
            for index, sequence in enumerate(self._sequences):
                numbers = {n for n, frame in sequence.shot_frames.items() if frame in frames}
                if numbers or not frames:
                    for group in self._prepare_sequence(index):
                        for state in group.states:
                            if state.chunk.core.start in numbers:
                                state.requested_count = len(state.hole_frames)
                    self._solve_sequence(index)
                    self._groups.pop(index, None)

    def _prepare_sequence(self, index: int) -> list[GroupSolver]:
        """Return the groups of a sequence, after running its mask stages."""
        if index not in self._groups:
            sequence, shot = self._sequences[index], self._pipeline.shot
            indices = {n: frame - shot.frames[0] for n, frame in sequence.shot_frames.items()}
            masks, groups, suspect_frames = sequence.renumber_masks(self._masks), [], list[int]()
            if not masks.hole.is_empty:
                pipeline = self._pipeline.renumber_inputs(sequence)
                masks, suspect_frames = pipeline.prepare_masks(masks)
                group_masks = split_groups(masks, sequence.frames, shot.canvas)
                groups = [GroupSolver(pipeline, each, indices) for each in group_masks]
            if index not in self._prepared:
                blank_frames = sequence.frames if sequence.is_blank else ()
                self._warnings.blank_indices.extend(self._list_indices(index, blank_frames))
                self._warnings.suspect_matte_indices.extend(
                    self._list_indices(index, suspect_frames)
                )
            self._prepared.add(index)
            self._groups[index] = groups
        return self._groups[index]

    def _solve_sequence(self, index: int) -> None:
        """Solve the requested frames of a sequence, and note every frame that is now complete."""
        groups, sequence = self._groups[index], self._sequences[index]
        for other in (each for others in self._groups.values() for each in others):
            if not any(other is group for group in groups):
                other.analyses.clear()
        while tasks := [
            partial(group.solve_span, span, states)
            for group in groups
            for span, states in group.list_pending_spans().items()
        ]:
            self._pipeline.context.run_tasks("Solving", tasks)

        states = [state for group in groups for state in group.states]
        for number in sequence.frames:
            if solved := _describe_frame(groups, number):
                indices = self._list_indices(index, [number])
                recipe = FrameRecipe(indices[0], solved[0], self._channel_count)
                self._solved |= dict.fromkeys(indices, _SolvedFrame(recipe, index, solved[1]))
        areas: dict[int, int] = {}
        for summary in (state.summary for state in states if not sequence.is_blank):
            for shot_index, area in summary.missing_areas if summary else ():
                areas[shot_index] = areas.get(shot_index, 0) + area
        self._missing_areas |= areas
        if all(state.solved_count == len(state.hole_frames) for state in states):
            del self._groups[index]

    def _list_indices(self, sequence_index: int, numbers: Iterable[int]) -> list[int]:
        """Return the indices in the shot at which the frames `numbers` of a sequence appear."""
        holds, first = self._sequences[sequence_index].holds, self._pipeline.shot.frames[0]
        return [frame - first for number in numbers for frame in holds[number]]

    def _report_findings(self) -> None:
        """Report the warnings and the advice that are new since the last request."""
        context, first = self._pipeline.context, self._pipeline.shot.frames[0]
        report_warnings(self._warnings, first, context)
        self._warnings, previous_index = SolveWarnings([], []), self._paint_index
        self._paint_index = select_keyframe(self._missing_areas) if self._missing_areas else None
        if self._paint_index is not None and previous_index is None:
            context.report_advice(
                "Some background is never seen. To paint it, "
                f"give frame {first + self._paint_index} as a clean plate"
            )

    def _build_solve(self) -> Solve:
        pipeline, subshots = self._pipeline, []
        for index, frame in sorted(self._solved.items()):
            previous = self._solved.get(index - 1)
            if previous is None or previous[1:] != frame[1:]:
                subshots.append(SubshotMetadata(index, frame.grain))
        metadata = RemoveMetadata(
            subshots, self._paint_index, pipeline.settings, self._clean_hashes
        )
        recipes = {get_record_name(index): frame.recipe for index, frame in self._solved.items()}
        store = AssembledStore(pipeline.context.cache.directory, is_cached=True, recipes=recipes)
        frames = pipeline.shot.frames
        unsolved = frozenset(frame for frame in frames if frame - frames[0] not in self._solved)
        metadata_values = msgspec.to_builtins(metadata)
        return Solve("remove", store, frames, self._frame_hashes, metadata_values, "", unsolved)


def _locate_hole(holes: MaskSequence, display: Window, frame: int) -> Mask:
    """Return the pixels (bool) of the thumbnail of `frame` that its hole touches."""
    return compute_thumbnail(holes.read_mask(frame, display)[..., None]) > 0


def _request_frames(state: ChunkState, numbers: list[int], is_first_request: bool) -> None:
    """Request the hole frames of a chunk that the sorted frames `numbers` depend on.

    The first request stops at its last frame, which is in view. A later one suggests playback, so
    it completes the chunk, whose frames are filled in parallel. So does the only chunk there is.
    """
    if needed := [number for number in numbers if number in state.hole_frames]:
        is_whole = not is_first_request or state.chunk.core == state.chunk.spans[-1].frames
        last = state.chunk.frames[-1] if is_whole else needed[-1]
        state.requested_count = max(state.requested_count, bisect_right(state.hole_frames, last))


def _describe_frame(
    groups: list[GroupSolver], number: int
) -> tuple[list[list[tuple[RecordStore, float]]], Grain] | None:
    """Return `FrameRecipe.groups` and the grain of a frame, or None if it is not solved yet."""
    parts, grains = [], []
    for group in groups:
        states = [state for state in group.states if number in state.chunk.frames]
        if number in states[0].hole_frames:
            if any(number not in state.hole_frames[: state.solved_count] for state in states):
                return None
            parts.append([(s.store, s.chunk.compute_weight(number)) for s in states if s.store])
            grains += [summary.grain] if (summary := states[-1].summary) else []
    return parts, grains[0] if grains else Grain()


def _resolve_source_frames(
    shot: Shot, inputs: RemoveInputs, settings: RemoveSettings
) -> frozenset[int]:
    """Return the frames that may be sampled, after checking the frame numbers that were given."""
    span = f"{shot.frames[0]}-{shot.frames[-1]}"
    for frame in inputs.clean:
        if frame not in shot.frames:
            raise CleanplateError(f"the clean plate at {frame} is outside the shot: use {span}")
    for frame, _ in inputs.planes:
        if frame not in shot.frames:
            raise CleanplateError(f"the plane at {frame} is outside the shot: use {span}")
    if settings.sources is None:
        return frozenset(shot.frames)
    allowed_frames = frozenset(frame for frame in settings.sources if frame in shot.frames)
    if settings.sources and not allowed_frames:
        raise CleanplateError(f"none of the source frames is in the shot: use frames in {span}")
    return allowed_frames
