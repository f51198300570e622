"""Track objects through a subshot with a trained network (Le 2019, 3.3.4 and 3.3.6).

Masks are boolean, on the network's cells over the full frame. `index` is an object's position in
the model, and `references` are the colour histograms of that object on its keyframes.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.image.arrays import GridField, Image, Mask
from cleanplate.engine.image.grid import select_components
from cleanplate.engine.segment.inputs import SegmentInputs
from cleanplate.engine.segment.logit_mask import MAX_LOGIT, LogitMask
from cleanplate.engine.segment.mask_ops import (
    compute_distance,
    compute_iou,
    create_pixel_grid,
    sample_image,
)
from cleanplate.engine.segment.trackers.deeplab.linking import link_candidates
from cleanplate.engine.segment.trackers.deeplab.training import create_full_frame_crop
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.onnx_models.deeplab import model as deeplab
from cleanplate.onnx_models.deeplab.model import (
    FIRST_OBJECT_CLASS,
    OUTPUT_STRIDE_PIXELS,
    TrainedModel,
)

Histogram = NDArray[Any]  # (128,) of unit length: a dot product is a Bhattacharyya coefficient


class PropagationParameters(NamedTuple):
    """Automatic keyframes, recognition, linking and the final logits."""

    keyframe_spacing_frames: int = 8
    min_isolation: float = 0.8  # the object's fraction of the foreground that it touches
    min_keyframe_iou: float = 0.6  # with the previous frame's mask, warped
    min_area_cells: int = 8
    min_colour_similarity: float = 0.7
    propagation_radius_cells: int = 3  # a refined component must be this close to the warped mask
    recognition_weight: float = 0.5  # in a link's cost, against 1 for colour and for overlap
    logit_scale: float = 2
    border_logit: float = -2.0  # inside the `cover` edge, and outside the `tight` edge
    logit_radius_cells: int = 4  # logits farther from the object are cleared


PROPAGATION = PropagationParameters()


class SubshotPropagator:
    """Runs `model` once on each of `frames`, keeps its outputs on disk, and tracks from them."""

    def __init__(self, inputs: SegmentInputs, model: TrainedModel, frames: range) -> None:
        self._inputs, self._names, self._frames = inputs, model.object_names, frames
        crop = create_full_frame_crop(inputs.sampler.shot, model.image_height)
        self._window, self._shape = crop.window, [n // OUTPUT_STRIDE_PIXELS for n in crop.shape]
        self._head, self._arrays = deeplab.Head(model.head, inputs.runtime), ScratchFile()
        backbone = deeplab.Backbone(model.backbone, inputs.runtime)

        def analyse_frame(frame: int) -> None:
            image = inputs.sampler.read_image(frame, crop)
            features = backbone(image)
            for level, planes in enumerate(features):
                self._arrays[frame, level] = planes
            self._arrays[frame, "grey"] = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            reduced = self._downsample_image(image)
            self._arrays[frame, "hsv"] = cv2.cvtColor(reduced, cv2.COLOR_RGB2HSV)
            probabilities = self._head(features, np.zeros((len(self._names), *self._shape)))
            priors = np.where(probabilities[FIRST_OBJECT_CLASS:] > 0.5, 1, -1)
            self._arrays[frame, "recognised"] = (
                self._head(features, priors)[FIRST_OBJECT_CLASS:] > 0.5
            )

        inputs.context.run_parallel("Recognising", analyse_frame, frames)

    def track_object(
        self, name: str, keyframes: Mapping[int, LogitMask]
    ) -> Iterator[tuple[int, LogitMask]]:
        """Yield (frame, mask) of the object `name` on each frame that is not in `keyframes`."""
        context, index, masks = self._inputs.context, self._names.index(name), ScratchFile()
        prompted = {
            n: m.resample_logits(self._window, self._shape) > 0 for n, m in keyframes.items()
        }
        references = [
            self._compute_histogram(n, mask) for n, mask in prompted.items() if mask.any()
        ]
        if prompted and not references:
            return
        automatic = self._find_keyframes(index, prompted, references)
        references = references or [self._compute_histogram(*item) for item in automatic.items()]
        if not references:
            return
        for step in 1, -1:
            mask, is_from_prompt = None, False
            for frame in context.iterate_steps(f"Propagating {name}", self._frames[::step]):
                # An automatic keyframe never replaces a mask that was propagated from a prompt.
                if frame in prompted or (frame in automatic and not is_from_prompt):
                    mask, is_from_prompt = (automatic | prompted)[frame], frame in prompted
                elif mask is not None and mask.any():
                    mask = self._propagate_mask(index, mask, frame - step, frame)
                elif mask is not None and all(other.any() for other in prompted.values()):
                    mask, is_from_prompt = self._recognise_object(index, frame, references), False
                if mask is not None:
                    masks[frame, step] = mask

        def list_candidates(frame: int) -> list[Mask]:
            if frame in prompted:
                return [prompted[frame]]
            pair = [masks[frame, step] for step in (1, -1) if (frame, step) in masks]
            return pair if len(pair) < 2 else [*pair, pair[0] & pair[1], pair[0] | pair[1]]

        costs = (self._compute_costs(index, n, list_candidates, references) for n in self._frames)
        path = dict(zip(self._frames, link_candidates(costs), strict=True))
        unprompted_frames = [frame for frame in path if frame not in prompted]
        for frame in context.iterate_steps(f"Refining {name}", unprompted_frames):
            yield frame, self._compute_logits(index, frame, list_candidates(frame)[path[frame]])

    def _find_keyframes(
        self, index: int, prompted: Mapping[int, Mask], references: list[Histogram]
    ) -> dict[int, Mask]:
        """Return masks by frame, where the object is isolated and matches the previous frame."""
        keyframes: dict[int, Mask] = {}
        for frame in reversed(self._frames):
            distances = (abs(frame - keyframe) for keyframe in (*keyframes, *prompted))
            if any(distance < PROPAGATION.keyframe_spacing_frames for distance in distances):
                continue
            recognised = self._arrays[frame, "recognised"]
            mask = self._recognise_object(index, frame, references)
            foreground = select_components(recognised.sum(axis=0) > 0, mask)
            area = max(foreground.sum(), recognised[index].sum())
            if mask.sum() > PROPAGATION.min_isolation * area:
                previous = max(frame - 1, self._frames[0])
                previous_mask = self._arrays[previous, "recognised"][index]
                warped = self._warp_mask(previous_mask, previous, frame)
                if compute_iou(warped, mask) > PROPAGATION.min_keyframe_iou:
                    keyframes[frame] = mask
        return keyframes

    def _recognise_object(self, index: int, frame: int, references: list[Histogram]) -> Mask:
        """Return the largest recognised component; empty if it is tiny or its colours differ."""
        mask = self._arrays[frame, "recognised"][index]
        count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        if count > 1:
            mask = labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
        similarity = self._compare_colours(frame, mask, references)
        is_similar = similarity > PROPAGATION.min_colour_similarity
        return np.asarray(mask & (is_similar and mask.sum() > PROPAGATION.min_area_cells))

    def _compute_histogram(self, frame: int, mask: Mask) -> Histogram:
        """Return the square root of the normalised HSV histogram of `frame` under `mask`."""
        hsv, ranges = self._arrays[frame, "hsv"], [0, 180, 0, 256, 0, 256]
        counts = cv2.calcHist([hsv], [0, 1, 2], mask.view(np.uint8), [8, 4, 4], ranges)
        return np.asarray(np.sqrt(counts.ravel() / max(1, counts.sum())))

    def _compare_colours(self, frame: int, mask: Mask, references: list[Histogram]) -> Any:
        """Return the best colour similarity, a float32 from 0 to 1; 1 if `references` is empty."""
        histogram = self._compute_histogram(frame, mask)
        return max((histogram @ reference for reference in references), default=1)

    def _propagate_mask(self, index: int, mask: Mask, source_frame: int, frame: int) -> Mask:
        """Return `mask` warped from `source_frame` to `frame` and refined by the network."""
        prior = self._warp_mask(mask, source_frame, frame)
        refined = self._predict_classes(index, frame, prior)[FIRST_OBJECT_CLASS + index] > 0.5
        seeds = compute_distance(prior) < PROPAGATION.propagation_radius_cells
        return select_components(refined, seeds)

    def _predict_classes(self, index: int, frame: int, prior: Mask) -> GridField:
        """Return probabilities (classes, rows, columns), given `prior` as the object's mask."""
        priors = self._arrays[frame, "recognised"] & ~prior
        priors[index] = prior
        features = [self._arrays[frame, level] for level in range(3)]
        return self._head(features, np.where(priors, 1, -1))

    def _warp_mask(self, mask: Mask, source_frame: int, frame: int) -> Mask:
        """Return `mask` warped from `source_frame` to `frame` by optical flow."""
        key = frame, "flow", source_frame
        if key not in self._arrays:
            greys = self._arrays[frame, "grey"], self._arrays[source_frame, "grey"]
            flow = self._inputs.flow.estimate_flow(*greys).flow
            self._arrays[key] = self._downsample_image(flow) / OUTPUT_STRIDE_PIXELS
        positions = create_pixel_grid(self._shape) + self._arrays[key]
        return sample_image(mask.astype(np.float32), positions) > 0.5

    def _compute_costs(
        self,
        index: int,
        frame: int,
        list_candidates: Callable[[int], list[Mask]],
        references: list[Histogram],
    ) -> NDArray[np.float64]:
        """Return the cost table of `frame` for `link_candidates`, from colour and overlap."""
        masks, recognised = list_candidates(frame), self._arrays[frame, "recognised"][index]
        costs = [
            3  # exceeds the sum of the similarities, so costs are positive
            - self._compare_colours(frame, mask, references)
            - PROPAGATION.recognition_weight * compute_iou(mask, recognised)
            for mask in masks
        ]
        if frame == self._frames[0]:
            return np.array([costs])
        priors = [self._warp_mask(mask, frame - 1, frame) for mask in list_candidates(frame - 1)]
        return np.asarray(costs - np.array([[compute_iou(p, m) for m in masks] for p in priors]))

    def _compute_logits(self, index: int, frame: int, mask: Mask) -> LogitMask:
        """Return `mask` refined, with the recognised components mostly inside it and a border."""
        _, labels = cv2.connectedComponents(self._arrays[frame, "recognised"][index].view(np.uint8))
        is_inside = np.bincount(labels.ravel(), mask.ravel()) > 0.5 * np.bincount(labels.ravel())
        mask = mask | (is_inside[labels] & (labels > 0))
        classes = self._predict_classes(index, frame, mask)
        probability = classes[FIRST_OBJECT_CLASS + index].clip(1e-4, 1 - 1e-4)
        logits = PROPAGATION.logit_scale * np.log(probability / (1 - probability))
        is_border = classes[deeplab.BORDER_CLASS] > 0.5
        logits = np.where(is_border, np.maximum(logits, PROPAGATION.border_logit), logits)
        distance = compute_distance(select_components(logits > 0, mask))
        logits = np.where(distance < PROPAGATION.logit_radius_cells, logits, -MAX_LOGIT)
        return LogitMask.from_logits(self._window, logits)

    def _downsample_image(self, image: Image) -> GridField:
        return cv2.resize(image, self._shape[::-1], interpolation=cv2.INTER_AREA)
