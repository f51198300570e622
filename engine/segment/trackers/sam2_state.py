"""The state of one SAM 2 tracking pass: its memory bank, and a crop that moves with the object."""

from collections import deque
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.window import Window
from cleanplate.engine.segment.crops import CELL_SIDE_PIXELS, Crop, add_margin
from cleanplate.engine.segment.detection import Detection
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.keyframes.prompted_crop import predict_candidates
from cleanplate.engine.segment.logit_mask import LogitMask, estimate_iou, estimate_overlap
from cleanplate.engine.segment.mask_ops import Vector, compute_distance, compute_iou
from cleanplate.engine.segment.trackers.interpolation import interpolate_mask
from cleanplate.engine.segment.trackers.lookalikes import (
    match_nearest_copy,
    remove_distant_components,
    separate_lookalike,
)
from cleanplate.engine.segment.trackers.parts import recover_parts
from cleanplate.onnx_models.sam2 import model as sam2


class QualityPreset(NamedTuple):
    """The tracking parameters that the `quality` control selects."""

    token_scale: float
    memory_count: int  # of recent frames, besides the keyframe
    frame_stride: int  # 2 tracks alternate frames, and then the frames between them
    interpolation_tolerance: float  # the fraction of an interpolated mask that may be uncertain


QUALITY_PRESETS = {
    "draft": QualityPreset(0.55, 1, 2, 0.03),
    "normal": QualityPreset(1, 2, 2, 0.008),
    "best": QualityPreset(1.9, 4, 1, 0),
}


class TrackingParameters(NamedTuple):
    """Crop placement, memory and mask selection. Decays and rates apply for each detection."""

    crop_margin: float = 0.2  # a fraction of the object's mean side
    initial_padding_pixels: int = 24  # added to the crop until a velocity is known
    max_extrapolation_frames: int = 16
    search_scale: float = 2.5  # enlarges the crop while the object is lost
    min_full_frame_tokens: int = 600
    base_tokens: int = 150
    tokens_per_detail: int = 30  # for each unit of the size-to-thickness ratio
    token_range: tuple[int, int] = 400, 950
    min_detail_fraction: float = 0.8  # of the keyframe's size-to-thickness ratio
    large_side_pixels: int = 600  # a larger object gets proportionally more tokens
    max_large_scale: float = 1.5
    velocity_rate: float = 0.6
    detail_rate: float = 0.2
    size_decay: float = 0.94  # slow, because a smaller mask may be partly occluded
    area_decay: float = 0.98
    min_memory_iou: float = 0.5  # a mask with a lower predicted IoU is not memorised
    memory_logit_bias: float = 1.0  # keeps thin parts from fading over successive frames
    min_token_coverage: float = 0.02  # a memory token with more mask is on the object
    dense_memory_radius_tokens: int = 2  # farther from the object, one token in four is kept
    max_area_ratio: float = 1.25  # a mask that grows more may have merged with a similar object
    max_side_ratio: float = 1.5  # and so may one whose width or height grows more
    min_expected_overlap: float = 0.3  # a mask with less on the extrapolated one may have jumped
    min_rigid_iou: float = 0.7  # of aligned neighbours; below it, the crop between them is padded
    max_enlargement_count: int = 2  # of a crop that truncates the mask
    retry_area_ratio: float = 0.65  # a mask that shrinks to less is detected again in a wider crop
    retry_iou_drop: float = 0.15  # and so is one whose predicted IoU falls by more
    retry_scale: float = 1.6
    retry_token_scale: float = 1.3
    competitor_dilation_pixels: int = 6
    min_visible_fraction: float = 0.3  # a smaller, thin remainder beside a competitor is dropped


TRACKING = TrackingParameters()


