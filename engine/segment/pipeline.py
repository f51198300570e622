"""Segment's pipeline: scan the plate, track each object, then add edges and effects."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby

import msgspec

from cleanplate.engine.effects.detector import get_detector_key
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.motion.flow import create_flow_estimator, list_opencl_gpus
from cleanplate.engine.opencv_state import isolate_opencv
from cleanplate.engine.scan import scan_plate
from cleanplate.engine.segment.carried import PARAMETERS as CARRY_PARAMETERS
from cleanplate.engine.segment.carried import CarriedShapes
from cleanplate.engine.segment.crops import CropSampler
from cleanplate.engine.segment.detection import DetectionStore
from cleanplate.engine.segment.effects import EffectTrack
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.matting.edges import ObjectShape
from cleanplate.engine.segment.matting.refinement import REFINEMENT_KEY, refine_frame
from cleanplate.engine.segment.metadata import SegmentMetadata, read_metadata
from cleanplate.engine.segment.prompts import CARRIED_STROKE_KINDS, EFFECT_NAMES, Prompts
from cleanplate.engine.segment.recent_scan import (
    FrameScan,
    RecentScan,
    StaleScanError,
    VerifiedPlate,
)
from cleanplate.engine.segment.trackers.object_track import ObjectTrack
from cleanplate.engine.segment.trackers.registry import Tracker, create_tracker
from cleanplate.engine.segment.trackers.uncertainty import list_uncertain_frames
from cleanplate.engine.storage.hashing import hash_json
from cleanplate.engine.storage.solve import Solve, get_record_name
from cleanplate.engine.storage.store import Record, RecordStore
from cleanplate.errors import CleanplateError, format_frames
from cleanplate.onnx_models.runtime.session import Runtime

CUT_CONTEXT_FRAMES = 10  # cut detection reads this far on each side of a frame


@dataclass(frozen=True)
class SegmentSettings:
    """The controls that a solve depends on. plugin.json describes them and holds the defaults."""

    model: str
    trained: str
    flow: str
    quality: str
    colorspace: str
    cuts: tuple[int, ...] | None
    effects: str


def list_objects(prompts: Prompts, settings: SegmentSettings) -> list[str]:
    """Return the names of the objects that a solve will contain, in record order."""
    tracker = create_tracker(settings.model, settings.trained)
    tracked_names = tracker.list_objects(prompts.drop_effect_strokes())
    return list(dict.fromkeys([*tracked_names, *prompts.pinned_names]))


@isolate_opencv()
def solve_segmentation(
    shot: Shot, prompts: Prompts, settings: SegmentSettings, context: ExecutionContext
) -> Solve:
    """Return a solve with every object's shape on every frame, reusing cached results."""
    tracker = create_tracker(settings.model, settings.trained)
    object_prompts = prompts.drop_effect_strokes()
    tracked_names, names = tracker.list_objects(object_prompts), list_objects(prompts, settings)
    for stroke in prompts.strokes:
        if stroke.object not in tracked_names and stroke.kind != "pin":
            part = stroke.effect or f"{stroke.kind} shape"
            raise CleanplateError(
                f"only the {part} of {stroke.object} is marked: mark the object too"
            )
    if not names:
        raise CleanplateError("nothing is marked: draw an outline or a stroke on the object")
    _check_prompt_frames(prompts, shot.frames)

    inputs = _create_inputs(shot, None, settings, context)
    tracks = _track_objects(inputs, tracker, tracked_names, object_prompts) if tracked_names else {}
    detections = {name: tracks.get(name) or DetectionStore() for name in names}
    store = _refine_frames(inputs, detections, prompts, settings.effects != "off")
    _report_unprompted_frames(inputs, object_prompts)
    _report_uncertain_frames(inputs, tracks)

    metadata = SegmentMetadata(
        tracker_name=settings.model,
        model_path=settings.trained,
        flow_name=settings.flow,
        quality=settings.quality,
        colorspace=settings.colorspace or shot.colorspace,
        cuts=[subshot[0] for subshot in inputs.subshots[1:]],
        object_names=names,
        effect_names=_list_effects(store, names, len(shot.frames)),
    )
    frame_hashes = {"plate": list(inputs.frame_hashes.values())}
    return Solve("segment", store, shot.frames, frame_hashes, msgspec.to_builtins(metadata))


def read_shapes(solve: Solve, frame: int) -> dict[str, ObjectShape]:
    """Return the shape of each object of `solve` on `frame`, by object name."""
    record, names = solve.read_record(frame), read_metadata(solve).object_names
    return {name: ObjectShape.from_record(record, index) for index, name in enumerate(names)}


