"""A tracking pass: one object tracked in one direction from one keyframe, cached by frame.

A frame's cache key chains the keyframe and every frame up to it, but not the end of the pass.
A correction therefore reuses the pass towards it, and a changed frame invalidates only later ones.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from cleanplate.engine.segment.detection import Detection, load_or_detect
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.local_motion import MOTION
from cleanplate.engine.segment.logit_mask import EMPTY_MASK, LogitMask
from cleanplate.engine.segment.trackers.interpolation import INTERPOLATION
from cleanplate.engine.segment.trackers.lines import LINES
from cleanplate.engine.segment.trackers.lookalikes import LOOKALIKE
from cleanplate.engine.segment.trackers.parts import PARTS
from cleanplate.engine.segment.trackers.sam2_state import QUALITY_PRESETS, TRACKING, Sam2State
from cleanplate.engine.segment.trackers.wires import WIRE_TRACKING, WireState
from cleanplate.engine.segment.wire_fit import WIRE_FIT
from cleanplate.engine.storage.hashing import hash_json

CompetingMasks = Callable[[int], LogitMask]  # maps a frame to the region of other objects


class TrackingPass:
    """Tracks `detection` through `frames`, which run from beside `keyframe` to a subshot's end."""

    def __init__(
        self, inputs: SegmentInputs, keyframe: int, detection: Detection, frames: range
    ) -> None:
        self._inputs, self._keyframe, self._frames = inputs, keyframe, frames
        self._initial = detection
        self._store = inputs.open_store(
            "segment pass",
            (QUALITY_PRESETS[inputs.quality], TRACKING, INTERPOLATION, MOTION),
            (PARTS, LINES, LOOKALIKE, WIRE_TRACKING, WIRE_FIT),
            (inputs.frame_hashes[keyframe], detection.content_hash),
        )

    def iterate_detections(
        self, competitors: CompetingMasks | None, wires_only: bool
    ) -> Iterator[Detection]:
        """Yield the detection on each frame, lazily. With `wires_only` the masks are empty."""
        masks, key = None, "wires"
        if not (wires_only or self._initial.object_mask.is_empty):
            masks = self._iterate_masks(competitors or (lambda frame: EMPTY_MASK))
        states = [WireState(self._inputs.sampler, self._keyframe, w) for w in self._initial.wires]

        def detect_wires(frame: int) -> Detection:
            return Detection(wires=np.stack([state.detect_wire(frame) for state in states]))

        for frame in self._frames:
            detection = next(masks) if masks else Detection()
            if states:
                key = hash_json([key, self._inputs.frame_hashes[frame]])
                wires = load_or_detect(self._store, key, partial(detect_wires, frame)).wires
                detection = replace(detection, wires=wires)
                for state, wire in zip(states, wires, strict=True):
                    state.update_state(wire)
            yield detection

    def _iterate_masks(self, competitors: CompetingMasks) -> Iterator[Detection]:
        """Yield the detection on each frame, without wires."""
        state = Sam2State(self._inputs, self._keyframe, self._initial.object_mask)
        frame_hashes, key, stride = self._inputs.frame_hashes, "mask", state.preset.frame_stride
        previous = {self._keyframe: self._initial}
        for index in range(0, len(self._frames), stride):
            *skipped_frames, frame = self._frames[index : index + stride]
            competitor = competitors(frame)
            key = hash_json(
                [key, len(skipped_frames), frame_hashes[frame], competitor.content_hash]
            )
            detect = partial(state.detect_object, frame, competitor)
            detection = load_or_detect(self._store, key, detect)
            state.update_state(frame, detection)
            for skipped in skipped_frames:
                competitor, neighbours = competitors(skipped), previous | {frame: detection}
                skipped_key = hash_json([key, frame_hashes[skipped], competitor.content_hash])
                detect = partial(state.detect_between, skipped, neighbours, competitor)
                yield load_or_detect(self._store, skipped_key, detect)
            yield detection
            previous = {frame: detection}
