"""One object in one subshot: its keyframes, a pass each way from each, and the blend of passes.

A pass depends only on its own keyframe, so an edit recomputes only the passes that start there.
Those from a correction end where they rejoin the earlier track.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from cleanplate.engine.segment.detection import Detection, DetectionStore, load_or_detect
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.keyframes.builder import KEYFRAME_KEY, KeyframeBuilder
from cleanplate.engine.segment.logit_mask import LogitMask, estimate_iou, resample_to_common_grid
from cleanplate.engine.segment.prompts import Prompts
from cleanplate.engine.segment.trackers.rejoining import rejoin_pass
from cleanplate.engine.segment.trackers.tracking_pass import CompetingMasks, TrackingPass
from cleanplate.engine.storage.hashing import hash_array, hash_json
from cleanplate.errors import CleanplateError


class BlendParameters(NamedTuple):
    """The weighting of the two passes between adjacent keyframes."""

    error_offset: float = 1.2  # an error is this minus an IoU, so it is never 0
    corrected_factor: float = 4  # scales the uncertainty of a pass that the artist corrected
    min_fallback_iou: float = 0.7  # the predicted IoU at which a mask overrides an empty one
    max_fallback_imbalance: float = 0.45  # the distance of the weight from 0.5 up to which it does
    max_logit: float = 6


BLEND = BlendParameters()


class ObjectTrack:
    """The object `name` in `subshot`. `prompts` maps its keyframes to prompts, in edit order."""

    def __init__(self, inputs: SegmentInputs, name: str, subshot: range, prompts: Prompts) -> None:
        self._inputs, self.name, self.subshot = inputs, name, subshot
        frames = dict.fromkeys(item.frame for item in prompts.items if item.object == name)
        by_frame = {n: prompts.select_prompts(name, n) for n in frames if n in subshot}
        # A correction applies to the result of earlier prompts, which is what the artist saw.
        order = sorted(by_frame, key=lambda frame: not by_frame[frame].defines_object)
        starts = [
            n for n in order if by_frame[n].defines_object or by_frame[n].select_strokes("add")
        ]
        if order and not starts:
            raise CleanplateError(
                f"{name} has only subtract strokes in frames {subshot[0]}-{subshot[-1]}: "
                "draw an outline or an add stroke on it first"
            )
        self.prompts = {frame: by_frame[frame] for frame in starts[:1] + order}
        self._keyframes: dict[int, Detection] = {}

    @property
    def defining_frames(self) -> list[int]:
        """The keyframes whose prompts give the whole object. The others hold corrections."""
        items = enumerate(self.prompts.items())
        return [frame for index, (frame, prompts) in items if not index or prompts.defines_object]

    @property
    def is_empty(self) -> bool:
        """Whether the object is absent from every keyframe."""
        return all(self.detect_frame(frame).is_empty for frame in self.prompts)

    def detect_frame(self, frame: int) -> Detection:
        """Return the object on `frame`, tracking only as far as that requires."""
        order = list(self.prompts)
        if frame not in self.prompts:
            return self._track_to_frame(frame, order)
        is_independent = self.prompts[frame].defines_object
        for keyframe in [frame] if is_independent else order[: order.index(frame) + 1]:
            if keyframe not in self._keyframes:
                earlier = order[: order.index(keyframe)]
                self._keyframes[keyframe] = self._build_keyframe(keyframe, earlier)
        return self._keyframes[frame]

    def track_subshot(
        self,
        output: DetectionStore,
        competitors: CompetingMasks | None = None,
        wires_only: bool = False,
    ) -> None:
        """Write the object on every frame of the subshot to `output`, excluding `competitors`.

        With `wires_only`, frames other than keyframes get wires but no mask.
        """
        keyframes = sorted(self.prompts)
        if not keyframes:
            return
        iterate_pass = partial(self._iterate_pass, competitors=competitors, wires_only=wires_only)
        for frame in keyframes:
            output[frame] = self.detect_frame(frame)
        for start, stop in (keyframes[0], self.subshot[0]), (keyframes[-1], self.subshot[-1]):
            for frame, detection in iterate_pass(start, stop):
                output[frame] = detection
        for span in (span for span in pairwise(keyframes) if span[1] - span[0] > 1):
            passes, uncertainties = [DetectionStore(), DetectionStore()], []
            for store, (start, stop) in zip(passes, (span, span[::-1]), strict=True):
                for frame, detection in iterate_pass(start, stop):
                    store[frame] = detection
                # A pass that disagrees with the keyframe at its end has drifted.
                iou = estimate_iou(store[stop].object_mask, self.detect_frame(stop).object_mask)
                uncertainties.append(self._estimate_uncertainty(start, stop, iou))
                if self.detect_frame(stop).is_empty:
                    _clear_false_positives(store, start, stop)
            for frame in range(span[0] + 1, span[1]):
                detections = [store[frame] for store in passes]
                output[frame] = self._blend_passes(frame, span, detections, uncertainties)

    def _estimate_uncertainty(self, start: int, stop: int, iou: float) -> float:
        """Return the relative error rate of the pass from `start`, which has `iou` at `stop`."""
        order = list(self.prompts)
        is_later = order.index(stop) > order.index(start)
        is_corrected = is_later and not self.prompts[stop].defines_object
        return (BLEND.corrected_factor if is_corrected else 1) * (BLEND.error_offset - iou)

    def _build_keyframe(self, frame: int, earlier_keyframes: list[int]) -> Detection:
        """Return the detection of the prompts on `frame`, from the cache if it is there."""
        inputs, prompts, prior = self._inputs, self.prompts[frame], Detection()
        if not prompts.defines_object:
            prior = self._track_to_frame(frame, earlier_keyframes)
        canvas = inputs.sampler.shot.canvas
        masks = [hash_array(key.matte.read_window(frame, canvas)) for key in prompts.keys]
        boxes = [(box.x, box.y, box.width, box.height) for box in prompts.boxes]
        strokes = [(stroke.kind, stroke.points, stroke.radius) for stroke in prompts.strokes]

        def build_detection() -> Detection:
            inputs.context.check_cancelled()
            builder = KeyframeBuilder(inputs.load_model(), inputs.sampler, frame)
            return builder.build_detection(prompts, prior)

        store = inputs.open_store("segment keyframes", KEYFRAME_KEY, inputs.frame_hashes[frame])
        key = hash_json([prior.content_hash, masks, boxes, strokes])
        return load_or_detect(store, key, build_detection)

    def _track_to_frame(self, frame: int, keyframes: list[int]) -> Detection:
        """Return the object on `frame`, tracked from the nearest of `keyframes` on each side."""
        before = max((keyframe for keyframe in keyframes if keyframe < frame), default=None)
        after = min((keyframe for keyframe in keyframes if keyframe > frame), default=None)
        span = [keyframe for keyframe in (before, after) if keyframe is not None]
        detections = [deque(self._iterate_pass(start, frame), maxlen=1)[0][1] for start in span]
        if len(span) < 2:
            return detections[0] if detections else Detection()
        # Neither pass reaches the opposite keyframe, so each is assumed to agree with it.
        masks = {keyframe: self.detect_frame(keyframe).object_mask for keyframe in span}
        uncertainties = [
            self._estimate_uncertainty(start, stop, estimate_iou(masks[stop], masks[stop]))
            for start, stop in (span, span[::-1])
        ]
        return self._blend_passes(frame, span, detections, uncertainties)

    def _iterate_pass(
        self,
        start: int,
        stop: int,
        competitors: CompetingMasks | None = None,
        wires_only: bool = False,
    ) -> Iterator[tuple[int, Detection]]:
        """Yield (frame, detection) after the keyframe `start`, up to and including `stop`."""
        step = 1 if stop > start else -1
        frames = range(start + step, stop + step, step)
        steps = self._inputs.context.iterate_steps(f"Tracking {self.name}", frames)
        detections = self._iterate_detections(start, step, competitors, wires_only)
        return zip(steps, detections, strict=False)

    def _iterate_detections(
        self, start: int, step: int, competitors: CompetingMasks | None, wires_only: bool
    ) -> Iterator[Detection]:
        """Yield the detections after the keyframe `start`, lazily, in the direction `step`."""
        end = self.subshot.stop if step > 0 else self.subshot.start - 1
        keyframe, order = self.detect_frame(start), list(self.prompts)
        tracking_pass = TrackingPass(self._inputs, start, keyframe, range(start + step, end, step))
        own = tracking_pass.iterate_detections(competitors, wires_only)
        earlier_keyframes = order[: order.index(start)]
        if start in self.defining_frames or wires_only or len(keyframe.wires) or keyframe.is_empty:
            return own
        # Preferably a pass that runs through `start` in this direction; else one that ends there.
        origin = min(earlier_keyframes, key=lambda n: ((n - start) * step > 0, abs(n - start)))
        if len(self.detect_frame(origin).wires):
            return own
        distance, origin_step = abs(origin - start), 1 if start > origin else -1
        earlier = self._iterate_detections(origin, origin_step, competitors, wires_only)
        if origin_step == step:
            earlier = islice(earlier, distance - 1, None)
        else:
            store = DetectionStore()
            for index, detection in enumerate(islice(earlier, distance), 1):
                store[index] = detection
            store[0] = self.detect_frame(origin)
            earlier = map(store.__getitem__, range(distance, -1, -1))
        return rejoin_pass(keyframe, own, earlier, self._inputs.context.check_cancelled)

    def _blend_passes(
        self,
        frame: int,
        span: Sequence[int],
        detections: list[Detection],
        uncertainties: list[float],
    ) -> Detection:
        """Blend the `detections` from the two keyframes of `span` by their inverse errors."""
        is_absent = [self.detect_frame(keyframe).is_empty for keyframe in span]
        if detections[0].content_hash == detections[1].content_hash:  # one has rejoined the other
            return detections[0]
        if any(is_absent):
            return detections[0] if is_absent[1] else detections[1]
        distances = [abs(frame - keyframe) for keyframe in span]
        errors = [
            uncertainties[index] * distances[index] * (BLEND.error_offset - detection.predicted_iou)
            for index, detection in enumerate(detections)
        ]
        weight = errors[1] / sum(errors)  # of the forward pass
        primary, secondary = detections if weight >= 0.5 else detections[::-1]
        wires = primary.visible_wires
        if not len(wires) and min(distances) > 1:
            wires = secondary.visible_wires
        if primary.object_mask.is_empty or secondary.object_mask.is_empty:
            # A lost object is more common than a confident false positive.
            use_secondary = (
                primary.object_mask.is_empty
                and secondary.predicted_iou > BLEND.min_fallback_iou
                and abs(weight - 0.5) < BLEND.max_fallback_imbalance
            )
            return replace(secondary if use_secondary else primary, wires=wires)
        window, logits = resample_to_common_grid([result.object_mask for result in detections])
        forward, backward = np.clip(logits, -BLEND.max_logit, BLEND.max_logit)
        mask = LogitMask.from_logits(window, weight * forward + (1 - weight) * backward)
        return Detection(mask, primary.predicted_iou, wires=wires)


def _clear_false_positives(store: DetectionStore, start: int, stop: int) -> None:
    """Clear the end of a pass from `start` to a keyframe `stop` on which the object is absent.

    Detections are cleared back to the last empty one, or to the midpoint if there is none.
    """
    frames = range(stop, start, 1 if start > stop else -1)
    count = next((i for i, frame in enumerate(frames) if store[frame].is_empty), len(frames) // 2)
    for frame in frames[:count]:
        store[frame] = Detection()