@isolate_opencv()
def preview_frame(
    shot: Shot, prompts: Prompts, settings: SegmentSettings, context: ExecutionContext, frame: int
) -> dict[str, ObjectShape]:
    """Return the shapes of the objects prompted on `frame`, reading only the frames they need."""
    _check_prompt_frames(prompts, shot.frames)
    prompts = prompts.drop_effect_strokes()
    names = list(dict.fromkeys(item.object for item in prompts.items if item.frame == frame))
    corrected = [name for name in names if not prompts.select_prompts(name, frame).defines_object]
    required = [frame, *(item.frame for item in prompts.items if item.object in corrected)]
    first, last = min(required) - CUT_CONTEXT_FRAMES, max(required) + CUT_CONTEXT_FRAMES
    frames = range(max(first, shot.frames[0]), min(last, shot.frames[-1]) + 1)

    def detect_shapes(scanned_shot: Shot, scan: FrameScan) -> dict[str, ObjectShape]:
        inputs = _create_inputs(scanned_shot, scan, settings, context)
        subshot = next(subshot for subshot in inputs.subshots if frame in subshot)
        detections = {name: DetectionStore() for name in names}
        for name in names:
            track = ObjectTrack(inputs, name, subshot, prompts)
            detections[name][frame] = track.detect_frame(frame)
        return refine_frame(inputs, frame, detections, names)

    if scan := RecentScan(shot, settings.cuts, context.cache).read_scan(frames):
        plate = VerifiedPlate(shot, scan.frame_hashes)
        with suppress(StaleScanError):
            plate.read_window(frame, shot.canvas)
            return detect_shapes(replace(shot, plate=plate), scan)
    return detect_shapes(shot, _scan_frames(shot, frames, settings, context))


def _check_prompt_frames(prompts: Prompts, frames: range) -> None:
    """Raise CleanplateError if a prompt lies outside `frames`."""
    for prompt in prompts.items:
        if prompt.frame not in frames:
            raise CleanplateError(
                f"{prompt.object} is marked on frame {prompt.frame}, which is outside the shot: "
                f"use frames within {frames[0]}-{frames[-1]}"
            )


def _scan_frames(
    shot: Shot, frames: range, settings: SegmentSettings, context: ExecutionContext
) -> FrameScan:
    """Hash `frames` of `shot` and split them at their cuts, and keep the result for a preview."""
    cuts = settings.cuts
    if cuts and frames != shot.frames:
        cuts = tuple(cut for cut in cuts if cut in frames)
    index = scan_plate(replace(shot, frames=frames), cuts, context)
    scan = FrameScan(dict(zip(frames, index.frame_hashes, strict=True)), index.subshots)
    RecentScan(shot, settings.cuts, context.cache).write_scan(scan)
    return scan


def _create_inputs(
    shot: Shot, scan: FrameScan | None, settings: SegmentSettings, context: ExecutionContext
) -> SegmentInputs:
    """Select the models, and then scan every frame unless `scan` is given."""
    runtime = Runtime.select_device(context.device, context.threads, list_opencl_gpus)
    sampler = CropSampler(shot, DisplayTransform(settings.colorspace or shot.colorspace))
    context.report_status(f"Segment runs on: {runtime.name}")
    flow = create_flow_estimator(settings.flow, context)
    hashes, subshots = scan or _scan_frames(shot, shot.frames, settings, context)
    return SegmentInputs(sampler, hashes, subshots, settings.quality, flow, runtime, context)


def _track_objects(
    inputs: SegmentInputs, tracker: Tracker, names: list[str], prompts: Prompts
) -> dict[str, DetectionStore]:
    """Return the detections of each object in `names`, on every frame."""
    tracks = [
        [ObjectTrack(inputs, name, subshot, prompts) for name in names]
        for subshot in inputs.subshots
    ]
    for name in prompts.names:
        if all(subshot_tracks[names.index(name)].is_empty for subshot_tracks in tracks):
            raise CleanplateError(f"nothing is marked as {name}: check its mask or its strokes")
    return tracker.track_objects(inputs, tracks)


