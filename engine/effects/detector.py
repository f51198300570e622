"""Detect an object's effects on every frame of a subshot, stably in time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from cleanplate.engine.effects import alignment, attribution, ground
from cleanplate.engine.effects.alignment import AlignedFrames, ObjectMasks
from cleanplate.engine.execution import ExecutionContext
from cleanplate.engine.image.arrays import Image, Mask
from cleanplate.engine.image.colour import DisplayTransform
from cleanplate.engine.image.grid import compute_distance_map, dilate_mask, select_components
from cleanplate.engine.image.shot import Shot
from cleanplate.engine.image.window import Window
from cleanplate.engine.storage.scratch import ScratchFile
from cleanplate.onnx_models.effects import model
from cleanplate.onnx_models.effects.inputs import (
    CERTAIN_FEATURE,
    DARKENING_FEATURE,
    DIFFERENCE_FEATURE,
    MASK_FEATURE,
    Output,
    decode_ratio,
)

Probabilities = NDArray[Any]  # float32 (rows, columns, ...), 0 to 1


@dataclass(frozen=True)
class DetectorParameters:
    """Hysteresis on EffectNet's probabilities. Cells are the network's pixels."""

    darkening_range: tuple[float, float] = 0.08, 0.25  # log ratios, from no evidence to full
    clutter_side_cells: int = 25  # darkening counts above the mean difference in this square,
    clutter_gain: float = 1.5  # times this
    thin_shadow_cells: int = 5  # in height. The network needs no help with a thicker shadow
    shadow_odds: float = 16  # the factor by which full evidence raises the odds of a shadow,
    reflection_odds: float = 8  # and of a reflection
    confirming_ratio: float = 0.12  # the log ratio to the references that confirms an effect,
    surround_gain: float = 1  # plus this times the mean in its surroundings,
    surround_cells: int = 8  # which are this wide
    figure_ratio: float = 0.35  # the log ratio to the references of something that moves
    vote_radius: int = 32  # frames on each side, which agree on the shadow's direction and length
    max_tail_cells: int = 60  # how far plain darkness can continue a thin shadow,
    max_tip_cells: int = 8  # and a reflection
    certainty_gain: float = 5  # the mean over references understates a slow shadow
    max_gap_cells: int = 7  # in width, such as a post in front of a shadow
    contact_cells: int = 12  # darkening this near to the object can start a shadow
    neighbour_offsets: tuple[int, ...] = 1, 2, 4, 7, 11, 16  # frames, on each side
    smoothing_offset: int = 4  # the neighbours this near can complete a frame's own evidence
    search_radius_cells: float = 1.5  # how far an effect may move relative to its object,
    search_cells_per_frame: float = 0.25  # and how much further for each frame of distance
    persistence_range: tuple[float, float] = 0.1, 0.45  # scales a probability from 0 to itself
    seed_probability: float = 0.6  # starts a region,
    seed_persistence: float = 0.4  # and so does this support from other frames
    min_seed_cells: int = 4
    growth_probability: float = 0.25  # continues a region
    soft_probability: float = 0.7
    hard_margin_cells: int = 3  # nothing is relit this near to a hard shadow or to the object
    margin_cells: int = 1


PARAMETERS = DetectorParameters()


def get_detector_key() -> list[object]:
    """Return JSON values that identify the detector's weights and parameters, for cache keys."""
    return [
        model.hash_model(),
        *(vars(m.PARAMETERS) for m in (alignment, attribution, ground)),
        vars(PARAMETERS),
    ]


class Effects(NamedTuple):
    """Boolean masks (rows, columns) on a grid of cells that spans `window` of the canvas."""

    window: Window
    shadow: Mask
    reflection: Mask
    remainder: Mask  # parts and fringes of the object that its mask misses
    soft_shadow: Mask  # the part of `shadow` in which the plate's own detail survives
    confirmed: Mask  # the part of either effect that measurably differs from other frames