@dataclass
class _MemoryFrame:
    """A memory that is encoded on first use, so that replaying cached frames runs no model."""

    inputs: SegmentInputs
    frame: int
    crop: Crop
    mask: LogitMask
    is_keyframe: bool = False
    features: sam2.ImageFeatures | None = None

    @cached_property
    def encoding(self) -> tuple[sam2.Memory, NDArray[np.float32]]:
        """The memory, and the object pointer, which is empty unless this is a keyframe."""
        model, sampler = self.inputs.load_model(), self.inputs.sampler
        features = self.features or model.encode_image(sampler.read_image(self.frame, self.crop))
        self.features = None
        logits = self.mask.resample_logits(self.crop.window, self.crop.shape)
        if self.is_keyframe:
            mask = (logits > 0).astype(np.float32)
            pointer = model.compute_pointer(features, mask)
        else:
            mask = 0.5 + 0.5 * np.tanh(0.5 * (logits + TRACKING.memory_logit_bias))  # the sigmoid
            pointer = np.zeros(0, np.float32)
        rows, columns = (side // sam2.TOKEN_SIDE_PIXELS for side in self.crop.shape)
        coverage = cv2.resize(mask, (columns, rows), interpolation=cv2.INTER_AREA)
        # Attention costs time for each token, and distant background is uninformative.
        distance = compute_distance(coverage > TRACKING.min_token_coverage)
        token_mask = distance <= TRACKING.dense_memory_radius_tokens
        token_mask[::2, ::2] = True
        return model.encode_memory(features, mask, token_mask), pointer


class Sam2State:
    """Tracks `mask` away from `keyframe`, in one direction.

    For each next frame call `detect_object`, unless its result is cached, and then `update_state`.
    A `competing_mask` argument is the region known to belong to other objects on that frame.
    """

    def __init__(self, inputs: SegmentInputs, keyframe: int, mask: LogitMask) -> None:
        self._inputs, self._sampler = inputs, inputs.sampler
        self.preset = QUALITY_PRESETS[inputs.quality]
        self._detail = self._keyframe_detail = mask.size_to_thickness_ratio
        self._size, self._area = np.array(mask.box[2:], float), mask.area
        crop = self._sampler.create_crop_around(mask.box, TRACKING.crop_margin, self._token_count)
        self._keyframe = _MemoryFrame(inputs, keyframe, crop, mask, is_keyframe=True)
        self._memories: deque[_MemoryFrame] = deque(maxlen=self.preset.memory_count)
        self._pointers: deque[NDArray[np.float32]] = deque(maxlen=sam2.POINTER_SPAN_FRAMES)
        self._last_mask, self._last_frame = mask, keyframe
        self._velocity = np.zeros(2)  # canvas pixels a frame, in the direction of the pass
        self._detection_count, self._last_iou = 0, 0.0
        self._features: sam2.ImageFeatures | None = None  # of the last crop, for its memory

    @property
    def _token_count(self) -> int:
        """The resolution of a crop, which is higher for thin parts and for a large object."""
        detail = max(self._detail, TRACKING.min_detail_fraction * self._keyframe_detail)
        count = TRACKING.base_tokens + TRACKING.tokens_per_detail * detail
        scale = np.sqrt(self._size.prod()) / TRACKING.large_side_pixels
        scale = self.preset.token_scale * np.clip(scale, 1, TRACKING.max_large_scale)
        return int(scale * np.clip(count, *TRACKING.token_range))

    def detect_object(self, frame: int, competing_mask: LogitMask) -> Detection:
        """Return the object on `frame`, searching progressively wider crops if it is lost."""
        frame_distance = self._get_frame_distance(frame)
        offset = self._velocity * min(frame_distance, TRACKING.max_extrapolation_frames)
        centre = self._last_mask.box_centre + offset
        size = _pad_size(self._size)
        size += np.abs(self._velocity) if self._detection_count else TRACKING.initial_padding_pixels
        if frame_distance <= self.preset.frame_stride:
            detection = self._detect_near(frame, centre, size, competing_mask)
            if not detection.object_mask.is_empty:
                return self._retry_if_uncertain(frame, detection, competing_mask)
        token_count = max(self._token_count, TRACKING.min_full_frame_tokens)
        full_frame = self._sampler.create_crop_around(self._sampler.shot.canvas, 0, token_count)
        wide = self._sampler.create_crop(centre, TRACKING.search_scale * size, self._token_count)
        for crop in [full_frame] if wide.window == full_frame.window else [wide, full_frame]:
            mask = self._detect_in_crop(frame, crop, competing_mask).object_mask
            if not mask.is_empty:
                size = _pad_size(np.maximum(self._size, mask.box[2:]))
                return self._detect_near(frame, mask.box_centre, size, competing_mask)
        return Detection()

    def detect_between(
        self, frame: int, neighbours: dict[int, Detection], competing_mask: LogitMask
    ) -> Detection:
        """Return the object on a skipped `frame`: interpolated if that is reliable, else by SAM 2.

        `neighbours` has the detections on the two adjacent frames, by frame number.
        """
        masks = {n: d.object_mask for n, d in neighbours.items() if not d.object_mask.is_empty}
        if not masks:
            return Detection()
        tolerance = self.preset.interpolation_tolerance
        if len(masks) == 2 and (mask := interpolate_mask(self._inputs, frame, masks, tolerance)):
            return Detection(mask, min(other.predicted_iou for other in neighbours.values()))
        centre = np.mean([mask.box_centre for mask in masks.values()], axis=0)
        size = np.max([self._size, *(np.array(mask.box[2:]) for mask in masks.values())], axis=0)
        size = _pad_size(size) + (0 if len(masks) == 2 else 2 * np.abs(self._velocity))
        first, *others = masks.values()
        aligned = (mask.translate_mask(first.centroid - mask.centroid) for mask in others)
        if any(estimate_iou(first, mask) < TRACKING.min_rigid_iou for mask in aligned):
            size = _pad_size(size)  # a swinging limb extends farthest between its two positions
        detection = self._detect_near(frame, centre, size, competing_mask)
        if detection.object_mask.is_empty:  # a fast object may be far from both neighbours
            detection = self._detect_near(
                frame, centre, TRACKING.search_scale * size, competing_mask
            )
        self._features = None
        return detection

    def update_state(self, frame: int, detection: Detection) -> None:
        """Update the motion model and the memory bank with `detection` on `frame`."""
        mask, features, self._features = detection.object_mask, self._features, None
        if mask.is_empty:
            return
        velocity = (mask.centroid - self._last_mask.centroid) / self._get_frame_distance(frame)
        # A change of area indicates occlusion, which displaces the centroid.
        area_ratio = min(mask.area, self._last_mask.area) / max(mask.area, self._last_mask.area)
        rate = TRACKING.velocity_rate if self._detection_count else 1
        self._velocity += rate * area_ratio**2 * (velocity - self._velocity)
        self._size = np.maximum(mask.box[2:], self._size * TRACKING.size_decay)
        self._area = max(mask.area, self._area * TRACKING.area_decay)
        self._detail += TRACKING.detail_rate * (mask.size_to_thickness_ratio - self._detail)
        self._last_mask, self._last_frame, self._last_iou = mask, frame, detection.predicted_iou
        self._detection_count += 1
        if detection.predicted_iou >= TRACKING.min_memory_iou:
            rows, columns = (CELL_SIDE_PIXELS * count for count in mask.logits.shape)
            crop = Crop(mask.window, (rows, columns))
            self._memories.appendleft(
                _MemoryFrame(self._inputs, frame, crop, mask, False, features)
            )
            self._pointers.appendleft(detection.pointer)

    def _detect_near(
        self, frame: int, centre: Vector, size: Vector, competing_mask: LogitMask
    ) -> Detection:
        """Detect in a crop of `size` round `centre`, and in larger ones while that truncates it."""
        for _ in range(1 + TRACKING.max_enlargement_count):
            crop = self._sampler.create_crop(centre, size, self._token_count)
            detection = self._detect_in_crop(frame, crop, competing_mask)
            if not self._sampler.is_truncated(mask := detection.object_mask):
                break
            size = _pad_size(np.maximum(size, _pad_size(np.array(mask.box[2:]))))
            centre = mask.box_centre
        return detection

    def _retry_if_uncertain(
        self, frame: int, detection: Detection, competing_mask: LogitMask
    ) -> Detection:
        """Return `detection`, or a better one from a wider crop if it has abruptly degraded."""
        mask, previous_area = detection.object_mask, self._last_mask.area
        if (
            mask.area > TRACKING.retry_area_ratio * previous_area
            and detection.predicted_iou > self._last_iou - TRACKING.retry_iou_drop
        ):
            return detection
        features, size = self._features, TRACKING.retry_scale * np.array(mask.window[2:])
        token_count = int(TRACKING.retry_token_scale * self._token_count)
        crop = self._sampler.create_crop(mask.box_centre, size, token_count)
        retried = self._detect_in_crop(frame, crop, competing_mask)

        def score_detection(result: Detection) -> float:
            return result.predicted_iou + min(result.object_mask.area / previous_area, 1)

        is_same_object = estimate_overlap(mask, retried.object_mask) > mask.area / 2
        if is_same_object and score_detection(retried) > score_detection(detection):
            return retried
        self._features = features
        return detection

    def _detect_in_crop(self, frame: int, crop: Crop, competing_mask: LogitMask) -> Detection:
        """Detect in `crop`. If only a competitor is found, mask it out of the image and retry."""
        image = self._sampler.read_image(frame, crop)
        detection = self._detect_in_image(image, frame, crop, competing_mask)
        if not detection.object_mask.is_empty:
            return detection
        competitor = competing_mask.resample_logits(crop.window, crop.shape) > 0
        if competitor.any():
            competitor = compute_distance(competitor) < TRACKING.competitor_dilation_pixels
            median_colour = np.median(image[::8, ::8], axis=(0, 1)).astype(np.uint8)
            image = np.where(competitor[..., None], median_colour, image)
            detection = self._detect_in_image(image, frame, crop, competing_mask)
            self._features = None  # the memory must encode the unmodified image
        return detection

    def _detect_in_image(
        self, image: Image, frame: int, crop: Crop, competing_mask: LogitMask
    ) -> Detection:
        """Run SAM 2 with the memory bank on `image`, and subtract `competing_mask`."""
        keyframe_memory, keyframe_pointer = self._keyframe.encoding
        memories = list(enumerate([keyframe_memory, *(m.encoding[0] for m in self._memories)]))
        keyframe_age = min(self._detection_count + 1, sam2.POINTER_SPAN_FRAMES)
        pointers = [(keyframe_age, keyframe_pointer), *enumerate(self._pointers, 1)]
        model = self._inputs.load_model()
        features = self._features = model.encode_image(image)
        prediction = model.decode_masks(features, model.attend_memory(features, memories, pointers))
        if prediction.presence_logit <= 0:
            return Detection()
        detection = self._select_mask(prediction, image, crop)
        detection = self._reject_lookalike(frame, image, features, detection, competing_mask)
        if competing_mask.is_empty:
            return detection
        mask = detection.object_mask.subtract_mask(competing_mask)
        # Subtracting a competitor from a mask of that same competitor leaves only a thin border.
        core = cv2.erode((mask.logits > 0).view(np.uint8), np.ones((5, 5), np.uint8))
        if (
            mask.area < TRACKING.min_visible_fraction * detection.object_mask.area
            and not core.any()
        ):
            return Detection()
        return replace(detection, object_mask=mask)

    def _select_mask(self, prediction: sam2.MaskPrediction, image: Image, crop: Crop) -> Detection:
        """Return the best candidate of `prediction`, with the parts that it omits."""
        index = select_candidate(prediction, crop.window, self._last_mask.area)
        mask = LogitMask.from_logits(crop.window, prediction.logits[index])
        if mask.is_empty:
            return Detection()
        previous = self._last_mask.translate_mask(mask.centroid - self._last_mask.centroid)
        previous_mask = previous.resample_logits(crop.window, mask.logits.shape) > 0

        def read_previous_frame() -> tuple[Image, Mask]:
            last_logits = self._last_mask.resample_logits(crop.window, mask.logits.shape)
            return self._sampler.read_image(self._last_frame, crop), last_logits > 0

        logits = recover_parts(prediction, index, previous_mask, image, read_previous_frame)
        # The pointer must describe the object with its parts.
        nearest = max(1, 2, 3, key=lambda i: compute_iou(prediction.logits[i] > 0, logits > 0))
        mask = LogitMask.from_logits(crop.window, logits)
        return Detection(
            mask, float(prediction.predicted_ious[index]), prediction.pointers[nearest]
        )

    def _reject_lookalike(
        self,
        frame: int,
        image: Image,
        features: sam2.ImageFeatures,
        detection: Detection,
        competing_mask: LogitMask,
    ) -> Detection:
        """Return `detection`, corrected if it has spread or jumped to a look-alike."""
        frame_distance, previous = self._get_frame_distance(frame), self._last_mask
        mask = detection.object_mask.subtract_mask(competing_mask)
        if mask.is_empty or frame_distance > self.preset.frame_stride:
            return detection
        offset, max_area = self._velocity * frame_distance, TRACKING.max_area_ratio * self._area
        overlap = estimate_overlap(mask, previous.translate_mask(offset))
        has_jumped = overlap < TRACKING.min_expected_overlap * min(mask.area, previous.area)
        has_spread = (mask.box[2:] > TRACKING.max_side_ratio * self._size).any()
        if not (has_jumped or has_spread or mask.area > max_area):
            return detection
        frames = self._last_frame, frame
        matched = match_nearest_copy(self._sampler, previous, frames, mask.window, offset)
        if matched is None and has_jumped:
            return detection
        expected = previous.translate_mask(offset if matched is None else matched)
        mask = remove_distant_components(mask, expected)
        is_at_match = estimate_overlap(mask, expected) > TRACKING.min_expected_overlap * mask.area
        if (mask.area > max_area or not is_at_match) and (
            candidate := separate_lookalike(
                partial(predict_candidates, self._inputs.load_model(), features),
                image,
                mask.logits > 0,
                expected.resample_logits(mask.window, mask.logits.shape) > 0,
            )
        ):
            mask = LogitMask.from_logits(mask.window, candidate.logits)
            return Detection(mask, candidate.predicted_iou, self._keyframe.encoding[1])
        return replace(
            detection, object_mask=remove_distant_components(detection.object_mask, expected)
        )

    def _get_frame_distance(self, frame: int) -> int:
        """Return the signed count of frames from the last detection, along the pass."""
        return (frame - self._last_frame) * (1 if frame > self._keyframe.frame else -1)


def select_candidate(prediction: sam2.MaskPrediction, window: Window, previous_area: float) -> int:
    """Return the index of the mask to track, from a `prediction` that spans `window`.

    SAM 2 may rank a part above the entire object. If its choice is much smaller than
    `previous_area` (canvas pixels), plausible masks get a bonus for their relative area.
    """
    areas = np.array([LogitMask.from_logits(window, logits).area for logits in prediction.logits])
    ratios = areas / max(previous_area, 1)
    if ratios[prediction.best_index] * TRACKING.max_area_ratio >= 1:
        return prediction.best_index
    is_confident = prediction.predicted_ious >= TRACKING.min_memory_iou
    bonus = np.minimum(ratios, 1) * ((ratios < TRACKING.max_area_ratio) & is_confident)
    return 1 + int((prediction.predicted_ious + bonus)[1:].argmax())


def _pad_size(size: Vector) -> Vector:
    return add_margin(size, TRACKING.crop_margin)