def _refine_frames(
    inputs: SegmentInputs,
    detections: Mapping[str, DetectionStore],
    prompts: Prompts,
    has_effects: bool,
) -> RecordStore:
    """Return a store with one record of object shapes for each frame."""
    frames, names = inputs.sampler.shot.frames, list(detections)
    prompted = {(item.object, item.frame) for item in prompts.drop_effect_strokes().items}
    carried = [item for item in prompts.strokes if item.kind in CARRIED_STROKE_KINDS]
    corrections = [item for item in prompts.strokes if item.effect or item.kind == "subtract"]
    corrections = [item for item in corrections if item not in carried]
    store = inputs.open_store(
        "segment",
        REFINEMENT_KEY,
        list(inputs.frame_hashes.values()),
        [len(subshot) for subshot in inputs.subshots],
        sorted((names.index(name), frames.index(frame)) for name, frame in prompted),
        hash_json([[detections[name][frame].content_hash for name in names] for frame in frames]),
        has_effects and [get_detector_key(), inputs.quality],
        [
            (names.index(s.object), frames.index(s.frame), s.kind, s.points, s.radius, s.effect)
            for s in corrections + carried
        ],
        bool(carried) and vars(CARRY_PARAMETERS),
    )

    def write_records(subshot: range) -> None:
        sources = _find_representatives(inputs, subshot, {frame for _, frame in prompted})
        effects = {
            name: EffectTrack(inputs, name, subshot, detections, corrections)
            for name in (names if has_effects else ())
        }
        carriers = {
            name: CarriedShapes(inputs, subshot, detections[name], strokes)
            for name in names
            if (strokes := [stroke for stroke in carried if stroke.object == name])
        }

        def write_record(frame: int) -> None:
            source = sources[frame]
            prompted_names = [name for name in names if (name, source) in prompted]
            shapes = refine_frame(inputs, source, detections, prompted_names)
            for name, track in effects.items():
                shapes[name] = replace(shapes[name], effects=track.get_masks(source))
            for name, carrier in carriers.items():
                masks = carrier.add_masks(source, shapes[name].effects)
                shapes[name] = replace(shapes[name], effects=masks)
            record: Record = {}
            for index, name in enumerate(names):
                record |= shapes[name].to_record(index)
            store.write_record(get_record_name(frames.index(frame)), record)

        inputs.context.run_parallel("Refining edges", write_record, subshot)

    for subshot in inputs.subshots:
        if not all(store.read_record(get_record_name(frames.index(frame))) for frame in subshot):
            write_records(subshot)
    return store


def _list_effects(store: RecordStore, names: list[str], frame_count: int) -> dict[str, list[str]]:
    """Return, by object name, the effects that any record of `store` has."""
    found: dict[str, set[str]] = {name: set() for name in names}
    for record in map(store.read_record, map(get_record_name, range(frame_count))):
        for index, name in enumerate(names if record else ()):
            found[name].update(ObjectShape.from_record(record or {}, index).effects)
    return {name: [each for each in EFFECT_NAMES if each in found[name]] for name in names}


def _find_representatives(
    inputs: SegmentInputs, subshot: range, keyframes: set[int]
) -> dict[int, int]:
    """Return the frame whose shapes each frame gets, so that a held frame's mattes are equal.

    That is the nearest keyframe of a run of identical frames, or else its first frame.
    """
    representatives = {}
    for _, group in groupby(subshot, inputs.frame_hashes.get):
        held = list(group)
        candidates = [frame for frame in held if frame in keyframes] or held[:1]
        for frame in held:
            representatives[frame] = min((abs(each - frame), each) for each in candidates)[1]
    return representatives


def _report_unprompted_frames(inputs: SegmentInputs, prompts: Prompts) -> None:
    """Report, for each prompted object, the subshots in which it has no prompt and so no matte."""
    for name in prompts.names:
        keyframes = {prompt.frame for prompt in prompts.items if prompt.object == name}
        groups = [
            list(group)
            for is_unprompted, group in groupby(inputs.subshots, keyframes.isdisjoint)
            if is_unprompted
        ]
        if ranges := ", ".join(f"{group[0][0]}-{group[-1][-1]}" for group in groups):
            inputs.context.report_message(
                f"{name} has no prompt in frames {ranges}, and tracking stops at a cut, "
                "so its matte is empty there: if it is visible, mark it in each subshot"
            )


def _report_uncertain_frames(
    inputs: SegmentInputs, detections: Mapping[str, DetectionStore]
) -> None:
    """Report, for each object, the frames on which its track may be wrong."""
    for name, store in detections.items():
        frames = [n for subshot in inputs.subshots for n in list_uncertain_frames(store, subshot)]
        if frames:
            inputs.context.report_doubtful_frames(frames)
            inputs.context.report_message(
                f"The track of {name} is uncertain on {format_frames(frames)}: "
                "check the matte there, and correct it with strokes"
            )