class _Placement(NamedTuple):
    window: Window
    anchor: NDArray[np.float64]  # the object's centroid on the canvas
    size: float  # the square root of its area on the canvas
    votes: attribution.Histogram


class EffectDetector:
    """Finds the effects of one object on `frames`, which lie between two cuts, in order."""

    def __init__(
        self, shot: Shot, frames: Sequence[int], masks: ObjectMasks, view: DisplayTransform
    ) -> None:
        self._aligned = AlignedFrames(shot, frames, masks, view)
        self._frames, self._probabilities, self._evidence = frames, ScratchFile(), ScratchFile()
        self._predictions, self._corridors = ScratchFile(), ScratchFile()
        self._placements: dict[int, _Placement] = {}

    def predict_frames(self, context: ExecutionContext) -> None:
        """Run the network on every frame, after which `get_effects` answers."""
        if self._aligned.is_empty:
            return
        self._aligned.align_frames(context)
        session = model.open_effectnet()

        def predict_frame(frame: int) -> None:
            index = self._frames.index(frame)
            if inputs := self._aligned.build_inputs(index):
                window, is_object = inputs.window, inputs.features[..., MASK_FEATURE] > 0
                planes = model.predict_effects(session, inputs.features)
                darkening = -decode_ratio(inputs.features, DARKENING_FEATURE) * ~is_object
                planes[: Output.SOFTNESS, is_object] = 0  # the network is not trained there
                difference = decode_ratio(inputs.features, DIFFERENCE_FEATURE) * ~is_object
                certain = -decode_ratio(inputs.features, CERTAIN_FEATURE) * ~is_object
                self._predictions[index] = np.rint(255 * cv2.merge(list(planes))).astype("B")
                centre = np.argwhere(is_object).mean(axis=0)[::-1] / is_object.shape[::-1]
                size = np.sqrt(is_object.mean() * window.width * window.height)
                thin = _scale_evidence(_select_thin(darkening) - _measure_clutter(darkening))
                moving = np.maximum(planes[Output.SHADOW] + planes[Output.FOREIGN], thin).clip(0, 1)
                self._evidence[index] = np.stack(
                    [is_object, darkening, difference, certain, moving]
                )
                votes = attribution.collect_votes(planes[Output.SHADOW] ** 2 * moving, is_object)
                anchor = window[:2] + centre * window[2:]
                self._placements[index] = _Placement(window, anchor, size, votes)

        context.run_parallel("Finding effects", predict_frame, self._frames)
        indices = list(self._placements)
        profiles = context.map_parallel("Measuring shadows", self._measure_shadow, indices)
        attribute = partial(self._attribute_shadow, dict(zip(indices, profiles, strict=True)))
        context.run_parallel("Attributing shadows", attribute, indices)

    def _list_voters(self, index: int) -> list[int]:
        nearby = range(index - PARAMETERS.vote_radius, index + PARAMETERS.vote_radius + 1)
        return [other for other in nearby if other in self._placements]

    def _find_corridor(self, index: int) -> attribution.Corridor:
        votes = [self._placements[other].votes for other in self._list_voters(index)]
        return attribution.find_corridor(votes, self._evidence[index][0] > 0)

    def _measure_shadow(self, index: int) -> attribution.Profile:
        _, _, difference, _, moving = self._evidence[index]
        is_changed = difference > PARAMETERS.figure_ratio
        return attribution.measure_profile(self._find_corridor(index), moving, is_changed)

    def _attribute_shadow(self, profiles: Mapping[int, attribution.Profile], index: int) -> None:
        """Store the probabilities of one frame, with its shadows divided between their owners."""
        coverage, darkening, *_, moving = self._evidence[index]
        planes = np.moveaxis(self._predictions[index], 2, 0) / np.float32(255)
        corridor = self._find_corridor(index)
        planes[Output.SHADOW], reach = attribution.attribute_shadow(
            planes[Output.SHADOW],
            planes[Output.FOREIGN],
            moving,
            corridor,
            [profiles[other] for other in self._list_voters(index)],
        )
        _apply_darkening(planes, darkening, reach, coverage > 0)
        self._corridors[index] = corridor.mask & reach.any()
        self._probabilities[index] = np.rint(255 * cv2.merge(list(planes[:4]))).astype("B")

    def get_effects(self, frame: int) -> Effects | None:
        """Return the effects on `frame`, or None if the object is not on it.

        An effect moves with its object, so nearby frames are compared relative to the object. They
        fill dropouts, and reject what only passes by, such as another object's shadow.
        """
        index = self._frames.index(frame)
        if index not in self._placements:
            return None
        own = self._probabilities[index] / np.float32(255)
        planes, is_seed = self._stabilise_probabilities(index, own)
        shadow, reflection, remainder = (
            _grow_region(planes[..., output], is_seed[..., output])
            for output in range(Output.SOFTNESS)
        )
        is_hard = own[..., Output.SOFTNESS] < PARAMETERS.soft_probability
        is_hard &= planes[..., Output.SHADOW] > PARAMETERS.growth_probability
        coverage, darkening, difference, certain, _ = self._evidence[index]
        thin = _select_thin(darkening) - _measure_clutter(darkening) / 2
        thin = np.minimum(thin, PARAMETERS.certainty_gain * certain) * self._corridors[index]
        tail = _follow_darkness(shadow, thin, PARAMETERS.max_tail_cells)
        tip = _follow_darkness(reflection, certain / 2, PARAMETERS.max_tip_cells)
        shadow, reflection = shadow | tail, reflection | tip
        is_hard |= (coverage > 0) | tail
        soft_shadow = shadow & ~dilate_mask(is_hard, PARAMETERS.hard_margin_cells) & ~reflection
        confirmed = _confirm_region(shadow, darkening) | _confirm_region(reflection, difference)
        window = self._placements[index].window
        return Effects(window, shadow, reflection, remainder, soft_shadow, confirmed)

    def _stabilise_probabilities(
        self, index: int, own: Probabilities
    ) -> tuple[Probabilities, Mask]:
        """Return `own` completed and attenuated by the other frames, and the seeds of regions."""
        persistence, total, weight, nearby = own.copy(), own.copy(), np.ones_like(own), [own]
        for offset in PARAMETERS.neighbour_offsets:
            radius = PARAMETERS.search_radius_cells + offset * PARAMETERS.search_cells_per_frame
            kernel = np.ones((2 * round(radius) + 1,) * 2, np.uint8)
            for other in (index - offset, index + offset):
                if other in self._placements:
                    planes, is_covered = self._warp_probabilities(other, index, own.shape[1::-1])
                    persistence += cv2.dilate(planes, kernel) * is_covered
                    total += planes
                    weight += is_covered
                    nearby += [planes] * (offset <= PARAMETERS.smoothing_offset)
        low, high = PARAMETERS.persistence_range
        persistence /= weight
        completed = np.max([own, np.mean(nearby, axis=0), total / weight], axis=0)
        completed *= np.clip((persistence - low) / (high - low), 0, 1)
        is_seed = completed > PARAMETERS.seed_probability
        return completed, is_seed | (total / weight > PARAMETERS.seed_persistence)

    def _warp_probabilities(
        self, source_index: int, target_index: int, size: Sequence[int]
    ) -> tuple[Probabilities, Probabilities]:
        """Return one frame's probabilities on another's grid, with their objects aligned.

        The second array is 1 where the source's window reaches, and 0 elsewhere.
        """
        source, target = self._placements[source_index], self._placements[target_index]
        planes = self._probabilities[source_index] / np.float32(255)
        zoom = np.clip(source.size / target.size, 1 / 1.5, 1.5)
        source_cell = np.divide(source.window[2:], planes.shape[1::-1])
        target_cell = np.divide(target.window[2:], size) * zoom
        corner = (target.window[:2] - target.anchor) * zoom + source.anchor - source.window[:2]
        start = (corner + target_cell / 2) / source_cell - 0.5
        matrix = np.column_stack([np.diag(target_cell / source_cell), start])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        warped, is_covered = (
            cv2.warpAffine(each, matrix, size, flags=flags)
            for each in (planes, np.ones_like(planes))
        )
        return warped, is_covered


def _apply_darkening(
    planes: Probabilities, darkening: Image, corridor: Mask, is_object: Mask
) -> None:
    """Raise `planes` in place where the frame is plainly darker than its references.

    The network blurs thin shadows, and is unsure of a dark reflection among waves.
    """
    clutter = _measure_clutter(darkening)
    # Away from the object, darkening may extend a shadow but not start one: it may be another's.
    is_near = compute_distance_map(is_object) <= PARAMETERS.contact_cells
    shadow_limit = np.where(is_near, 1, PARAMETERS.seed_persistence)
    for output, contrast, factor, limit in (
        (
            Output.SHADOW,
            corridor * (_select_thin(darkening) - clutter),
            PARAMETERS.shadow_odds,
            shadow_limit,
        ),
        (Output.REFLECTION, darkening - clutter, PARAMETERS.reflection_odds, 1),
    ):
        odds = planes[output] * factor ** _scale_evidence(contrast)
        raised = np.minimum(odds / (odds + 1 - planes[output]), limit)
        planes[output] = np.maximum(planes[output], raised)


def _scale_evidence(darkening: Image) -> Image:
    """Return 0 for a faint `darkening`, which is a log ratio, rising to 1 for a plain one."""
    low, high = PARAMETERS.darkening_range
    return np.asarray(np.clip((darkening - low) / (high - low), 0, 1))


def _measure_clutter(darkening: Image) -> Image:
    """Return the darkening that waves and misalignment explain near each cell."""
    limited = np.minimum(np.abs(darkening), 2 * PARAMETERS.darkening_range[1])
    return PARAMETERS.clutter_gain * cv2.blur(limited, (PARAMETERS.clutter_side_cells,) * 2)


def _select_thin(darkening: Image) -> Image:
    """Return the part of `darkening` that is in thin, roughly horizontal bands."""
    kernel = np.ones((PARAMETERS.thin_shadow_cells, 1), np.uint8)
    return cv2.morphologyEx(np.maximum(darkening, 0), cv2.MORPH_TOPHAT, kernel)


def _follow_darkness(region: Mask, darkening: Image, max_cells: int) -> Mask:
    """Return the plainly darker cells that are connected to `region`, within `max_cells`."""
    is_dark = darkening > PARAMETERS.confirming_ratio
    kernel = np.ones((1, PARAMETERS.max_gap_cells), np.uint8)
    joined = cv2.morphologyEx(is_dark.view(np.uint8), cv2.MORPH_CLOSE, kernel) > 0
    joined &= compute_distance_map(region) <= max_cells
    return dilate_mask(select_components(joined, region), PARAMETERS.margin_cells)


def _confirm_region(region: Mask, ratio: Image) -> Mask:
    """Return the part of `region` whose log `ratio` stands out from waves and changing light."""
    surround = dilate_mask(region, PARAMETERS.surround_cells) & ~region & (ratio != 0)
    clutter = float(np.abs(ratio[surround]).mean()) if surround.any() else 0
    threshold = PARAMETERS.confirming_ratio + PARAMETERS.surround_gain * clutter
    return np.asarray(region & (cv2.medianBlur(ratio, 3) > threshold))


def _grow_region(probability: Probabilities, seeds: Mask) -> Mask:
    """Return the probable regions that contain enough seeds, with a margin."""
    candidates = probability > PARAMETERS.growth_probability
    region = select_components(candidates, seeds, PARAMETERS.min_seed_cells)
    return dilate_mask(region, PARAMETERS.margin_cells)
